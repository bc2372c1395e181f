//! Holds an answer to a grammar, through `llguidance`.

mod grammar;

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use ptero_tokenizer::Tokenizer;

use super::Model;
use super::reply::{Phase, THINK};
use super::tools::Toolbox;
use crate::Error;

/// The trie has few bits for a token's length. Longer tokens are never allowed.
const MAX_TOKEN_BYTES: usize = 250;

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
}

/// Says which tokens may come next in one answer. Reasoning is free, but cannot end the answer.
pub(super) struct Guide {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
    /// The token that opens reasoning, while it may still come.
    think: Option<u32>,
    allowed: SimpleVob,
}

impl Model {
    /// Gives `None` for an answer that may be anything.
    pub(super) fn guide(
        &mut self,
        constraint: Option<&Constraint>,
        toolbox: Option<&Toolbox>,
        phase: Phase,
    ) -> Result<Option<Guide>, Error> {
        let holds_calls = |it: &Toolbox| it.forced || it.tools.iter().any(|tool| tool.strict);
        if constraint.is_none() && !toolbox.is_some_and(holds_calls) {
            return Ok(None);
        }
        let tokenizer = self.tokenizer.as_ref().ok_or(Error::NoTokenizer)?;
        let grammar = grammar::lark(constraint, toolbox, tokenizer)?;
        let vocabulary = match &self.vocabulary {
            Some(vocabulary) => vocabulary,
            None => {
                let size = self.decoder.vocab_size() as u32;
                let vocabulary = Vocabulary::new(tokenizer, size, &self.stop_ids)?;
                &*self.vocabulary.insert(Arc::new(vocabulary))
            }
        };
        let parser = (vocabulary.factory).create_parser(TopLevelGrammar::from_lark(grammar));
        let mut matcher = Matcher::new(Ok(parser.map_err(unusable)?));
        // A warning names something in the schema that would not be enforced.
        if let Some(warning) = matcher.grammar_warnings().first() {
            return Err(unusable(warning));
        }
        Ok(Some(Guide {
            matcher,
            vocabulary: vocabulary.clone(),
            think: tokenizer
                .token_to_id(THINK)
                .filter(|_| phase == Phase::Opening),
            allowed: SimpleVob::new(),
        }))
    }
}

impl Guide {
    /// One bit for each token.
    pub fn allowed(&mut self, phase: Phase) -> Result<&[u32], Error> {
        if phase == Phase::Reasoning {
            return Ok(self.vocabulary.unending.as_slice());
        }
        self.allowed = self.matcher.compute_mask_or_eos().map_err(unusable)?;
        if let Some(think) = self.think {
            self.allowed.allow_token(think);
        }
        Ok(self.allowed.as_slice())
    }

    /// Takes the token that was picked in `phase`, and says whether nothing can follow it.
    pub fn accept(&mut self, id: u32, phase: Phase) -> Result<bool, Error> {
        if self.think.take() == Some(id) || phase == Phase::Reasoning {
            return Ok(false);
        }
        self.matcher.consume_token(id).map_err(unusable)?;
        Ok(self.matcher.is_stopped())
    }
}

/// The lines after the first quote the generated grammar, which the user did not write.
fn unusable(cause: impl fmt::Display) -> Error {
    let cause = cause.to_string();
    let lines = cause.lines().map(str::trim);
    let told =
        lines.filter(|line| !line.is_empty() && !line.contains(" | ") && !line.starts_with('|'));
    Error::Constraint(told.take(6).collect::<Vec<_>>().join(" "))
}
