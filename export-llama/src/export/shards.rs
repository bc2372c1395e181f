//! Where to cut a model into context binaries.

use std::ops::Range;

use ptero_backend_qnn::Soc;

use crate::{Error, size_text};

/// Binaries are a little larger than their weights.
const OVERHEAD: f64 = 1.1;

/// The most bytes in a shard by default. Old devices allocate at most 2 GB at once.
const USUAL_SHARD_BYTES: u64 = 1_000_000_000;

/// How many shards to make.
#[derive(Clone, Copy)]
pub(super) enum Count {
    Exactly(usize),
    /// As few as keep each within the usual size and `most_bytes`. With `head_apart` the last part
    /// has one to itself, so that a runner can leave it out.
    Fewest {
        most_bytes: u64,
        head_apart: bool,
    },
}

/// The indices of the parts after which to cut. `parts` holds the bytes of each, and a context
/// holds them `copies` times.
pub(super) fn choose_cuts(
    parts: &[u64],
    copies: u64,
    soc: Soc,
    count: Count,
) -> Result<Vec<usize>, Error> {
    let fewest_within = |parts: &[u64], limit: u64| {
        let fits = |count: &usize| {
            largest(parts, &balance(parts, *count)) as f64 * OVERHEAD <= limit as f64
        };
        (1..=parts.len()).find(fits)
    };
    let limit = soc.max_graph_bytes().min(Soc::MAX_CONTEXT_BYTES / copies);
    let fewest = fewest_within(parts, limit).ok_or_else(|| {
        Error::Mismatch(format!(
            "one part of this model takes {}, more than the {} that {soc} loads at once; use a \
             recipe with fewer bits",
            size_text(parts.iter().copied().max().unwrap_or(0)),
            size_text(limit)
        ))
    })?;
    match count {
        Count::Exactly(count) if (fewest..=parts.len()).contains(&count) => {
            Ok(balance(parts, count))
        }
        Count::Exactly(count) => Err(Error::Option(format!(
            "the option `shards` is {count}, but this model takes from {fewest} to {} on {soc}",
            parts.len()
        ))),
        Count::Fewest {
            most_bytes,
            head_apart,
        } => {
            let body = &parts[..parts.len() - usize::from(head_apart)];
            // No cut helps below the size of one part.
            let least = (body.iter().copied().max().unwrap_or(0) as f64 * OVERHEAD).ceil() as u64;
            let usual = most_bytes
                .min(USUAL_SHARD_BYTES / copies)
                .max(least)
                .min(limit);
            let mut cuts = balance(body, fewest_within(body, usual).unwrap_or(body.len()));
            cuts.extend(head_apart.then_some(body.len() - 1));
            Ok(cuts)
        }
    }
}

/// Cuts for exactly `count` shards, of which the largest is as small as can be.
fn balance(parts: &[u64], count: usize) -> Vec<usize> {
    let fill = |capacity: u64| {
        let (mut cuts, mut held) = (Vec::new(), parts[0]);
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
    let (mut low, mut high) = (parts.iter().copied().max().unwrap_or(0), parts.iter().sum());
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
        let parts = [300_000_000; 8];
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
        let cuts = |copies, most_bytes, head_apart| {
            let count = Count::Fewest {
                most_bytes,
                head_apart,
            };
            choose_cuts(
                &[200_000_000; 9],
                copies,
                Soc::named("SM8650").unwrap(),
                count,
            )
            .unwrap()
        };
        assert_eq!(cuts(1, u64::MAX, false), [2, 5]);
        assert_eq!(cuts(1, u64::MAX, true), [3, 7]);
        assert_eq!(cuts(2, u64::MAX, true), [1, 3, 5, 7]);
        assert_eq!(cuts(1, 500_000_000, true), [1, 3, 5, 7]);
        assert_eq!(cuts(1, 0, true).len(), 8);
    }
}
