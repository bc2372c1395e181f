//! The states of earlier texts, set aside so that conversations can take turns on one model.
//!
//! Each has an owner, and only a text of the same owner is ever compared with it. So nothing that
//! one owner sees, its count of cached tokens or its timing, depends on another's words.

use std::sync::Arc;

use super::Decoder;
use super::checkpoints::{Checkpoints, Saved};
use super::state::State;
use crate::role::ShortRope;

const DEFAULT_BUDGET: usize = 256 << 20;
/// Every prompt is compared with each prefix of its owner.
const MAX_PREFIXES: usize = 256;
const CHECKPOINTS_IN_A_PREFIX: usize = 4;
/// A conversation counts as this many requests younger than it is. Chat clients send several side
/// requests after each turn, which are never continued and must not push it out.
const HEAD_START: u64 = 4;
/// Copying this many tokens of state costs at most what computing one does.
const COPIES_PER_TOKEN: usize = 64;

/// The number of tokens with which both start.
pub(crate) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Whether a text of `len` tokens is worth keeping beside one that has the first `shared` of them.
fn is_worth_keeping(len: usize, shared: usize) -> bool {
    len - shared > (len / 16).min(32)
}

#[derive(Debug)]
struct Prefix {
    owner: String,
    tokens: Vec<u32>,
    rope: Option<ShortRope>,
    state: Saved,
    checkpoints: Checkpoints,
    /// The prefix with the lowest is the first to go.
    rank: u64,
}

impl Prefix {
    fn bytes(&self) -> usize {
        self.owner.len()
            + size_of_val(&*self.tokens)
            + self.state.0.len()
            + self.checkpoints.bytes()
    }
}

#[derive(Debug)]
pub(super) struct Prefixes {
    list: Vec<Prefix>,
    budget: usize,
    /// Counts the requests.
    clock: u64,
    /// Whose text the decoder holds, and whether most of its prompt was cached.
    owner: String,
    is_conversation: bool,
}

impl Prefixes {
    /// The default, or room for a text that fills the context if that is more.
    pub fn with_default_budget(state: &State, max_slots: usize) -> Self {
        let checkpoints = CHECKPOINTS_IN_A_PREFIX * state.checkpoint_bytes(max_slots);
        let longest = state.bytes(max_slots) + checkpoints + max_slots * size_of::<u32>();
        Self {
            list: Vec::new(),
            budget: DEFAULT_BUDGET.max(longest),
            clock: 0,
            owner: String::new(),
            is_conversation: false,
        }
    }

    pub fn clear(&mut self) {
        self.list.clear();
    }

    fn bytes(&self) -> usize {
        self.list.iter().map(Prefix::bytes).sum()
    }

    /// Frees `bytes` of the budget, if prefixes of at most this rank are enough for that.
    fn make_room(&mut self, bytes: usize, rank: u64) -> bool {
        let staying = self.list.iter().filter(|prefix| prefix.rank > rank);
        if staying.map(Prefix::bytes).sum::<usize>() + bytes > self.budget {
            return false;
        }
        self.list.sort_by_key(|it| std::cmp::Reverse(it.rank));
        self.list.truncate(MAX_PREFIXES - 1);
        while self.bytes() + bytes > self.budget {
            self.list.pop();
        }
        true
    }
}

impl Decoder {
    /// Gets ready for `prompt`, and returns how many of its tokens the decoder now holds. The
    /// caller feeds the rest, which is at least the last token.
    ///
    /// They come from the text fed so far or from a cached prefix, and only from one of the same
    /// `owner`. The text fed so far becomes a cached prefix if much of it would be lost.
    pub fn resume(&mut self, owner: &str, prompt: &[u32]) -> usize {
        self.resume_up_to(owner, prompt, prompt.len().saturating_sub(1))
    }

    /// Limits the memory of cached prefixes. The default is 256 MiB, or what a full context takes
    /// if that is more. Memory is taken only as prefixes are cached.
    pub fn set_prefix_budget(&mut self, bytes: usize) {
        self.prefixes.budget = bytes;
        self.prefixes.make_room(0, u64::MAX);
    }

    /// The memory that cached prefixes take now.
    pub fn prefix_bytes(&self) -> usize {
        self.prefixes.bytes()
    }

    /// Whose text the decoder holds.
    pub(crate) fn owner(&self) -> &str {
        &self.prefixes.owner
    }

    /// Like [`Self::resume`], but keeps at most `limit` tokens.
    pub(crate) fn resume_up_to(&mut self, owner: &str, text: &[u32], limit: usize) -> usize {
        self.prefixes.clock += 1;
        let rope = self.rope_for(text.len());
        let usable = |tokens: &[u32], own_rope, checkpoints: &Checkpoints| match own_rope == rope {
            true => {
                let wanted = shared_len(tokens, text).min(limit);
                self.reachable(wanted, tokens.len(), checkpoints)
            }
            false => 0,
        };
        let committed = self.state.len();
        let held = match self.owner() == owner {
            true => &self.tokens[..committed],
            false => &[],
        };
        let shared = shared_len(held, text);
        let of_held = usable(held, self.rope, &self.checkpoints);
        let prefixes = self.prefixes.list.iter().enumerate();
        let best = prefixes
            .filter(|(_, prefix)| prefix.owner == owner)
            .filter_map(|(index, prefix)| {
                let kept = usable(&prefix.tokens, prefix.rope, &prefix.checkpoints);
                let gain = kept.saturating_sub(of_held);
                (gain * COPIES_PER_TOKEN >= prefix.tokens.len()).then_some((kept, index))
            })
            .max();

        let found = best.map(|(_, index)| self.prefixes.list.swap_remove(index));
        if is_worth_keeping(committed, shared) {
            self.set_aside();
        }
        if let Some(prefix) = found {
            self.take_up(prefix, text);
        }
        let kept = self.rewind(best.map_or(of_held, |(kept, _)| kept));
        owner.clone_into(&mut self.prefixes.owner);
        self.prefixes.is_conversation = 2 * kept >= text.len();
        kept
    }

    /// Caches the text fed so far, if there is room for it.
    fn set_aside(&mut self) {
        let len = self.state.len();
        let tokens = &self.tokens[..len];
        let owner = self.prefixes.owner.clone();
        let is_alike = |prefix: &Prefix| prefix.owner == owner && prefix.rope == self.rope;
        let covers = |long: &[u32], short: &[u32]| {
            long == short || (long.starts_with(short) && self.state.can_cut(long.len()))
        };
        let list = &mut self.prefixes.list;
        if self.state.is_empty()
            || (list.iter()).any(|it| is_alike(it) && covers(&it.tokens, tokens))
        {
            return;
        }
        let mut checkpoints = self.checkpoints.clone();
        checkpoints.thin_to(CHECKPOINTS_IN_A_PREFIX * self.state.checkpoint_bytes(len));
        let bytes = owner.len() + size_of_val(tokens) + self.state.bytes(len) + checkpoints.bytes();
        let rank = self.prefixes.clock + HEAD_START * u64::from(self.prefixes.is_conversation);
        let mut saved = Vec::new();
        if !self.prefixes.make_room(bytes, rank)
            || saved.try_reserve_exact(self.state.bytes(len)).is_err()
        {
            return;
        }
        self.state.write(&mut saved).expect("writing to memory");
        (self.prefixes.list).retain(|it| !(is_alike(it) && covers(tokens, &it.tokens)));
        self.prefixes.list.push(Prefix {
            owner,
            tokens: tokens.to_vec(),
            rope: self.rope,
            state: Saved(Arc::new(saved)),
            checkpoints,
            rank,
        });
    }

    /// Makes `prefix` the text fed so far. It stays cached if `text` lacks much of it.
    fn take_up(&mut self, mut prefix: Prefix, text: &[u32]) {
        let len = prefix.tokens.len();
        (self.state.read(len, &mut &prefix.state.0[..])).expect("the prefix is whole");
        self.tokens.clear();
        self.tokens.extend(&prefix.tokens);
        self.rope = prefix.rope;
        self.checkpoints = prefix.checkpoints.clone();
        self.checkpoints.thin_to(self.checkpoint_budget);
        prefix.rank = prefix.rank.max(self.prefixes.clock);
        if is_worth_keeping(len, shared_len(&prefix.tokens, text))
            && self.prefixes.make_room(prefix.bytes(), prefix.rank)
        {
            self.prefixes.list.push(prefix);
        }
    }
}
