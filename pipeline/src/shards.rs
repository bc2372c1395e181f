//! Where to cut a network into context binaries.

use std::ops::Range;

use ptero_backend_qnn::Soc;
use ptero_problem::{option, problem};

use crate::error::Error;
use crate::event::size_text;
use crate::network::{BlockKind, Network};

/// Binaries are a little larger than their weights.
const OVERHEAD: f64 = 1.1;

/// The most bytes in a shard by default. Old devices allocate at most 2 GB at once.
const USUAL_SHARD_BYTES: u64 = 1_000_000_000;

/// The size of a block.
#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    pub bytes: u64,
    /// What Qualcomm's compiler takes for it.
    pub compiler_memory: u64,
}

/// How many shards to make.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Count {
    Exactly(usize),
    /// As few as keep each within the usual size and the compiler within `most_memory`. With
    /// `head_apart` the last part has one to itself, so that a runner can leave it out.
    Fewest {
        most_memory: u64,
        head_apart: bool,
    },
}

/// A network's blocks, in shards.
#[derive(Clone, Debug)]
pub(crate) struct Shards {
    /// The nodes after which a shard ends.
    cuts: Vec<String>,
    /// The number of last shards that run only when logits are wanted. They hold the head alone, or
    /// layers that write no state.
    pub only_for_results: usize,
    /// What Qualcomm's compiler takes for the shard that needs most.
    pub compiler_memory: u64,
}

impl Shards {
    /// There is one of `parts` for each block of `network`. A context holds each `copies` times.
    pub fn cut(
        network: &Network,
        parts: &[Part],
        copies: u64,
        soc: Soc,
        count: Count,
    ) -> Result<Self, Error> {
        let last_stateful = network.last_stateful_block();
        let cuts = match (count, last_stateful) {
            // A chunk of a prompt can then stop after that block.
            (
                Count::Fewest {
                    most_memory,
                    head_apart: true,
                },
                Some(last),
            ) => {
                let (before, after) = parts.split_at(last + 1);
                let head_apart = false;
                let mut cuts = choose_cuts(
                    before,
                    copies,
                    soc,
                    Count::Fewest {
                        most_memory,
                        head_apart,
                    },
                )?;
                let later = choose_cuts(after, copies, soc, count)?;
                cuts.push(last);
                cuts.extend(later.iter().map(|cut| cut + before.len()));
                cuts
            }
            _ => choose_cuts(parts, copies, soc, count)?,
        };
        let blocks = network.blocks();
        let is_only_for_results = |&&cut: &&usize| {
            matches!(&blocks[cut + 1..], [only] if only.kind == BlockKind::Head)
                || last_stateful.is_some_and(|last| last <= cut)
        };
        let memory = Vec::from_iter(parts.iter().map(|it| it.compiler_memory));
        Ok(Self {
            only_for_results: cuts.iter().filter(is_only_for_results).count(),
            compiler_memory: largest(&memory, &cuts),
            cuts: cuts.iter().map(|&part| blocks[part].end.clone()).collect(),
        })
    }

    pub fn cuts(&self) -> Vec<&str> {
        self.cuts.iter().map(String::as_str).collect()
    }
}

/// The indices of the parts after which to cut.
fn choose_cuts(parts: &[Part], copies: u64, soc: Soc, count: Count) -> Result<Vec<usize>, Error> {
    let fewest_within = |sizes: &[u64], limit: u64| {
        (1..=sizes.len()).find(|&count| largest(sizes, &balance(sizes, count)) <= limit)
    };
    let bytes = Vec::from_iter(parts.iter().map(|it| (it.bytes as f64 * OVERHEAD) as u64));
    let limit = soc.max_graph_bytes().min(Soc::MAX_CONTEXT_BYTES / copies);
    let fewest = fewest_within(&bytes, limit).ok_or_else(|| {
        let largest = size_text(bytes.iter().copied().max().unwrap_or(0));
let limit = size_text(limit);
Error::Mismatch(problem!(
            "one part of this model takes {largest}, more than the {limit} that {soc} loads at once";
            "use a recipe with fewer bits"
        ))
    })?;
    match count {
        Count::Exactly(count) if (fewest..=parts.len()).contains(&count) => {
            Ok(balance(&bytes, count))
        }
        Count::Exactly(count) => Err(Error::Option(problem!(
            option("shards"),
            " is {count}, but this model takes from {fewest} to ",
            parts.len().to_string(),
            " on {soc}"
        ))),
        Count::Fewest {
            most_memory,
            head_apart,
        } => {
            let body = &parts[..parts.len() - usize::from(head_apart)];
            let usual = (USUAL_SHARD_BYTES / copies).min(limit);
            // A part fills a shard by its size or by its memory, whichever is nearer the limit.
            let load = |(part, &bytes): (&Part, &u64)| {
                let share = part.compiler_memory as f64 / most_memory.max(1) as f64;
                bytes.max((share.min(1.0) * usual as f64) as u64).min(usual)
            };
            let loads = Vec::from_iter(body.iter().zip(&bytes).map(load));
            let mut cuts = balance(&loads, fewest_within(&loads, usual).unwrap_or(body.len()));
            cuts.extend(head_apart.then_some(body.len() - 1));
            Ok(cuts)
        }
    }
}

/// Cuts for exactly `count` shards, of which the largest is as small as can be.
fn balance(parts: &[u64], count: usize) -> Vec<usize> {
    let fill = |capacity: u64| {
        let mut cuts = Vec::new();
        let mut held = parts[0];
        for (index, &bytes) in parts.iter().enumerate().skip(1) {
            let each_needs_its_own = parts.len() - index + cuts.len() < count;
            if held + bytes > capacity || each_needs_its_own {
                cuts.push(index - 1);
                held = 0;
            }
            held += bytes;
        }
        cuts
    };
    let mut low = parts.iter().copied().max().unwrap_or(0);
    let mut high = parts.iter().sum();
    while low < high {
        let middle = u64::midpoint(low, high);
        if fill(middle).len() < count {
            high = middle
        } else {
            low = middle + 1
        }
    }
    fill(low)
}

fn largest(parts: &[u64], cuts: &[usize]) -> u64 {
    let bytes = |range: Range<usize>| parts[range].iter().sum();
    let starts = [0].into_iter().chain(cuts.iter().map(|cut| cut + 1));
    let ends = cuts.iter().map(|cut| cut + 1).chain([parts.len()]);
    starts
        .zip(ends)
        .map(|(start, end)| bytes(start..end))
        .max()
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    fn part(megabytes: u64) -> Part {
        Part {
            bytes: megabytes * 1_000_000,
            compiler_memory: megabytes * 10_000_000,
        }
    }

    #[test]
    fn any_count_is_met_exactly_and_no_other_cuts_are_better() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..200 {
            let parts: Vec<u64> = (0..random.random_range(1..9))
                .map(|_| random.random_range(1..50))
                .collect();
            let gaps = parts.len() - 1;
            for choice in 0_u32..1 << gaps {
                let other: Vec<usize> = (0..gaps).filter(|gap| choice >> gap & 1 == 1).collect();
                let cuts = balance(&parts, other.len() + 1);
                assert_eq!(cuts.len(), other.len());
                assert!(largest(&parts, &cuts) <= largest(&parts, &other));
            }
        }
    }

    #[test]
    fn the_chip_decides_the_fewest_shards() {
        let parts = [part(300); 8];
        let count = |soc, copies, wanted| {
            let cuts = choose_cuts(
                &parts,
                copies,
                Soc::named(soc).unwrap(),
                Count::Exactly(wanted),
            );
            cuts.map(|cuts| cuts.len() + 1)
                .map_err(|error| error.to_string())
        };
        assert_eq!(count("SM8650", 1, 1), Ok(1));
        assert_eq!(count("SA8295", 1, 5), Ok(5));
        for (soc, copies, wanted) in [("SM8650", 2, 1), ("SA8295", 1, 1), ("SA8295", 1, 9)] {
            assert!(
                count(soc, copies, wanted)
                    .unwrap_err()
                    .contains("from 2 to 8")
            );
        }
    }

    #[test]
    fn by_default_shards_fit_a_gigabyte_and_the_host_and_leave_the_head_apart() {
        let cuts = |copies, most_memory, head_apart| {
            let count = Count::Fewest {
                most_memory,
                head_apart,
            };
            choose_cuts(
                &[part(200); 9],
                copies,
                Soc::named("SM8650").unwrap(),
                count,
            )
            .unwrap()
        };
        assert_eq!(cuts(1, u64::MAX, false), [2, 5]);
        assert_eq!(cuts(1, u64::MAX, true), [3, 7]);
        assert_eq!(cuts(2, u64::MAX, true), [1, 3, 5, 7]);
        assert_eq!(cuts(1, 5_000_000_000, true), [1, 3, 5, 7]);
        assert_eq!(cuts(1, 0, true).len(), 8);
    }

    #[test]
    fn no_shard_of_several_parts_takes_more_memory_than_allowed() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(2);
        for _ in 0..200 {
            let parts = Vec::from_iter((0..20).map(|_| part(random.random_range(1..100))));
            let most_memory = random.random_range(1_000_000_000..6_000_000_000);
            let count = Count::Fewest {
                most_memory,
                head_apart: random.random(),
            };
            let cuts = choose_cuts(&parts, 1, Soc::named("SM8650").unwrap(), count).unwrap();
            let memory = Vec::from_iter(parts.iter().map(|it| it.compiler_memory));
            // Each load is rounded down to a whole number.
            assert!(largest(&memory, &cuts) <= most_memory + 1000);
        }
    }
}
