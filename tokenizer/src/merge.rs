//! The merge loop of byte-pair encoding: always join the pair of lowest rank, leftmost first.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// Marks a missing id, rank or neighbour.
pub(crate) const NONE: u32 = u32::MAX;

/// Up to this many symbols, scanning for the best pair is faster than keeping a queue.
const SCAN_LIMIT: usize = 24;
/// Up to this many symbols, one heap is faster than a bucket for each rank.
const HEAP_LIMIT: usize = 4096;

/// What two neighbours become, and how early.
#[derive(Clone, Copy)]
pub(crate) struct Merge {
    pub rank: u32,
    pub id: u32,
}

const NO_MERGE: Merge = Merge {
    rank: NONE,
    id: NONE,
};

/// A token and the bytes of the word that it covers.
#[derive(Clone, Copy)]
pub(crate) struct Symbol {
    pub id: u32,
    pub start: u32,
    pub end: u32,
    with_next: Merge,
}

impl Symbol {
    pub fn new(id: u32, start: usize, end: usize) -> Self {
        Self {
            id,
            start: start as u32,
            end: end as u32,
            with_next: NO_MERGE,
        }
    }
}

/// Merges `symbols` in place until `rule` joins no more neighbours.
pub(crate) fn merge(symbols: &mut Vec<Symbol>, rule: impl Fn(&Symbol, &Symbol) -> Option<Merge>) {
    let rule = |left: &Symbol, right: &Symbol| rule(left, right).unwrap_or(NO_MERGE);
    for right in 1..symbols.len() {
        symbols[right - 1].with_next = rule(&symbols[right - 1], &symbols[right]);
    }
    if symbols.len() <= SCAN_LIMIT {
        merge_by_scanning(symbols, rule);
    } else {
        merge_by_queue(symbols, rule);
    }
}

fn merge_by_scanning(symbols: &mut Vec<Symbol>, rule: impl Fn(&Symbol, &Symbol) -> Merge) {
    while let Some(at) = (0..symbols.len()).min_by_key(|&at| symbols[at].with_next.rank)
        && symbols[at].with_next.rank != NONE
    {
        symbols[at].id = symbols[at].with_next.id;
        symbols[at].end = symbols.remove(at + 1).end;
        symbols[at].with_next = symbols
            .get(at + 1)
            .map_or(NO_MERGE, |next| rule(&symbols[at], next));
        if at > 0 {
            symbols[at - 1].with_next = rule(&symbols[at - 1], &symbols[at]);
        }
    }
}

fn merge_by_queue(symbols: &mut Vec<Symbol>, rule: impl Fn(&Symbol, &Symbol) -> Merge) {
    let count = symbols.len() as u32;
    let mut previous: Vec<u32> = (0..count).map(|at| at.wrapping_sub(1)).collect();
    let mut next: Vec<u32> = (1..=count).collect();
    let mut queue = Queue::new(symbols.len());
    for (at, symbol) in (0..).zip(symbols.iter()) {
        queue.push(symbol.with_next.rank, at);
    }
    while let Some((rank, at)) = queue.pop() {
        let left = at as usize;
        // Entries are not removed when a neighbour changes; they go stale.
        if symbols[left].with_next.rank != rank {
            continue;
        }
        let right = next[left] as usize;
        symbols[left].id = symbols[left].with_next.id;
        symbols[left].end = symbols[right].end;
        symbols[left].with_next = NO_MERGE;
        symbols[right] = Symbol::new(NONE, 0, 0);
        next[left] = next[right];
        if next[left] < count {
            let after = next[left] as usize;
            previous[after] = at;
            symbols[left].with_next = rule(&symbols[left], &symbols[after]);
            queue.push(symbols[left].with_next.rank, at);
        }
        if previous[left] != NONE {
            let before = previous[left] as usize;
            symbols[before].with_next = rule(&symbols[before], &symbols[left]);
            queue.push(symbols[before].with_next.rank, previous[left]);
        }
    }
    symbols.retain(|symbol| symbol.end != 0);
}

/// Yields `(rank, position)` in increasing order.
///
/// A merge nearly always leads to pairs of a later rank. Those wait in one bucket for each rank,
/// so the cost of a pair depends on the size of the vocabulary and not on the length of the word.
struct Queue {
    /// The rank being worked off, and its positions from last to first.
    rank: u32,
    positions: Vec<u32>,
    /// Pairs that turned up with a rank no later than `rank`.
    early: BinaryHeap<Reverse<(u32, u32)>>,
    later: BTreeMap<u32, Vec<u32>>,
}

impl Queue {
    fn new(symbols: usize) -> Self {
        Self {
            rank: if symbols <= HEAP_LIMIT { NONE } else { 0 },
            positions: Vec::new(),
            early: BinaryHeap::with_capacity(symbols.min(HEAP_LIMIT)),
            later: BTreeMap::new(),
        }
    }

    fn push(&mut self, rank: u32, at: u32) {
        match rank {
            NONE => {}
            _ if rank <= self.rank => self.early.push(Reverse((rank, at))),
            _ => self.later.entry(rank).or_default().push(at),
        }
    }

    fn pop(&mut self) -> Option<(u32, u32)> {
        if self.positions.is_empty() && self.early.is_empty() {
            (self.rank, self.positions) = self.later.pop_first()?;
            // The bucket is a few sorted runs, which the stable sort joins in linear time.
            self.positions.sort();
            self.positions.reverse();
        }
        let current = self.positions.last().map(|&at| (self.rank, at));
        match self.early.peek() {
            Some(&Reverse(early)) if current.is_none_or(|current| early < current) => {
                self.early.pop().map(|Reverse(early)| early)
            }
            _ => self.positions.pop().and(current),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::{Rng, SeedableRng};

    use super::*;

    fn ids(symbols: &[Symbol]) -> Vec<u32> {
        symbols.iter().map(|symbol| symbol.id).collect()
    }

    #[test]
    fn the_queue_agrees_with_scanning_even_if_ranks_tie_or_fall() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for length in (0..200).chain([HEAP_LIMIT + 1; 3]) {
            let table: [[Merge; 5]; 5] = [[(); 5]; 5].map(|row| {
                row.map(|()| match rng.random_range(0..12) {
                    rank @ 0..6 => Merge {
                        rank,
                        id: rng.random_range(0..5),
                    },
                    _ => NO_MERGE,
                })
            });
            let rule = |left: &Symbol, right: &Symbol| table[left.id as usize][right.id as usize];
            let mut scanned: Vec<_> = (0..length)
                .map(|at| Symbol::new(rng.random_range(0..5), at, at + 1))
                .collect();
            for right in 1..length {
                scanned[right - 1].with_next = rule(&scanned[right - 1], &scanned[right]);
            }
            let mut queued = scanned.clone();
            merge_by_scanning(&mut scanned, rule);
            merge_by_queue(&mut queued, rule);
            assert_eq!(ids(&queued), ids(&scanned), "length {length}");
        }
    }

    #[test]
    fn a_long_word_takes_at_most_three_lookups_a_symbol() {
        let length = 1 << 16;
        let mut symbols: Vec<_> = (0..length).map(|at| Symbol::new(0, at, at + 1)).collect();
        let lookups = Cell::new(0);
        merge(&mut symbols, |left, right| {
            lookups.set(lookups.get() + 1);
            (left.id == right.id).then_some(Merge {
                rank: left.id,
                id: left.id + 1,
            })
        });
        assert_eq!(ids(&symbols), [16]);
        assert!(lookups.get() <= 3 * length);
    }
}
