//! Integer dot products of 16-bit rows with panels of 8-bit or 4-bit columns.
//!
//! A *panel* holds 16 columns in lines of 64 bytes. In a byte panel, line `i` has the signed
//! values at depths `4i..4i + 4` of each column, column after column. In a nibble panel, line `i`
//! has the byte lines `2i` (low nibbles) and `2i + 1` (high nibbles) as code + 8, and each block
//! of depths has 16 multipliers, one for each column.
//!
//! Rows are *staged* first: each instruction set reorders and offsets their bytes as it likes.
//! Every kernel then computes the exact sums of `(code - cpu.bias()) * value`.

use super::nibble_row::NibbleRow;
use super::{Cpu, Isa, scalar};
#[cfg(target_arch = "x86_64")]
use super::{avx_vnni, avx2, avx512};

#[cfg(target_arch = "aarch64")]
use super::{neon, neon_pairs};

/// Columns in a panel.
pub const PANEL: usize = 16;
/// Bytes in a line of a panel.
pub const LINE: usize = 64;
/// Depths are padded to a multiple of this.
pub const DEPTH_STEP: usize = 8;
/// The longest dot product. Up to here, a byte plane's sum and a column's sum fit an `i32`.
pub const MAX_DEPTH: usize = 64_000;
/// Rows in a [`Tile`].
pub const TILE_ROWS: usize = 3;
/// Panels in a [`Tile`].
pub const TILE_PANELS: usize = 4;
/// Columns in a [`Tile`].
pub const TILE_COLUMNS: usize = TILE_PANELS * PANEL;

/// One row of dot products, each worth `256 * high + low`.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Sums {
    pub low: [i32; TILE_COLUMNS],
    pub high: [i32; TILE_COLUMNS],
}

impl Sums {
    pub const ZERO: Sums = Sums {
        low: [0; TILE_COLUMNS],
        high: [0; TILE_COLUMNS],
    };

    /// The dot product of a column. An `f64` holds it exactly.
    #[inline(always)]
    pub fn total(&self, column: usize) -> f64 {
        f64::from(self.high[column]) * 256.0 + f64::from(self.low[column])
    }
}

/// What one call of a kernel computes.
pub type Tile = [Sums; TILE_ROWS];

/// Up to [`TILE_PANELS`] byte panels, `stride` bytes apart.
#[derive(Clone, Copy)]
pub struct BytePanels<'a> {
    pub lines: &'a [u8],
    pub stride: usize,
    pub count: usize,
    pub depth: usize,
    /// Whether they come from main memory, with the next call's panels right behind them.
    pub streamed: bool,
    /// Whether they are what [`Cpu::widen`] made, which takes twice the room.
    pub widened: bool,
}

/// One nibble panel.
#[derive(Clone, Copy)]
pub struct NibblePanel<'a> {
    pub lines: &'a [[u8; LINE]],
    pub multipliers: &'a [[u8; PANEL]],
    pub lines_per_block: usize,
}

impl<'a> NibblePanel<'a> {
    /// Each block's multipliers and lines.
    #[inline(always)]
    pub(super) fn blocks(self) -> impl Iterator<Item = (&'a [u8; PANEL], &'a [[u8; LINE]])> {
        (self.multipliers.iter()).zip(self.lines.chunks(self.lines_per_block))
    }
}

/// Byte orders for eight staged codes: their low bytes, then their high bytes.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) const PLANES: [u8; 16] = [0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15];
/// Whole codes, in the pairs (0, 2), (1, 3), (4, 6) and (5, 7).
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) const PAIRS: [u8; 16] = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15];
/// Steps of [`DEPTH_STEP`] after which a sum of 16-bit by 8-bit products must leave its `i32`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) const WIDE_RUN: usize = 32;

impl Cpu {
    /// What staging subtracts from each code, to suit signed or unsigned instructions.
    pub fn bias(self) -> u16 {
        match self.isa() {
            Isa::Scalar | Isa::AvxVnni | Isa::Avx512Vnni => 0,
            Isa::Avx2 | Isa::Neon => 0x8000,
            Isa::NeonDot | Isa::NeonI8mm => 0x8080,
        }
    }

    /// Turns codes into the form that the dot products read.
    pub fn stage(self, codes: &mut [u16]) {
        let (steps, rest) = codes.as_chunks_mut::<DEPTH_STEP>();
        assert!(rest.is_empty());
        // SAFETY: a `Cpu` names only an instruction set that was detected.
        unsafe {
            match self.isa() {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => avx2::stage(steps, &PAIRS, self.bias()),
                #[cfg(target_arch = "x86_64")]
                Isa::AvxVnni | Isa::Avx512Vnni => avx2::stage(steps, &PLANES, self.bias()),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon => neon::stage(steps, &PAIRS, self.bias()),
                #[cfg(target_arch = "aarch64")]
                Isa::NeonDot | Isa::NeonI8mm => neon::stage(steps, &PLANES, self.bias()),
                _ => {}
            }
        }
    }

    /// Multiplies up to [`TILE_ROWS`] staged rows with byte panels.
    pub fn dot_bytes(self, rows: &[u16], panels: BytePanels, tile: &mut Tile) {
        let BytePanels { count, depth, .. } = panels;
        assert!(depth > 0 && depth.is_multiple_of(DEPTH_STEP));
        assert!((1..=TILE_PANELS).contains(&count));
        let panel_bytes = (depth * PANEL) << u8::from(panels.widened);
        assert!((count - 1) * panels.stride + panel_bytes <= panels.lines.len());
        // SAFETY: the instruction set was detected, the panels were checked above, and `rows`
        // holds as many rows as the kernel is told.
        unsafe {
            match rows.len() {
                n if n == depth => self.dot_rows::<1>(rows, panels, tile),
                n if n == 2 * depth => self.dot_rows::<2>(rows, panels, tile),
                n if n == 3 * depth => self.dot_rows::<3>(rows, panels, tile),
                _ => unreachable!("a tile has one to three rows"),
            }
        }
    }

    /// # Safety
    /// `rows` holds `R` rows, and `panels` passed the checks of [`Cpu::dot_bytes`].
    unsafe fn dot_rows<const R: usize>(self, rows: &[u16], panels: BytePanels, tile: &mut Tile) {
        // SAFETY: the instruction set was detected; the rest is the caller's promise.
        unsafe {
            match self.isa() {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 if panels.widened => avx2::dot_bytes::<R, 2>(rows, panels, tile),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => avx2::dot_bytes::<R, 1>(rows, panels, tile),
                #[cfg(target_arch = "x86_64")]
                Isa::AvxVnni => avx_vnni::dot_bytes::<R>(rows, panels, tile),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512Vnni => avx512::dot_bytes::<R>(rows, panels, tile),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon => neon::dot_bytes_plain::<R>(rows, panels, tile),
                #[cfg(target_arch = "aarch64")]
                Isa::NeonDot => neon::dot_bytes_sdot::<R>(rows, panels, tile),
                #[cfg(target_arch = "aarch64")]
                Isa::NeonI8mm => neon::dot_bytes_smmla::<R>(rows, panels, tile),
                _ => scalar::dot_bytes(rows, panels, tile),
            }
        }
    }

    /// Multiplies one row with a nibble panel, into the `slot`th 16 columns of `sums`.
    pub fn dot_nibbles(self, row: NibbleRow, panel: NibblePanel, sums: &mut Sums, slot: usize) {
        assert_eq!(row.codes.len(), panel.lines.len() * DEPTH_STEP);
        let low = &mut sums.low.as_chunks_mut().0[slot];
        let high = &mut sums.high.as_chunks_mut().0[slot];
        // SAFETY: the instruction set was detected, and the row has eight codes for each line.
        unsafe {
            match self.isa() {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 => avx2::dot_nibbles(row, panel, low, high),
                #[cfg(target_arch = "x86_64")]
                Isa::AvxVnni => avx_vnni::dot_nibbles(row, panel, low, high),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512Vnni => avx512::dot_nibbles(row.codes, panel, low, high),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon => neon::dot_nibbles_plain(row.codes, panel, low, high),
                #[cfg(target_arch = "aarch64")]
                Isa::NeonI8mm if neon_pairs::suit(panel.lines_per_block) => {
                    neon_pairs::dot_nibbles(row, panel, low, high);
                }
                #[cfg(target_arch = "aarch64")]
                Isa::NeonDot | Isa::NeonI8mm => neon::dot_nibbles_sdot(row, panel, low, high),
                _ => scalar::dot_nibbles(row.codes, panel, low, high),
            }
        }
    }

    /// `panels` in the form that many rows read fastest, for which `room` may be used. It has twice
    /// their size.
    pub fn widen<'a>(self, panels: BytePanels<'a>, room: &'a mut [u8]) -> BytePanels<'a> {
        let stride = 2 * panels.depth * PANEL;
        let room = &mut room[..panels.count * stride];
        #[cfg(target_arch = "x86_64")]
        if self.isa() == Isa::Avx2 {
            for (index, words) in room.chunks_exact_mut(stride).enumerate() {
                let lines = panels.lines[index * panels.stride..].as_chunks().0;
                // SAFETY: the instruction set was detected.
                unsafe { avx2::widen(lines, words.as_chunks_mut().0) };
            }
            return BytePanels {
                lines: room,
                stride,
                widened: true,
                ..panels
            };
        }
        let _ = room;
        panels
    }

    /// Turns a nibble panel into a byte panel, which pays when several rows read it.
    pub fn expand(self, panel: NibblePanel, bytes: &mut [u8]) {
        let pairs = &mut bytes.as_chunks_mut().0.as_chunks_mut().0[..panel.lines.len()];
        // SAFETY: the instruction set was detected.
        unsafe {
            match self.isa() {
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2 | Isa::AvxVnni => avx2::expand(panel, pairs),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512Vnni => avx512::expand(panel, pairs),
                #[cfg(target_arch = "aarch64")]
                Isa::Neon | Isa::NeonDot | Isa::NeonI8mm => neon::expand(panel, pairs),
                _ => scalar::expand(panel, pairs),
            }
        }
    }
}
