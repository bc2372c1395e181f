//! Feeds tokens to a model and keeps its cache.

mod block;
mod cache;
mod contract;
mod guess;
mod long_rope;
mod mask;
mod snapshot;
mod stage;

use ptero_runtime::{Backend, Method, Profiler, Program};

use crate::role::ShortRope;
use crate::{Cancel, Error, Logits};
use block::Block;
use cache::{Append, CacheLayout};
pub(crate) use contract::Contract;
use contract::Signature;
use stage::Stage;

/// The most bytes of cache, masks and logits that a file may ask for.
const MAX_IO_BYTES: u64 = 16 << 30;

/// A language model at the level of token ids and logits, on backends that the caller supplies.
///
/// It reads from the program how the model is called: every generation of ExecuTorch's static
/// contract (`kv_forward`, `prefill_forward` or both), or `forward(tokens, input_pos)`. Several
/// tokens go through the prefill method while its shorter cache has room, and the rest through
/// decode steps, so the whole context is used. In a file with several lengths, each call takes the
/// shortest that holds the tokens so far. Feeding tokens allocates nothing.
///
/// With LongRoPE, the logits after a token are those of a text that ends there. So the tokens so
/// far run again when the text outgrows the model's original context.
#[derive(Debug)]
pub struct Decoder {
    /// The decode method first, if there is one. Before `cache`, so that delegates let go of it
    /// before it is freed.
    stages: Vec<Stage>,
    cache: Block,
    layouts: Vec<CacheLayout>,
    /// The slots in each row of the cache as it is laid out now, and the most that there can be.
    slots: usize,
    max_slots: usize,
    /// The tokens fed so far. Those from `max_slots` on have no place in the cache, and are run
    /// again with the next ones.
    tokens: Vec<u32>,
    context: usize,
    vocab: usize,
    decode_only: bool,
    stays_wide: bool,
    last_stage: Option<usize>,
    /// The file's positions for a short text, and the same if the cache was computed with them.
    short_rope: Option<ShortRope>,
    rope: Option<ShortRope>,
    /// Whether computing the cache again was interrupted.
    is_stale: bool,
    assumed_len: usize,
}

/// Which logits a call must produce.
#[derive(Clone, Copy)]
enum Wanted {
    /// Those of the last token given, if the call reaches it.
    Last,
    All,
}

/// Where one call left the logits of its new tokens.
struct Advance {
    stage: usize,
    rows: std::ops::Range<usize>,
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
            .map(|signature| Method::load_with(program, &signature.name, backends, &options))
            .collect::<Result<Vec<_>, _>>()?;
        let contract = Contract::detect_loaded(program, &methods)?;

        let plans = (contract.signatures()).filter_map(|it| program.method(&it.name));
        let first_delegate = plans.flat_map(|plan| &plan.delegates).next();
        let backend = first_delegate
            .and_then(|delegate| backends.iter().find(|backend| backend.id() == delegate.id))
            .copied();
        let stages = (methods.into_iter().zip(contract.signatures()))
            .map(|(method, signature)| Stage::new(method, signature, &contract, backend))
            .collect::<Result<_, _>>()?;
        let max_slots = contract.max_slots();
        let cache_lens = contract.caches.iter().map(|cache| cache.bytes(max_slots));
        Ok(Self {
            stages,
            cache: Block::new(backend, cache_lens)?.with_huge_pages(),
            slots: max_slots,
            max_slots,
            tokens: Vec::with_capacity(contract.context),
            context: contract.context,
            vocab: contract.vocab,
            short_rope: contract.short_rope,
            rope: None,
            is_stale: false,
            assumed_len: 0,
            layouts: contract.caches,
            decode_only: false,
            stays_wide: false,
            last_stage: None,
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

    /// The width of the narrowest method that takes several tokens now.
    pub(crate) fn narrowest_wide_call(&self) -> Option<usize> {
        let signatures = self.stages.iter().map(|stage| &stage.signature);
        let fitting = signatures.filter(|it| it.width > 1 && self.tokens.len() <= it.slots);
        fitting
            .map(|it| it.width)
            .min()
            .filter(|_| !self.decode_only)
    }

    /// Sends single tokens through a method that takes several, where one fits.
    pub(crate) fn set_stays_wide(&mut self, stays_wide: bool) {
        self.stays_wide = stays_wide;
    }

    /// Appends `tokens`, and returns the logits of the token that follows them.
    pub fn feed(&mut self, tokens: &[u32]) -> Result<Logits<'_>, Error> {
        let logits = self.feed_while(tokens, || true)?;
        Ok(logits.expect("nothing stops the calls"))
    }

    /// Appends `tokens`, and hands `visit` the index in `tokens` of each, with the logits of the
    /// token that follows it.
    pub fn feed_each(
        &mut self,
        tokens: &[u32],
        mut visit: impl FnMut(usize, Logits<'_>),
    ) -> Result<(), Error> {
        self.check(tokens)?;
        let mut done = 0;
        while done < tokens.len() {
            let held = self.tokens.len();
            self.fit_rope(held + 1, || true)?;
            let room = self.rope.map_or(usize::MAX, |it| it.tokens as usize - held);
            let rest = &tokens[done..];
            let Advance { stage, rows } =
                self.advance(&rest[..rest.len().min(room)], Wanted::All)?;
            for row in rows {
                visit(done, self.stages[stage].logits(row));
                done += 1;
            }
        }
        Ok(())
    }

    /// Like [`Self::feed`], but gives `None` if it was cancelled between two calls of the model.
    pub(crate) fn feed_unless(
        &mut self,
        tokens: &[u32],
        cancel: &Cancel,
    ) -> Result<Option<Logits<'_>>, Error> {
        self.feed_while(tokens, || !cancel.is_cancelled())
    }

    fn feed_while(
        &mut self,
        mut tokens: &[u32],
        go_on: impl Fn() -> bool,
    ) -> Result<Option<Logits<'_>>, Error> {
        self.check(tokens)?;
        self.fit_rope(self.tokens.len() + tokens.len(), &go_on)?;
        while !self.is_stale && go_on() {
            let Advance { stage, rows } = self.advance(tokens, Wanted::Last)?;
            tokens = &tokens[rows.len()..];
            if tokens.is_empty() {
                return Ok(Some(self.stages[stage].logits(rows.end - 1)));
            }
        }
        Ok(None)
    }

    /// Forgets every token.
    pub fn reset(&mut self) {
        self.rewind(0);
    }

    /// Forgets all but the first `len` tokens.
    pub fn rewind(&mut self, len: usize) {
        let cached = self.cached();
        if len < cached {
            for (layout, cache) in self.layouts.iter().zip(self.cache.parts_mut()) {
                layout.clear(cache, self.slots, len..cached);
            }
        }
        if len == 0 && !self.tokens.is_empty() {
            self.stages.iter_mut().for_each(Stage::reset);
        }
        self.tokens.truncate(len);
    }

    fn cached(&self) -> usize {
        self.tokens.len().min(self.max_slots)
    }

    fn check(&self, tokens: &[u32]) -> Result<(), Error> {
        let (total, context, vocab) = (self.tokens.len() + tokens.len(), self.context, self.vocab);
        if tokens.is_empty() {
            Err(Error::EmptyPrompt)
        } else if total > context {
            Err(Error::ContextExceeded {
                tokens: total,
                context,
            })
        } else if let Some(&id) = tokens.iter().find(|&&id| id as usize >= vocab) {
            Err(Error::UnknownToken { id, vocab })
        } else {
            Ok(())
        }
    }

    /// Makes one call, with as many of `new` as it takes.
    fn advance(&mut self, new: &[u32], wanted: Wanted) -> Result<Advance, Error> {
        let (cached, before) = (self.cached(), self.tokens.len());
        let available = if self.decode_only { 1 } else { new.len() };
        // A call costs a read of the weights, then of its cache's slots, then its rows.
        let rows = available.max(1 + usize::from(self.stays_wide && !self.decode_only));
        let cost = |it: &Signature| (rows.div_ceil(it.width), it.context(), it.width);
        let signatures = self.stages.iter().map(|stage| &stage.signature).enumerate();
        let fitting = signatures.filter(|(_, signature)| cached <= signature.slots);
        let stage = fitting
            .min_by_key(|(_, signature)| cost(signature))
            .map(|(index, _)| index);
        let stage = stage.expect("the method with the most slots takes any cache");
        let signature = &self.stages[stage].signature;
        let (width, slots) = (signature.width, signature.slots);
        let repeated = before - cached;
        let rows = repeated..width.min(repeated + available);
        let wanted = match wanted {
            Wanted::All => rows.clone(),
            Wanted::Last if rows.len() == new.len() => rows.end - 1..rows.end,
            Wanted::Last => 0..0,
        };

        self.last_stage = Some(stage);
        self.repack(slots, cached);
        self.tokens.extend_from_slice(&new[..rows.len()]);
        let caches = self.layouts.iter().zip(self.cache.parts());
        let caches = caches.map(|(layout, cache)| &cache[..layout.bytes(slots)]);
        let tokens = &self.tokens[cached..];
        let ran = self.stages[stage].run(tokens, cached, self.rope, caches, wanted);
        ran.inspect_err(|_| self.tokens.truncate(before))?;

        if self.cached() > slots {
            self.repack(self.max_slots, cached);
        }
        let append = Append {
            slots: self.slots,
            at: cached,
            width,
            count: self.cached() - cached,
        };
        if append.count > 0 {
            let caches = self.layouts.iter().zip(self.cache.parts_mut());
            for ((layout, cache), entries) in caches.zip(self.stages[stage].new_entries()) {
                layout.append(cache, entries, append);
            }
        }
        Ok(Advance { stage, rows })
    }

    /// All methods use the same bytes, each with its own number of slots in a row.
    fn repack(&mut self, slots: usize, used: usize) {
        if slots != self.slots && used > 0 {
            for (layout, cache) in self.layouts.iter().zip(self.cache.parts_mut()) {
                layout.repack(cache, self.slots, slots, used);
            }
        }
        self.slots = slots;
    }
}
