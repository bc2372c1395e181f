//! Measures how long an answer has been repeating itself.
//!
//! Penalties on single tokens do not end a small model's loops: it varies the loop, or rambles.

use std::collections::VecDeque;

/// A token repeats if the run of this many that it ends has occurred before.
const RUN_TOKENS: usize = 4;
/// The longest loop that is noticed.
const REMEMBERED_TOKENS: usize = 512;
/// A new token cancels this many repeated ones, so lists and code that repeat in part stay at zero.
const RELIEF: u32 = 2;

#[derive(Debug, Default)]
pub(super) struct Loops {
    recent: VecDeque<u32>,
    pub repeats: u32,
}

impl Loops {
    pub fn push(&mut self, id: u32) {
        if self.recent.len() == REMEMBERED_TOKENS {
            self.recent.pop_front();
        }
        self.recent.reserve(REMEMBERED_TOKENS - self.recent.len());
        self.recent.push_back(id);
        let mut runs = self.recent.make_contiguous().windows(RUN_TOKENS);
        self.repeats = match runs
            .next_back()
            .is_some_and(|last| runs.any(|run| run == last))
        {
            true => self.repeats + 1,
            false => self.repeats.saturating_sub(RELIEF),
        };
    }
}
