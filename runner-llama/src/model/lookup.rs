//! Guesses how a text goes on, from what followed its end earlier. One scan serves a whole draft.

/// Longer matches count as this long.
const LONGEST_MATCH: usize = 12;
/// The same for a match of all but the last token, as after a word that was replaced.
const LONGEST_NEAR_MATCH: usize = 3;
/// An exact match counts as a near one that is so many tokens longer.
const EXACT_BONUS: usize = 2;
/// Without any match, so many of the last tokens vote for themselves.
const RECENT_TOKENS: usize = 128;

/// A place that the text may be copying from.
#[derive(Clone, Copy)]
struct Source {
    /// The position of the token that it votes for.
    next: usize,
    votes: u64,
}

pub(super) struct Lookup {
    sources: Vec<Source>,
    /// The longest exact match.
    pub matched: usize,
}

impl Lookup {
    /// Each match of the end of `tokens` votes four times as strongly for each token of its length.
    /// With `takes_long_shots`, near matches vote too, and failing those the recent tokens.
    pub fn new(tokens: &[u32], takes_long_shots: bool) -> Self {
        let (mut sources, mut matched) = (Vec::new(), 0);
        let shared = |end: usize, skipped: usize, longest: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            let pairs = pairs.skip(skipped).take(longest);
            pairs.take_while(|(a, b)| a == b).count()
        };
        let last = tokens.last();
        let before_last = tokens.iter().nth_back(1).filter(|_| takes_long_shots);
        for next in 1..tokens.len() {
            let length = if tokens.get(next - 1) == last {
                let length = shared(next, 0, LONGEST_MATCH);
                matched = matched.max(length);
                length + EXACT_BONUS
            } else if next > 1 && tokens.get(next - 2) == before_last {
                shared(next, 1, LONGEST_NEAR_MATCH)
            } else {
                continue;
            };
            let votes = 1 << (2 * length);
            sources.push(Source { next, votes });
        }
        if sources.is_empty() && takes_long_shots {
            let recent = tokens.len().saturating_sub(RECENT_TOKENS)..tokens.len().saturating_sub(1);
            sources.extend(recent.map(|next| Source { next, votes: 1 }));
        }
        Self { sources, matched }
    }

    /// Appends up to `count` guesses to the same `tokens`. The latest source wins a tie.
    pub fn extend(mut self, tokens: &mut Vec<u32>, count: usize) {
        for _ in 0..count {
            self.sources.sort_by_key(|it| tokens[it.next]);
            let parties = (self.sources).chunk_by(|a, b| tokens[a.next] == tokens[b.next]);
            let standing = |party: &&[Source]| {
                let votes: u64 = party.iter().map(|it| it.votes).sum();
                (votes, party[party.len() - 1].next)
            };
            let Some(winners) = parties.max_by_key(standing) else {
                return;
            };
            tokens.push(tokens[winners[0].next]);
            self.sources = winners.to_vec();
            self.sources.iter_mut().for_each(|it| it.next += 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(tokens: &[u32], count: usize, takes_long_shots: bool) -> Vec<u32> {
        let mut all = tokens.to_vec();
        Lookup::new(tokens, takes_long_shots).extend(&mut all, count);
        all.split_off(tokens.len())
    }

    #[test]
    fn long_matches_win_then_many_then_the_latest() {
        assert_eq!(draft(&[1, 2, 7, 2, 8, 2, 8, 1, 2], 3, false), [7, 2, 8]);
        assert_eq!(draft(&[2, 7, 2, 7, 2, 8, 2], 1, false), [7]);
        assert_eq!(draft(&[2, 7, 2, 8, 2], 1, false), [8]);
        assert_eq!(Lookup::new(&[1, 2, 7, 2, 1, 2], false).matched, 2);
        assert_eq!(Lookup::new(&[5; 40], false).matched, LONGEST_MATCH);
    }

    #[test]
    fn a_draft_goes_on_into_itself() {
        assert_eq!(draft(&[9, 1, 2, 1], 5, false), [2, 1, 2, 1, 2]);
    }

    #[test]
    fn only_long_shots_pass_a_replaced_token_or_guess_without_a_match() {
        let replaced = [1, 2, 3, 4, 5, 1, 2, 9];
        assert_eq!(draft(&replaced, 2, true), [4, 5]);
        assert_eq!(draft(&[4, 6, 4, 7, 8, 9], 1, true), [4]);
        assert_eq!(Lookup::new(&replaced, true).matched, 0);
        for unmatched in [&replaced[..], &[1, 2, 3], &[1], &[]] {
            assert!(draft(unmatched, 2, false).is_empty());
        }
        assert!(draft(&[1], 2, true).is_empty() && draft(&[], 2, true).is_empty());
    }
}
