//! Weights between 4 and 8 bits, made of 4-bit codes alone.
//!
//! A group of neighbouring 8-bit codes is `16 * coarse[j] + generator[j] * shift`, where each coarse
//! code and the group's one shift have 4 bits. The 16 shifts interleave 16 copies of the coarse
//! grid. As this is linear, a 4-bit product computes it: the shift is the weight of one more input,
//! which is the sum of the group's inputs times the generator.

use rayon::prelude::*;

/// The points that a group of codes may take, in [`WeightFormat::Lattice`](crate::WeightFormat).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Lattice {
    /// Groups of 8, at 4.5 bits.
    Eights,
    /// Groups of 4, at 5 bits.
    Fours,
    /// Groups of 2, at 6 bits.
    Pairs,
}

impl Lattice {
    /// From the fewest bits to the most.
    pub const ALL: [Self; 3] = [Self::Eights, Self::Fours, Self::Pairs];
    /// The distance between coarse codes.
    pub const COARSE_STEP: i8 = 16;
    /// A row's length is a multiple of this.
    pub const TILE: usize = 32;

    /// How far one shift moves each code of a group.
    ///
    /// Each was found by a search for the least error on normal weights. It starts with 1, so that
    /// the first code tells the shift. Its sum is at most 24, which keeps the further input within
    /// 1.5 times the largest of its group.
    pub fn generator(self) -> &'static [i8] {
        match self {
            Self::Eights => &[1, 2, 2, 3, 3, 4, 4, 5],
            Self::Fours => &[1, 3, 5, 7],
            Self::Pairs => &[1, 4],
        }
    }

    /// The codes that share a shift.
    pub fn group(self) -> usize {
        self.generator().len()
    }

    /// The 4-bit codes that the NPU stores for a row of `width`. It pads them to whole tiles of 64.
    pub fn stored_width(self, width: usize) -> usize {
        (width + width / self.group()).next_multiple_of(64)
    }

    /// For each row of `width` codes, its coarse codes, the shift of each group, and zeros up to a
    /// length of `padded`.
    pub fn split(self, codes: &[i8], width: usize, padded: usize) -> Vec<i8> {
        let mut nibbles = Vec::with_capacity(codes.len() / width * padded);
        for row in codes.chunks(width) {
            for run in row.as_chunks().0 {
                nibbles.extend(self.rests(run).map(|rest| (rest >> 4) as i8));
            }
            nibbles.extend(row.iter().step_by(self.group()).map(|&it| shift_of(it)));
            nibbles.resize(nibbles.len().next_multiple_of(padded), 0);
        }
        nibbles
    }

    /// Moves each code to the nearest point that has the shift of its group's first code.
    pub fn snap(self, codes: &mut [i8]) {
        for group in codes.chunks_mut(self.group()) {
            let shift = shift_of(group[0]);
            for (code, factor) in group.iter_mut().zip(self.generator()) {
                let point = |coarse: i8| (coarse * Self::COARSE_STEP).checked_add(factor * shift);
                let nearest = (-8..8)
                    .filter_map(point)
                    .min_by_key(|it| it.abs_diff(*code));
                *code = nearest.expect("the coarse code 0 fits");
            }
        }
    }

    /// Whether every group of `codes` is a point of the lattice.
    pub fn holds(self, codes: &[i8]) -> bool {
        let (runs, partial) = codes.as_chunks();
        let stray = |all, rest: i16| all | (rest + 128) & !0xf0;
        // Each load of a weight checks this.
        let all_fit = |runs: &[[i8; 16]]| {
            runs.iter()
                .all(|run| self.rests(run).into_iter().fold(0, stray) == 0)
        };
        partial.is_empty() && runs.par_chunks(1 << 13).all(all_fit)
    }

    /// A run of codes, less their shifts. Each arm has constants, and so vectorizes.
    #[inline]
    fn rests(self, run: &[i8; 16]) -> [i16; 16] {
        #[inline(always)]
        fn of<const GROUP: usize>(generator: &[i8], run: &[i8; 16]) -> [i16; 16] {
            let mut rests = [0; 16];
            for (i, rest) in rests.iter_mut().enumerate() {
                let shift = shift_of(run[i - i % GROUP]);
                *rest = i16::from(run[i]) - i16::from(generator[i % GROUP] * shift);
            }
            rests
        }
        match self {
            Self::Eights => of::<8>(Self::Eights.generator(), run),
            Self::Fours => of::<4>(Self::Fours.generator(), run),
            Self::Pairs => of::<2>(Self::Pairs.generator(), run),
        }
    }
}

fn shift_of(first_code: i8) -> i8 {
    first_code << 4 >> 4
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn nibbles_give_the_codes_again_and_a_stray_code_is_noticed() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for lattice in Lattice::ALL.repeat(200) {
            let (group, mut codes) = (lattice.group(), random.random::<[i8; 32]>());
            lattice.snap(&mut codes);
            assert!(lattice.holds(&codes));
            let nibbles = lattice.split(&codes, 32, 64);
            assert!(nibbles.len() == 64 && nibbles.iter().all(|it| (-8..8).contains(it)));
            for (at, &code) in codes.iter().enumerate() {
                let moved = lattice.generator()[at % group] * nibbles[32 + at / group];
                assert_eq!(code, 16 * nibbles[at] + moved);
            }
            codes[random.random_range(0..32)] ^= 1;
            assert!(!lattice.holds(&codes));
        }
        // It has the low bits of a point, and would need the coarse code 8.
        assert!(!Lattice::Pairs.holds(&[[127, 12]; 8].concat()));
    }
}
