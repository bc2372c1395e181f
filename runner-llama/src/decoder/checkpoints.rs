//! Copies of the state that cannot be cut, so that a rewind need not go back to the start.

use std::fmt;
use std::sync::Arc;

use super::Decoder;
use super::state::State;

/// A checkpoint is taken before the first call that comes this many tokens after the last one.
const INTERVAL: usize = 32;
const DEFAULT_BUDGET: usize = 64 << 20;

/// The default, or room for two checkpoints if that is more.
pub(super) fn default_budget(state: &State, max_slots: usize) -> usize {
    DEFAULT_BUDGET.max(2 * state.checkpoint_bytes(max_slots))
}

/// Bytes of state, which the decoder and its cached prefixes share.
#[derive(Clone)]
pub(super) struct Saved(pub Arc<Vec<u8>>);

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

/// The checkpoints of one text.
#[derive(Clone, Debug, Default)]
pub(super) struct Checkpoints {
    /// Each with its number of tokens, in rising order.
    list: Vec<(usize, Saved)>,
    /// The tokens of the checkpoint that is the last to be given up.
    pinned: usize,
    /// The tokens of the latest one that was taken, even if there was no room for it.
    taken: usize,
}

impl Checkpoints {
    pub fn at(&self, len: usize) -> Option<&[u8]> {
        let (_, saved) = self.list.iter().rfind(|(own, _)| *own == len)?;
        Some(&saved.0)
    }

    /// The tokens of the latest checkpoint that has at most `len`. The start always counts as one.
    pub fn latest_up_to(&self, len: usize) -> usize {
        let mut lens = self.list.iter().map(|&(own, _)| own);
        lens.rfind(|&own| own <= len).unwrap_or(0)
    }

    pub fn forget_after(&mut self, len: usize) {
        self.list.retain(|&(own, _)| own <= len);
        self.taken = self.latest_up_to(len);
    }

    pub fn bytes(&self) -> usize {
        self.list.iter().map(|(_, saved)| saved.0.len()).sum()
    }

    /// Gives up checkpoints until they fit `budget`. Those that stay lie closer together towards
    /// the end, so a rewind loses tokens in proportion to how far it goes.
    pub fn thin_to(&mut self, budget: usize) {
        while self.bytes() > budget {
            let end = self.taken + INTERVAL;
            let len_at = |index: usize| self.list.get(index).map_or(end, |&(len, _)| len);
            let worth = |&index: &usize| {
                let before = index.checked_sub(1).map_or(0, len_at);
                let gap = len_at(index + 1) - before;
                (len_at(index) == self.pinned, 1000 * gap / (end - before))
            };
            let least = (0..self.list.len()).min_by_key(worth);
            self.list
                .remove(least.expect("some checkpoint takes bytes"));
        }
    }
}

impl Decoder {
    /// Makes sure that a rewind can come back to this point, until the next prompt or the next call
    /// of this. It does nothing for state that can be cut anywhere.
    pub fn checkpoint(&mut self) {
        self.checkpoints.pinned = self.state.len();
        self.take_checkpoint();
    }

    /// Limits the memory of checkpoints. The default is 64 MiB, or two checkpoints if that is more.
    pub fn set_checkpoint_budget(&mut self, bytes: usize) {
        self.checkpoint_budget = bytes;
        self.checkpoints.thin_to(bytes);
    }

    /// The memory that checkpoints take now.
    pub fn checkpoint_bytes(&self) -> usize {
        self.checkpoints.bytes()
    }

    pub(super) fn take_checkpoint_if_due(&mut self) {
        if self.state.len() >= self.checkpoints.taken + INTERVAL {
            self.take_checkpoint();
        }
    }

    pub(super) fn take_checkpoint(&mut self) {
        let len = self.state.len();
        self.checkpoints.taken = len;
        if self.checkpoints.latest_up_to(len) == len
            || self.state.can_cut(self.max_slots)
            || self.state.checkpoint_bytes(len) > self.checkpoint_budget
        {
            return;
        }
        let saved = Saved(Arc::new(self.state.checkpoint()));
        self.checkpoints.list.push((len, saved));
        self.checkpoints.thin_to(self.checkpoint_budget);
    }
}
