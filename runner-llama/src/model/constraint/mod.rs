//! Holds an answer to a grammar, through `llguidance`.

mod grammar;
mod opening;
mod schema;

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use ptero_dialect::{Markers, Phase, Reply, Toolbox};
use ptero_problem::problem;
use ptero_tokenizer::{SpecialTokens, Tokenizer};

use super::tools::holds_calls;
use super::{Generation, Model};
use crate::{Cancel, Error};
use opening::Opening;
pub(super) use schema::{Schema, Strictness};

/// The trie has few bits for a token's length. Longer tokens are never allowed.
const MAX_TOKEN_BYTES: usize = 250;

/// Address space, of which only what a schema needs is ever touched.
const COMPILER_STACK_BYTES: usize = schema::MAX_SCHEMAS * (32 << 10);

/// The form that an answer's text must have. An answer that is cut short is a beginning of it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Constraint {
    /// Any JSON object.
    JsonObject,
    /// JSON that is valid under this schema. A keyword that cannot be enforced is refused.
    JsonSchema(serde_json::Value),
    /// Text that this regular expression matches whole, in the syntax of the `regex` crate.
    Regex(String),
}

impl Constraint {
    pub(super) fn is_json(&self) -> bool {
        !matches!(self, Self::Regex(_))
    }

    /// Whether it may demand so much text that an exact cycle is the right answer.
    pub(super) fn demands_length(&self) -> bool {
        match self {
            Self::JsonObject => false,
            Self::JsonSchema(schema) => {
                Schema::new(schema, Strictness::Exact).is_ok_and(|it| it.demands_length)
            }
            Self::Regex(regex) => regex.contains('{'),
        }
    }

    /// Validates a whole text, so that a fault in the grammar gives no wrong answer.
    pub(super) fn check(&self, text: &str) -> Result<(), Error> {
        let schema = match self {
            Self::JsonObject => &serde_json::json!({"type": "object"}),
            Self::JsonSchema(schema) => schema,
            Self::Regex(_) => return Ok(()),
        };
        let checked = Schema::new(schema, Strictness::Exact)?.check(text);
        checked.map_err(|why| {
            Error::Schema(problem!(
                "the model's answer is not valid: {why}";
                "ask again with another seed, or simplify that part of the schema"
            ))
        })
    }
}

/// A model's tokens as a trie. It takes a moment to build, so the first constraint does that.
pub(super) struct Vocabulary {
    factory: ParserFactory,
    /// Every token but the stop tokens.
    unending: SimpleVob,
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Vocabulary").finish_non_exhaustive()
    }
}

impl Vocabulary {
    fn new(tokenizer: &Tokenizer, size: u32, stop_ids: &[u32]) -> Result<Self, Error> {
        const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
        // A grammar needs a stop token, so a model that has none gets one beyond its logits.
        let mut stop_ids: Vec<_> = stop_ids.iter().copied().filter(|&id| id < size).collect();
        let size = size + u32::from(stop_ids.is_empty());
        if stop_ids.is_empty() {
            stop_ids.push(size - 1);
        }
        let word = |id| match tokenizer.token_bytes(id).unwrap_or_default() {
            bytes if bytes.len() > MAX_TOKEN_BYTES || bytes.contains(&SPECIAL) => Vec::new(),
            bytes if tokenizer.is_special(id) || stop_ids.contains(&id) => {
                [&[SPECIAL], bytes].concat()
            }
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, stop_ids[0]), &words);
        let trie = trie.with_eos_tokens(&stop_ids);
        let unending = trie.eos_token_set().negated();
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(unusable)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, unending })
    }

    /// The engine cannot be interrupted, so after a cancellation its thread finishes unheard.
    fn compile(self: &Arc<Self>, lark: String, cancel: &Cancel) -> Result<Matcher, Error> {
        const POLL: Duration = Duration::from_millis(10);
        let vocabulary = self.clone();
        let (sender, receiver) = mpsc::channel();
        let compile = move || {
            let grammar = TopLevelGrammar::from_lark(lark);
            drop(sender.send(vocabulary.factory.create_parser(grammar)));
        };
        large_stack().spawn(compile).map_err(unusable)?;
        while !cancel.is_cancelled() {
            match receiver.recv_timeout(POLL) {
                Ok(parser) => return Ok(Matcher::new(Ok(parser.map_err(unusable)?))),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(unusable("llguidance failed on it"));
                }
            }
        }
        Err(Error::Cancelled)
    }
}

/// The caller's stack may be too small for a deep schema.
fn large_stack() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES)
}

/// Says which tokens may come next in one answer. Reasoning is free, but only a valid call in it
/// can end an answer that must have a form.
pub(super) struct Guide {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
    /// Whether only calls are held, so that the answer may be anything else, or end at any time.
    is_free: bool,
    opening: Opening,
    /// The matcher before any token, while those that it takes may turn out to open reasoning.
    unused: Option<Matcher>,
    allowed: SimpleVob,
}

impl Model {
    /// Gives `None` for an answer that may be anything.
    pub(super) fn guide(
        &mut self,
        generation: &Generation,
        toolbox: Option<&Toolbox>,
        markers: &Markers,
        phase: Phase,
    ) -> Result<Option<Guide>, Error> {
        let constraint = generation.constraint.as_ref();
        if constraint.is_none() && !toolbox.is_some_and(|it| holds_calls(it, generation)) {
            return Ok(None);
        }
        let tokenizer = self.tokenizer.as_ref().ok_or(Error::NoTokenizer)?;
        let grammar = grammar::lark(constraint, toolbox, markers, tokenizer)?;
        let vocabulary = match &self.vocabulary {
            Some(vocabulary) => vocabulary,
            None => {
                let size = self.decoder.vocab_size() as u32;
                let vocabulary = Vocabulary::new(tokenizer, size, &self.stop_ids)?;
                &*self.vocabulary.insert(Arc::new(vocabulary))
            }
        };
        let mut matcher = vocabulary.compile(grammar, &generation.cancel)?;
        // A warning names something in the schema that would not be enforced.
        if let Some(warning) = matcher.grammar_warnings().first() {
            return Err(unusable(warning));
        }
        let open = markers.reasoning_open().filter(|_| phase == Phase::Opening);
        let mut tokens = tokenizer.encode(open.unwrap_or_default(), SpecialTokens::Recognize)?;
        tokens.retain(|&id| (id as usize) < self.decoder.vocab_size());
        Ok(Some(Guide {
            unused: (!tokens.is_empty()).then(|| matcher.deep_clone()),
            is_free: constraint.is_none() && !toolbox.is_some_and(|it| it.forced),
            opening: Opening::new(tokens),
            matcher,
            vocabulary: vocabulary.clone(),
            allowed: SimpleVob::new(),
        }))
    }
}

impl Guide {
    /// One bit for each token.
    pub fn allowed(&mut self, reply: &Reply) -> Result<&[u32], Error> {
        let phase = reply.phase();
        if phase == Phase::Reasoning && (self.is_free || reply.ends_with_call()) {
            self.allowed.clone_from(&self.vocabulary.unending);
            self.allowed.set_all(true);
            return Ok(self.allowed.as_slice());
        }
        if phase == Phase::Reasoning {
            return Ok(self.vocabulary.unending.as_slice());
        }
        match self.opening.is_committed {
            true => self.allowed.set_all(false),
            false => self.allowed = self.matcher.compute_mask_or_eos().map_err(unusable)?,
        }
        if let Some(id) = self.opening.next() {
            self.allowed.allow_token(id);
        }
        Ok(self.allowed.as_slice())
    }

    /// Whether the text so far is a whole answer.
    pub fn may_end(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }

    /// Takes the token that was picked in `phase`, and says whether nothing can follow it.
    pub fn accept(&mut self, id: u32, phase: Phase) -> Result<bool, Error> {
        if phase == Phase::Reasoning {
            return Ok(false);
        }
        if self.opening.accept(id) {
            if let Some(unused) = self.unused.take_if(|_| self.opening.next().is_none()) {
                self.matcher = unused;
                self.opening.is_committed = false;
            } else if !self.opening.is_committed {
                let taken = self.matcher.try_consume_tokens(&[id]).map_err(unusable)?;
                self.opening.is_committed = taken == 0;
            }
            return Ok(false);
        }
        self.matcher.consume_token(id).map_err(unusable)?;
        Ok(self.matcher.is_stopped())
    }
}

/// Leaves out what points into the generated grammar, which the user did not write.
fn unusable(cause: impl fmt::Display) -> Error {
    let cause = cause.to_string();
    let first = cause.lines().next().unwrap_or_default();
    let position = first.split_once("): ").filter(|_| first.starts_with("at "));
    Error::Constraint(match position.map_or(first, |(_, told)| told) {
        "NoExtensionBias" => "no text satisfies it".into(),
        told if told.contains("Unsatisfiable") => {
            let (_, why) = told
                .rsplit_once("Unsatisfiable schema: ")
                .unwrap_or(("", told));
            format!("no text satisfies it: {why:.300}")
        }
        told if told.contains("oneOf constraints") => {
            "`oneOf` cannot be enforced where its branches may overlap; use `anyOf`".into()
        }
        told => format!("{told:.300}"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    fn first_mask(constraint: Constraint) -> Result<SimpleVob, Error> {
        let vocab = json!({"type": "BPE", "vocab": {"1": 0, "[": 1}, "merges": []});
        let file = json!({"pre_tokenizer": {"type": "ByteLevel"}, "model": vocab});
        let tokenizer = Tokenizer::from_bytes(file.to_string().as_bytes())?;
        let lark = grammar::lark(Some(&constraint), None, &Markers::default(), &tokenizer)?;
        let vocabulary = Arc::new(Vocabulary::new(&tokenizer, 2, &[])?);
        let mut matcher = vocabulary.compile(lark, &Cancel::default())?;
        matcher.compute_mask().map_err(unusable)
    }

    /// Arrays within arrays, through references.
    fn chain(len: usize) -> Constraint {
        let link = |index: usize| json!({"$ref": format!("#/$defs/{index}")});
        let array = |index: usize| json!({"type": "array", "items": link(index + 1)});
        let mut links: Map<_, _> = (0..len).map(|it| (it.to_string(), array(it))).collect();
        links.insert(len.to_string(), json!({"type": "integer"}));
        Constraint::JsonSchema(json!({"$ref": "#/$defs/0", "$defs": Value::from(links)}))
    }

    #[test]
    fn the_deepest_schema_that_is_accepted_compiles() {
        let mask = first_mask(chain(schema::MAX_SCHEMAS / 2 - 1)).unwrap();
        assert_eq!(mask.to_list(), [1]);
    }

    #[test]
    fn a_refusal_tells_of_the_users_own_text() {
        let endless = json!({"type": "array", "minItems": 1, "items": {"$ref": "#"}, "enum": []});
        for (constraint, told) in [
            (chain(schema::MAX_SCHEMAS / 2), "objects; simplify it"),
            (
                Constraint::JsonSchema(endless),
                "no text satisfies it: anyOf is empty",
            ),
            (
                Constraint::Regex("a)|(b".into()),
                "unopened group at byte 1",
            ),
        ] {
            let error = first_mask(constraint).unwrap_err().to_string();
            assert!(error.ends_with(told), "{error}");
        }
    }
}
