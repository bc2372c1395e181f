//! Memory planning: places values in one arena, reusing the space of those that are dead.

use std::cmp::Reverse;
use std::ops::Range;

/// A cache line, and the width of the widest vector load.
const ALIGNMENT: u64 = 64;

/// A value to be placed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub bytes: u64,
    /// The step that writes it.
    pub first_step: usize,
    /// The last step that reads it. That step's outputs may not overlap it.
    pub last_step: usize,
}

impl Buffer {
    fn lives_with(&self, other: &Self) -> bool {
        self.first_step <= other.last_step && other.first_step <= self.last_step
    }
}

/// The offset of each buffer, and the size of the arena. Larger buffers choose first, and each
/// takes the lowest gap that is free for its whole life.
pub(super) fn plan(buffers: &[Buffer]) -> (Vec<u64>, u64) {
    let mut order: Vec<usize> = (0..buffers.len()).collect();
    order.sort_by_key(|&index| Reverse(buffers[index].bytes));
    let mut offsets = vec![0; buffers.len()];
    // Sorted by start.
    let mut placed: Vec<(Range<u64>, Buffer)> = Vec::new();
    for index in order {
        let buffer = buffers[index];
        let bytes = buffer.bytes.next_multiple_of(ALIGNMENT);
        let mut offset = 0;
        for (taken, _) in placed.iter().filter(|(_, other)| other.lives_with(&buffer)) {
            if offset + bytes <= taken.start {
                break;
            }
            offset = offset.max(taken.end);
        }
        offsets[index] = offset;
        let position = placed.partition_point(|(taken, _)| taken.start < offset);
        placed.insert(position, (offset..offset + bytes, buffer));
    }
    (
        offsets,
        placed.iter().map(|(taken, _)| taken.end).max().unwrap_or(0),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_chain_needs_two_buffers() {
        let link = |step| Buffer {
            bytes: 100,
            first_step: step,
            last_step: step + 1,
        };
        assert_eq!(plan(&[0, 1, 2, 3].map(link)), (vec![0, 128, 0, 128], 256));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn live_buffers_never_overlap(raw in prop::collection::vec((0..600_u64, 0..10_usize, 0..4_usize), 0..30)) {
            let buffer = |&(bytes, first_step, length)| Buffer { bytes, first_step, last_step: first_step + length };
            let buffers: Vec<Buffer> = raw.iter().map(buffer).collect();
            let (offsets, size) = plan(&buffers);
            for step in 0..14 {
                let mut used = vec![false; size as usize];
                for (buffer, &offset) in buffers.iter().zip(&offsets) {
                    if (buffer.first_step..=buffer.last_step).contains(&step) {
                        let bytes = &mut used[offset as usize..][..buffer.bytes as usize];
                        prop_assert!(offset % ALIGNMENT == 0 && !bytes.contains(&true));
                        bytes.fill(true);
                    }
                }
            }
        }
    }
}
