//! One row, made ready for many nibble panels.
//!
//! A nibble is its value plus 8. Multiplying nibbles as they are stored, and starting each block's
//! sum at `-8 Σ code`, saves the instructions that would centre and scale each of them. Those starts
//! are the same for every column, so they are worked out once.

use super::dot::DEPTH_STEP;
use super::{Cpu, Isa};

/// Where the sums of the low and of the high byte plane start, in each lane of a 128-bit register.
pub type Starts = [[i32; 4]; 2];

/// What [`Cpu::dot_nibbles`] reads of a row.
#[derive(Clone, Copy)]
pub struct NibbleRow<'a> {
    pub(super) codes: &'a [u16],
    /// One for each run of lines. Empty for an instruction set that expands the nibbles.
    pub(super) starts: &'a [Starts],
}

impl NibbleRow<'_> {
    /// The scratch memory that a row of `depth` codes takes, in elements.
    pub fn room(depth: usize) -> usize {
        depth / DEPTH_STEP * 3 / 2 + 1
    }
}

impl Cpu {
    /// `staged` has whole blocks of `lines_per_block` steps, and `room` has [`NibbleRow::room`].
    pub fn nibble_row<'a>(
        self,
        staged: &'a [u16],
        lines_per_block: usize,
        room: &'a mut [Starts],
    ) -> NibbleRow<'a> {
        let steps = staged.as_chunks::<DEPTH_STEP>().0;
        assert!(steps.len().is_multiple_of(lines_per_block));
        let (starts, spare) = room.split_at_mut(steps.len());
        let flip = match self.isa() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => {
                let planes = &mut bytemuck::cast_slice_mut(spare)[..steps.len()];
                // SAFETY: a `Cpu` names only an instruction set that was detected.
                let runs =
                    unsafe { super::avx2::split_planes(steps, lines_per_block, planes, starts) };
                return NibbleRow {
                    codes: planes.as_flattened(),
                    starts: &starts[..runs],
                };
            }
            Isa::AvxVnni => 0,
            Isa::NeonDot | Isa::NeonI8mm => 0x80,
            _ => {
                return NibbleRow {
                    codes: staged,
                    starts: &spare[..0],
                };
            }
        };
        for (start, block) in starts.iter_mut().zip(steps.chunks(lines_per_block)) {
            *start = plane_sums(block, flip).map(|sum| [-8 * sum; 4]);
        }
        let starts = &mut starts[..steps.len() / lines_per_block];
        #[cfg(target_arch = "aarch64")]
        if self.isa() == Isa::NeonI8mm && super::neon_pairs::suit(lines_per_block) {
            let pairs = &mut bytemuck::cast_slice_mut(spare)[..steps.len()];
            super::neon_pairs::reorder(steps, pairs, starts);
            return NibbleRow {
                codes: pairs.as_flattened(),
                starts,
            };
        }
        NibbleRow {
            codes: staged,
            starts,
        }
    }
}

/// The sums of the two byte planes. With a `flip` of 0x80 the bytes are signed.
#[inline]
fn plane_sums(block: &[[u16; DEPTH_STEP]], flip: u8) -> [i32; 2] {
    let mut sums = [-i32::from(flip) * (block.len() * DEPTH_STEP) as i32; 2];
    for &step in block {
        let planes: [[u8; DEPTH_STEP]; 2] = bytemuck::cast(step);
        for (sum, plane) in sums.iter_mut().zip(planes) {
            *sum += plane
                .iter()
                .map(|&byte| i32::from(byte ^ flip))
                .sum::<i32>();
        }
    }
    sums
}
