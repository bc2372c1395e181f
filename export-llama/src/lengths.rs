//! The methods of a file: which contexts it has, and how many tokens each call takes.

use ptero_checkpoint::ModelConfig;
use ptero_pipeline::{Backend, Method, Mode};
use ptero_problem::{option, option_set, problem};

use crate::decoder::Shape;
use crate::error::Error;
use crate::options::ExportOptions;

const PREFILL_METHOD: &str = "prefill_forward";
const DECODE_METHOD: &str = "kv_forward";
const VERIFY_METHOD: &str = "verify_forward";

const MIN_CONTEXT: usize = 4;
/// The most products that the twin sums, as attention does over its context.
const MAX_CONTEXT: usize = 64_000;
const MAX_PREFILL: usize = 4096;
const MAX_SHORTER_CONTEXTS: usize = 7;
const DEFAULT_CONTEXT: usize = 4096;
const DEFAULT_PREFILL: usize = 128;
/// With less VTCM than this, a wider prefill than the narrow one spills.
const ROOMY_VTCM_MB: u32 = 4;
const NARROW_PREFILL: usize = 32;
/// `docs/performance.md` has what each costs.
const DEFAULT_SHORTER_CONTEXTS: [usize; 2] = [512, 2048];
/// A call of this many tokens reads what a call of one does, so it can check a draft for nothing.
const VERIFY_TOKENS: usize = 8;

/// The sizes of a file's methods.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lengths {
    /// The longest, which ExecuTorch's two methods have.
    pub context: usize,
    /// `None` in kv mode.
    pub prefill: Option<usize>,
    /// Ascending.
    shorter: [Option<usize>; MAX_SHORTER_CONTEXTS],
}

impl Lengths {
    pub fn of(options: &ExportOptions, model: &ModelConfig) -> Result<Self, Error> {
        let refuse = |problem| Err(Error::Option(problem));
        let longest = model.max_positions.unwrap_or(usize::MAX).min(MAX_CONTEXT);
        let mut shorter = options.contexts.clone();
        shorter.sort_unstable();
        shorter.dedup();
        let context = shorter.pop().unwrap_or(longest.min(DEFAULT_CONTEXT));
        let is_wrong = |length: &&usize| !(MIN_CONTEXT..=longest).contains(length);
        if let Some(wrong) = shorter.iter().chain([&context]).find(is_wrong) {
            return refuse(problem!(
                option("context"),
                " is {wrong}, but must be from {MIN_CONTEXT} to {longest} for this model"
            ));
        }
        if options.contexts.is_empty() && has_cheap_methods(options) {
            shorter.extend(
                DEFAULT_SHORTER_CONTEXTS
                    .iter()
                    .filter(|&it| 2 * it <= context),
            );
        }
        if shorter.len() > MAX_SHORTER_CONTEXTS {
            return refuse(problem!(
                option("context"),
                " takes up to {MAX_SHORTER_CONTEXTS} lengths below the longest, {context}, and has {shorter:?}"
            ));
        }
        // The twin skips hidden slots, so one length serves it as well as several.
        shorter.retain(|_| options.backend == Backend::Qnn);
        // A prefill method takes its tokens from the cache's slots, so it gets a share of them.
        let is_cramped = options.soc.is_some_and(|soc| soc.vtcm_mb < ROOMY_VTCM_MB);
        let most = if is_cramped {
            NARROW_PREFILL
        } else {
            DEFAULT_PREFILL
        };
        let usual = (context / 4).clamp(NARROW_PREFILL, most).min(context / 2);
        let prefill =
            Some(options.prefill.unwrap_or(usual)).filter(|_| options.mode == Mode::Hybrid);
        let widest = MAX_PREFILL.min(context - 1);
        if let Some(tokens) = prefill.filter(|tokens| !(2..=widest).contains(tokens)) {
            return refuse(problem!(
                option("prefill"), " is {tokens}, but must be from 2 to {widest} with a context of {context}";
                option_set("mode", "kv"), " has no prefill"
            ));
        }
        let shorter = std::array::from_fn(|index| shorter.get(index).copied());
        Ok(Self {
            context,
            prefill,
            shorter,
        })
    }

    /// What suits the CPU: a wide prefill, and one length.
    pub fn for_cpu(self) -> Self {
        let fast = (self.context / 4).clamp(2, DEFAULT_PREFILL);
        Self {
            context: self.context,
            prefill: Some(self.prefill.map_or(fast, |tokens| tokens.max(fast))),
            shorter: Default::default(),
        }
    }

    /// Every length, ascending.
    pub fn contexts(self) -> Vec<usize> {
        self.shorter
            .into_iter()
            .flatten()
            .chain([self.context])
            .collect()
    }

    /// The lengths of the twin that is written. Its prefill suits the CPU, unless the user chose the
    /// twin's own methods.
    pub fn for_twin(self, options: &ExportOptions) -> Self {
        let is_chosen = options.backend == Backend::Cpu && options.prefill.is_some();
        match self.prefill {
            Some(_) if !is_chosen => self.for_cpu(),
            _ => self,
        }
    }

    /// The methods, as the pipeline takes them.
    pub fn methods(self) -> Vec<Method> {
        let method = |(name, shape): (String, Shape)| {
            let mut method = Method::new(&name, shape.sizes(), shape.tokens);
            method.name_alone = match shape.tokens {
                1 => DECODE_METHOD.into(),
                _ => PREFILL_METHOD.into(),
            };
            method
        };
        self.shapes().into_iter().map(method).collect()
    }

    /// ExecuTorch's methods first. A file with several lengths can also check drafts in each, and
    /// in the shorter ones that method takes single tokens too: each method costs a compilation.
    pub fn shapes(self) -> Vec<(String, Shape)> {
        let contexts = self.contexts();
        let mut methods = Vec::new();
        let verifies = contexts.len() > 1 && self.prefill > Some(VERIFY_TOKENS);
        for &context in contexts.iter().rev() {
            let is_longest = context == self.context;
            let verify = Some(VERIFY_TOKENS).filter(|&tokens| verifies && tokens < context);
            let widths = [
                (
                    DECODE_METHOD,
                    Some(1).filter(|_| is_longest || verify.is_none()),
                ),
                (
                    PREFILL_METHOD,
                    self.prefill.filter(|&tokens| tokens < context),
                ),
                (VERIFY_METHOD, verify),
            ];
            for (kind, tokens) in widths {
                let name = if is_longest {
                    kind.into()
                } else {
                    format!("{kind}_{context}")
                };
                methods.extend(tokens.map(|tokens| (name, Shape::within(context, tokens))));
            }
        }
        methods
    }
}

/// Whether a further method costs the file little, as all share one copy of the weights.
fn has_cheap_methods(options: &ExportOptions) -> bool {
    (options.backend, options.mode) == (Backend::Qnn, Mode::Hybrid)
        && options.soc.is_some_and(|soc| soc.supports_weight_sharing())
        && !options.emulator
}
