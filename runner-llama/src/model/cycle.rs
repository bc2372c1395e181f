//! Tells when an answer is stuck in an exact cycle of tokens.

/// The longest cycle that is noticed.
const MAX_PERIOD: usize = 512;

/// How many tokens a cycle must fill before it counts. Rows of zeros, rules and refrains are exact
/// cycles too, so this is generous: 20 rounds but from 400 to 800 tokens, and at least 4 rounds.
fn stuck_len(period: usize) -> usize {
    (20 * period).clamp(400, 800).max(4 * period)
}

pub(super) struct Cycles {
    /// For each period from 1, how many of the latest tokens equal the one a period before them.
    matches: [usize; MAX_PERIOD],
    /// For each period, the prompt's longest such run. An answer may be copying it.
    in_prompt: [Option<usize>; MAX_PERIOD],
}

impl Cycles {
    pub fn new() -> Self {
        Self {
            matches: [0; MAX_PERIOD],
            in_prompt: [None; MAX_PERIOD],
        }
    }

    /// Call this once for each new token of `answer`.
    pub fn is_stuck(&mut self, prompt: &[u32], answer: &[u32]) -> bool {
        let Some((last, before)) = answer.split_last() else {
            return false;
        };
        let mut is_stuck = false;
        for (index, earlier) in before.iter().rev().take(MAX_PERIOD).enumerate() {
            let period = index + 1;
            let matches = &mut self.matches[index];
            *matches = if earlier == last { *matches + 1 } else { 0 };
            if let Some(excess) = (*matches + period).checked_sub(stuck_len(period)) {
                let copied = &mut self.in_prompt[index];
                is_stuck |= excess >= *copied.get_or_insert_with(|| longest_run(prompt, period));
            }
        }
        is_stuck
    }
}

fn longest_run(tokens: &[u32], period: usize) -> usize {
    let pairs = tokens.iter().zip(tokens.iter().skip(period));
    let runs = pairs.scan(0, |run, (earlier, later)| {
        *run = if earlier == later { *run + 1 } else { 0 };
        Some(*run)
    });
    runs.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stuck_at(prompt: &[u32], answer: impl Iterator<Item = u32>) -> Option<usize> {
        let answer: Vec<_> = answer.take(3000).collect();
        let mut cycles = Cycles::new();
        (1..=answer.len()).find(|&len| cycles.is_stuck(prompt, &answer[..len]))
    }

    #[test]
    fn an_exact_cycle_ends_after_many_rounds() {
        for (period, len) in [(1, 400), (7, 400), (30, 600), (100, 800), (512, 2048)] {
            let answer = (9000..9005).chain((0..period).cycle());
            assert_eq!(stuck_at(&[1, 2, 3], answer), Some(5 + len));
        }
    }

    #[test]
    fn rows_that_differ_in_one_token_never_count() {
        let rows = (100..).flat_map(|number| (0..20).chain([number]));
        assert_eq!(stuck_at(&[], rows), None);
        let zeros = (100..).flat_map(|number| [0; 300].into_iter().chain([number]));
        assert_eq!(stuck_at(&[], zeros), None);
    }

    #[test]
    fn a_cycle_in_the_prompt_may_be_copied_whole() {
        let rows = || (0..10).cycle();
        let prompt: Vec<_> = rows().take(1000).chain([77]).collect();
        assert_eq!(stuck_at(&prompt, rows().take(1000)), None);
        assert!(stuck_at(&prompt, rows()).is_some());
    }
}
