//! Panels whose values are `16 * coarse + generator * shift`, with one shift for a group of depths.
//!
//! The coarse codes and the shifts are a nibble panel each. Several rows read them expanded to
//! bytes. A single row multiplies the shifts with its groups' weighted sums, which is as exact.

use super::Cpu;
use super::dot::{DEPTH_STEP, LINE, NibblePanel, PANEL, Sums};
use super::isa::vectorized;
use super::nibble_row::{NibbleRow, Starts};
use crate::weights::Lattice;

/// The lines of one panel.
#[derive(Clone, Copy)]
pub struct LatticePanel<'a> {
    pub lattice: Lattice,
    pub coarse: &'a [[u8; LINE]],
    pub shifts: &'a [[u8; LINE]],
}

/// The weighted sums of one row's groups. They have over 16 bits, so their low byte is a row apart.
#[derive(Clone, Copy)]
pub struct GroupSums<'a> {
    low: NibbleRow<'a>,
    high: NibbleRow<'a>,
}

impl GroupSums<'_> {
    /// The scratch memory for a row of `depth` codes, in elements.
    pub fn room(lattice: Lattice, depth: usize) -> usize {
        let shifts = lattice.shifts(depth);
        2 * (shifts * size_of::<u16>() / size_of::<Starts>() + NibbleRow::room(shifts))
    }
}

impl Cpu {
    /// For a `row` that is not staged. `room` has [`GroupSums::room`].
    pub fn group_sums<'a>(
        self,
        lattice: Lattice,
        row: &[u16],
        room: &'a mut [Starts],
    ) -> GroupSums<'a> {
        let shifts = lattice.shifts(row.len());
        let (codes, room) = room.split_at_mut(2 * shifts * size_of::<u16>() / size_of::<Starts>());
        let codes: &mut [u16] = bytemuck::cast_slice_mut(codes);
        codes.fill(self.bias());
        let (low, high) = codes.split_at_mut(shifts);
        sum_groups(self, lattice, row, self.bias(), low, high);
        self.stage(codes);
        let (low, high) = codes.split_at(shifts);
        let (for_low, for_high) = room.split_at_mut(NibbleRow::room(shifts));
        GroupSums {
            low: self.nibble_row(low, shifts / DEPTH_STEP, for_low),
            high: self.nibble_row(high, shifts / DEPTH_STEP, for_high),
        }
    }

    /// Multiplies one row with a panel, into the `slot`th 16 columns of `sums`.
    #[inline]
    pub fn dot_lattice(
        self,
        (row, groups): (NibbleRow, GroupSums),
        panel: LatticePanel,
        [sums, spare]: [&mut Sums; 2],
        slot: usize,
    ) {
        let times = |lines, multipliers| NibblePanel {
            lines,
            multipliers,
            lines_per_block: lines.len(),
        };
        self.dot_nibbles(row, times(panel.coarse, &[[16; PANEL]]), sums, slot);
        let shifts = times(panel.shifts, &[[1; PANEL]]);
        // AVX2 has so few products a cycle that the empty plane of the low bytes would show.
        #[cfg(target_arch = "x86_64")]
        if self.isa() == super::Isa::Avx2 {
            // SAFETY: the instruction set was detected.
            let planes =
                unsafe { super::avx2::dot_three_planes([groups.high, groups.low], shifts) };
            let [second, third, first] = &planes;
            return add_shifts(self, [first, &[0; PANEL], second, third], sums, slot);
        }
        self.dot_nibbles(groups.low, shifts, spare, 0);
        self.dot_nibbles(groups.high, shifts, spare, 1);
        let (low, high) = (spare.low.as_chunks().0, spare.high.as_chunks().0);
        add_shifts(self, [&low[0], &high[0], &low[1], &high[1]], sums, slot);
    }

    /// Turns a panel into a byte panel.
    pub fn expand_lattice(self, panel: LatticePanel, bytes: &mut [u8]) {
        expand(self, panel, bytes.as_chunks_mut().0);
    }
}

#[inline(always)]
fn sum_groups_of<const GROUP: usize>(
    generator: &[u8],
    row: &[u16],
    bias: u16,
    outs: [&mut [u16]; 2],
) {
    let factors: [i32; GROUP] = std::array::from_fn(|i| generator[i].into());
    let [low, high] = outs;
    for ((group, low), high) in row.as_chunks::<GROUP>().0.iter().zip(low).zip(high) {
        let term = |i: usize| factors[i] * (i32::from(group[i]) - i32::from(bias));
        let sum: i32 = (0..GROUP).map(term).sum();
        *low = bias + (sum & 0xff) as u16;
        *high = bias.wrapping_add((sum >> 8) as u16);
    }
}

vectorized! {
    fn sum_groups(lattice: Lattice, row: &[u16], bias: u16, low: &mut [u16], high: &mut [u16]) {
        match lattice.group {
            2 => sum_groups_of::<2>(&lattice.generator, row, bias, [low, high]),
            4 => sum_groups_of::<4>(&lattice.generator, row, bias, [low, high]),
            _ => sum_groups_of::<8>(&lattice.generator, row, bias, [low, high]),
        }
    }
}

vectorized! {
    /// `planes` are the low and the high sums with the groups' low bytes, and then with the rest.
    fn add_shifts(planes: [&[i32; PANEL]; 4], sums: &mut Sums, slot: usize) {
        let (low, high) = (sums.low.as_chunks_mut::<PANEL>().0, sums.high.as_chunks_mut::<PANEL>().0);
        let (mut new_low, mut new_high) = (low[slot], high[slot]);
        for i in 0..PANEL {
            let total = |at: usize| (planes[at + 1][i] << 8).wrapping_add(planes[at][i]);
            new_low[i] = new_low[i].wrapping_add(total(0) & 0xff);
            new_high[i] = new_high[i].wrapping_add(total(2)).wrapping_add(total(0) >> 8);
        }
        (low[slot], high[slot]) = (new_low, new_high);
    }
}

/// Works on a column's four bytes at once. Each ends within its byte, so their carries cancel.
#[inline(always)]
fn expand_groups_of<const GROUP: usize>(panel: LatticePanel, bytes: &mut [[u8; LINE]]) {
    let generator = panel.lattice.generator;
    let factors = [0, 4].map(|at| u32::from_le_bytes(std::array::from_fn(|i| generator[at + i])));
    let lines = panel.coarse.iter().zip(bytes.as_chunks_mut::<2>().0);
    for (step, (coarse, pair)) in lines.enumerate() {
        let coarse: [u32; PANEL] = bytemuck::cast(*coarse);
        let shifts: [u32; PANEL] = bytemuck::cast(panel.shifts[step / GROUP]);
        for (half, line) in pair.iter_mut().enumerate() {
            let place = |depth: usize| {
                let index = (step % GROUP * DEPTH_STEP + 4 * half + depth) / GROUP;
                index % 4 * 8 + index / 4 * 4
            };
            let (places, factors) = ([place(0), place(2)], factors[half]);
            let mut words = [0_u32; PANEL];
            for column in 0..PANEL {
                let shift = |which: usize| (shifts[column] >> places[which] & 15).wrapping_sub(8);
                let moved = match GROUP {
                    2 => shift(0)
                        .wrapping_add(shift(1) << 16)
                        .wrapping_mul(factors & 0xffff),
                    _ => shift(0).wrapping_mul(factors),
                };
                let spread = coarse[column] << (4 - 4 * half) & 0xf0f0_f0f0;
                words[column] = spread.wrapping_add(moved) ^ 0x8080_8080;
            }
            *line = bytemuck::cast(words);
        }
    }
}

vectorized! {
    fn expand(panel: LatticePanel, bytes: &mut [[u8; LINE]]) {
        match panel.lattice.group {
            2 => expand_groups_of::<2>(panel, bytes),
            4 => expand_groups_of::<4>(panel, bytes),
            _ => expand_groups_of::<8>(panel, bytes),
        }
    }
}
