//! Feeds tokens to a model and keeps its state.

mod block;
mod cache;
mod checkpoints;
mod contract;
mod executorch;
mod feed;
mod long_rope;
mod mask;
mod own_cache;
mod picture_rows;
mod prefixes;
mod signature;
mod snapshot;
mod stage;
mod state;
mod token_table;

use ptero_runtime::{Backend, Method, Profiler, Program};

use crate::role::ShortRope;
use crate::{Error, Manifest};
pub(crate) use block::Block;
use checkpoints::Checkpoints;
pub(crate) use contract::Contract;
use picture_rows::PictureRows;
pub(crate) use picture_rows::is_picture_row;
use prefixes::Prefixes;
pub(crate) use prefixes::shared_len;
use stage::Stage;
use state::State;
pub(crate) use token_table::{METHODS as TOKEN_TABLE_METHODS, TokenTable};

/// The most bytes of state, masks and logits that a file may ask for.
const MAX_IO_BYTES: u64 = 16 << 30;

/// A language model at the level of token ids and logits, on backends that the caller supplies.
///
/// It reads from the program how the model is called: every generation of ExecuTorch's static
/// contract (`kv_forward`, `prefill_forward` or both), or `forward(tokens, input_pos)`. Several
/// tokens go through the prefill method while its shorter cache has room, and the rest through
/// decode steps, so the whole context is used. In a file with several lengths, each call takes the
/// shortest that holds the tokens so far.
///
/// A cache of keys and values can be cut at any token. A window's ring and a fixed tensor cannot,
/// so for those the decoder takes checkpoints, and [`Self::rewind`] may keep less than was asked.
/// Feeding tokens allocates nothing but these checkpoints.
///
/// With LongRoPE, the logits after a token are those of a text that ends there. So the tokens so
/// far run again when the text outgrows the model's original context.
#[derive(Debug)]
pub struct Decoder {
    /// The decode method first, if there is one. Before `state`, so that delegates let go of it
    /// before it is freed.
    stages: Vec<Stage>,
    state: State,
    /// The tokens fed so far. Those that are not committed to `state` are pending, and run again
    /// with the next ones.
    tokens: Vec<u32>,
    /// The most tokens that can be committed.
    max_slots: usize,
    context: usize,
    vocab: usize,
    checkpoints: Checkpoints,
    checkpoint_budget: usize,
    prefixes: Prefixes,
    pictures: PictureRows,
    decode_only: bool,
    stays_wide: bool,
    last_stage: Option<usize>,
    /// The file's positions for a short text, and the same if the state was computed with them.
    short_rope: Option<ShortRope>,
    rope: Option<ShortRope>,
    assumed_len: usize,
}

impl Decoder {
    /// Loads the program's methods. Each delegate goes to the backend with its id, and the buffers
    /// come from the first delegate's backend.
    pub fn load(program: &Program, backends: &[&dyn Backend]) -> Result<Self, Error> {
        Self::load_profiled(program, backends, None)
    }

    pub(crate) fn load_profiled(
        program: &Program,
        backends: &[&dyn Backend],
        profiler: Option<Profiler>,
    ) -> Result<Self, Error> {
        // Without the roles in a manifest that cannot be read, the model would be called wrongly.
        let manifest = Manifest::of(program)?;
        let image_encoder = manifest.as_ref().and_then(Manifest::image_encoder);
        let declared = Contract::detect(program)?;
        if declared.io_bytes() > MAX_IO_BYTES {
            return Err(Error::Allocation {
                bytes: declared.io_bytes(),
                cause: "no real model needs over 16 GiB, so the file is probably damaged".into(),
            });
        }
        let mut options = ptero_runtime::LoadOptions::default();
        options.profiler = profiler;
        let methods = (declared.signatures())
            .map(|signature| Method::load_with(program, &signature.method, backends, &options))
            .collect::<Result<Vec<_>, _>>()?;
        let contract = Contract::detect_loaded(program, &methods)?;

        let plans = (contract.signatures()).filter_map(|it| program.method(&it.method));
        let first_delegate = plans.flat_map(|plan| &plan.delegates).next();
        let backend = first_delegate
            .and_then(|delegate| backends.iter().find(|backend| backend.id() == delegate.id))
            .copied();
        let stages = (methods.into_iter().zip(contract.signatures()))
            .map(|(method, signature)| Stage::new(method, signature, &contract, backend))
            .collect::<Result<Vec<_>, _>>()?;
        let state = State::new(&contract, &stages[0].zero_codes()?, backend)?;
        let max_slots = contract.max_slots();
        Ok(Self {
            stages,
            tokens: Vec::with_capacity(contract.context),
            max_slots,
            context: contract.context,
            vocab: contract.vocab,
            checkpoints: Checkpoints::default(),
            checkpoint_budget: checkpoints::default_budget(&state, max_slots),
            prefixes: Prefixes::with_default_budget(&state, max_slots),
            pictures: PictureRows::new(&contract, image_encoder)?,
            state,
            decode_only: false,
            stays_wide: false,
            last_stage: None,
            short_rope: contract.short_rope,
            rope: None,
            assumed_len: 0,
        })
    }

    /// The most tokens that can be fed.
    pub fn context_len(&self) -> usize {
        self.context
    }

    /// The number of logits at each position.
    pub fn vocab_size(&self) -> usize {
        self.vocab
    }

    /// The most tokens that one call of the model takes.
    pub fn prefill_len(&self) -> usize {
        let widths = self.stages.iter().map(|stage| stage.signature.width);
        widths.max().unwrap_or(1)
    }

    /// The tokens fed so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The name of the method that made the last call.
    pub fn last_method(&self) -> Option<&str> {
        Some(&self.stages[self.last_stage?].signature.name)
    }

    /// Sends every token through the decode method, even where a prefill call would do. In a file
    /// that has only a prefill method, each token gets a call of that.
    pub fn set_decode_only(&mut self, decode_only: bool) {
        self.decode_only = decode_only;
    }

    /// The width of the narrowest method that can check several tokens now.
    pub(crate) fn narrowest_wide_call(&self) -> Option<usize> {
        let signatures = self.stages.iter().map(|stage| &stage.signature);
        let fitting = signatures
            .filter(|it| it.width > 1 && it.checks_drafts() && self.tokens.len() <= it.slots);
        fitting
            .map(|it| it.width)
            .min()
            .filter(|_| !self.decode_only)
    }

    /// The tokens that are not in the state yet, and so run again in the next call.
    pub(crate) fn pending(&self) -> usize {
        self.tokens.len() - self.state.len()
    }

    pub(crate) fn has_fixed_state(&self) -> bool {
        self.state.has_fixed()
    }

    /// Sends single tokens through a method that takes several, where one fits.
    pub(crate) fn set_stays_wide(&mut self, stays_wide: bool) {
        self.stays_wide = stays_wide;
    }

    /// Forgets every token, and every cached prefix.
    pub fn reset(&mut self) {
        self.rewind(0);
        self.prefixes.clear();
    }

    /// Forgets all but the first `len` tokens, and returns how many it kept. That is fewer if the
    /// state cannot be cut there and goes back to a checkpoint. The caller feeds the others again.
    pub fn rewind(&mut self, len: usize) -> usize {
        let committed = self.state.len();
        let kept = match len < committed {
            true => self.reachable(len, committed, &self.checkpoints),
            false => len.min(self.tokens.len()),
        };
        if kept == 0 && !self.tokens.is_empty() {
            self.uncommit_all();
        } else if kept < committed {
            self.checkpoints.forget_after(kept);
            match self.checkpoints.at(kept) {
                Some(saved) => self.state.restore(kept, saved),
                None => self.state.truncate(kept),
            }
        }
        self.tokens.truncate(kept);
        kept
    }

    /// The longest beginning, of at most `len` tokens, that a state of `committed` tokens with
    /// these checkpoints can go back to.
    fn reachable(&self, len: usize, committed: usize, checkpoints: &Checkpoints) -> usize {
        let own_cache = self.stages[0].signature.own_cache;
        let can_cut = own_cache.is_none_or(|it| it.can_cut) && self.state.can_cut(committed);
        match len == committed || can_cut {
            true => len,
            false => checkpoints.latest_up_to(len),
        }
    }

    /// Empties the state, so that every token is pending.
    fn uncommit_all(&mut self) {
        self.state.clear();
        self.checkpoints = Checkpoints::default();
        self.stages.iter_mut().for_each(Stage::reset);
    }
}
