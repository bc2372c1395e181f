//! Moves keys and values within the cache tensors, as bytes.
//!
//! Slots past the last cached token are kept at zero. They are masked, but a quantized softmax can
//! still round differently on what they hold, and an answer must not depend on an earlier one.

/// A cache tensor seen as `[rows, slots, cell]`, which covers both of its forms. Keys are stored
/// transposed: a row is one channel of one head, and a cell is one value. For values, a row is a
/// head and a cell holds all of its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CacheLayout {
    pub rows: usize,
    /// The bytes that one token takes in one row.
    pub cell: usize,
}

/// Where one call's new keys or values go.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Append {
    /// The slots in each row of the cache.
    pub slots: usize,
    /// The first slot to write.
    pub at: usize,
    /// The tokens in each row of the method's output.
    pub width: usize,
    /// The first of those to keep, and how many.
    pub first: usize,
    pub count: usize,
}

impl CacheLayout {
    pub fn bytes(self, slots: usize) -> usize {
        self.rows * slots * self.cell
    }

    pub fn append(self, cache: &mut [u8], new: &[u8], append: Append) {
        let stride = append.slots * self.cell;
        let run = append.count * self.cell;
        let targets = cache[append.at * self.cell..].chunks_mut(stride);
        let sources = new[append.first * self.cell..].chunks(append.width * self.cell);
        let rows = targets.zip(sources);
        // A decode step writes one key value to each row, where a call to `memcpy` would dominate.
        match run {
            1 => rows.for_each(|(to, from)| to[0] = from[0]),
            2 => rows.for_each(|(to, from)| to[..2].copy_from_slice(&from[..2])),
            _ => rows.for_each(|(to, from)| to[..run].copy_from_slice(&from[..run])),
        }
    }

    /// Changes the slots in each row from `from` to `to` in place, keeping the first `used`.
    pub fn repack(self, cache: &mut [u8], from: usize, to: usize, used: usize) {
        let run = used * self.cell;
        let mut move_row = |row: usize| {
            let (source, target) = (row * from * self.cell, row * to * self.cell);
            cache.copy_within(source..source + run, target);
            let vacated = if target > source {
                source..target.min(source + run)
            } else {
                source.max(target + run)..source + run
            };
            cache[vacated].fill(0);
        };
        if to > from {
            (1..self.rows).rev().for_each(&mut move_row);
        } else {
            (1..self.rows).for_each(&mut move_row);
        }
    }

    /// Zeroes the slots `range` of every row.
    pub fn clear(self, cache: &mut [u8], slots: usize, range: std::ops::Range<usize>) {
        for row in cache.chunks_exact_mut(slots * self.cell).take(self.rows) {
            row[range.start * self.cell..range.end * self.cell].fill(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cache as it should be with `used` tokens, in a buffer of `capacity` slots.
    fn expected(layout: CacheLayout, slots: usize, used: usize, capacity: usize) -> Vec<u8> {
        let mut cache = vec![0; layout.bytes(capacity)];
        for row in 0..layout.rows {
            for byte in 0..used * layout.cell {
                cache[row * slots * layout.cell + byte] = (1 + row * 37 + byte) as u8;
            }
        }
        cache
    }

    #[test]
    fn repacking_keeps_the_tokens_and_zeroes_the_rest() {
        for cell in 1..4 {
            let layout = CacheLayout { rows: 5, cell };
            for (from, to) in (0..8).flat_map(|from| (0..8).map(move |to| (from, to))) {
                for used in 0..=usize::min(from, to) {
                    let mut cache = expected(layout, from, used, 7);
                    layout.repack(&mut cache, from, to, used);
                    assert_eq!(cache, expected(layout, to, used, 7), "{from} {to} {used}");
                }
            }
        }
    }
}
