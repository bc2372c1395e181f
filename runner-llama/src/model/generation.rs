//! The settings of one answer.

use ptero_dialect::RESPONSE_SCHEMA;
use ptero_problem::Text;
use ptero_tokenizer::ChatOptions;
use serde_json::json;

use super::{Constraint, ToolChoice};
use crate::{Cancel, Error, Logprobs, Sampling, TokenRules};

/// How to produce one answer. The default is greedy, and runs to a stop token or a full context.
///
/// [`Model::default_generation`](crate::Model::default_generation) has what the model's makers
/// state instead.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Generation {
    /// The most tokens to produce.
    pub max_new_tokens: Option<usize>,
    /// The stop tokens are banned until the answer has this many tokens, unless it has a constraint.
    pub min_new_tokens: usize,
    /// How to pick each token.
    pub sampling: Sampling,
    /// Goes on past the model's stop tokens and through exact cycles, as a benchmark must.
    pub ignore_stop: bool,
    /// What the chat template is given besides the messages, such as whether to think.
    pub template: ChatOptions,
    /// The most tiles that a picture is cut into, unless it has a budget of its own. Without it, a
    /// picture gets as many as in `transformers`.
    pub max_tiles: Option<usize>,
    /// Ends the answer from another thread.
    pub cancel: Cancel,
    /// Values to add to the logits of these ids. Minus infinity bans a token.
    pub logit_bias: Vec<(u32, f32)>,
    /// The tokens that the model's makers ban or bias.
    pub rules: TokenRules,
    /// Tokens that end the answer besides the model's own. They never cut a constrained text.
    pub stop_token_ids: Vec<u32>,
    /// The answer ends before the first of these texts, and no part of that one is streamed.
    /// Reasoning, tool calls and constrained JSON are not searched.
    pub stop_strings: Vec<String>,
    /// Reports each token's log-probability, with those of this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// The form that the text must have.
    pub constraint: Option<Constraint>,
    /// Whether the answer must call one of the tools in [`Self::template`].
    pub tool_choice: ToolChoice,
    /// Gives at most one tool call.
    pub single_tool_call: bool,
    /// Gives what a model writes between its tags for reasoning, such as `<think>`, as reasoning, and not as text.
    pub separate_reasoning: bool,
    /// The template's `reasoning_effort`. Unless the template's `enable_thinking` is set, `none`
    /// and `minimal` also turn reasoning off, and the other levels turn it on.
    pub reasoning_effort: Option<String>,
    /// Writes special tokens into the text.
    pub keep_special_tokens: bool,
    /// Whose request this is. Cached tokens are shared only between requests of the same owner, as
    /// their count and the time that they save would tell one caller of another's prompt.
    pub cache_owner: String,
    /// What the caller should know of these settings. They begin [`Answer::notes`](crate::Answer).
    pub notes: Vec<Text>,
}

impl Generation {
    const MAX_STOP_STRINGS: usize = 64;
    const MAX_STOP_STRING_BYTES: usize = 1024;

    /// Refuses the settings that are wrong for any model.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.sampling.check()?;
        let is_usable = |stop: &String| (1..=Self::MAX_STOP_STRING_BYTES).contains(&stop.len());
        let sequence_biases = self.rules.sequence_bias.iter().map(|it| it.1);
        let mut biases = self.logit_bias.iter().map(|it| it.1).chain(sequence_biases);
        let problem = if self.stop_strings.len() > Self::MAX_STOP_STRINGS {
            format!(
                "there can be at most {} stop strings",
                Self::MAX_STOP_STRINGS
            )
        } else if !self.stop_strings.iter().all(is_usable) {
            format!(
                "a stop string must have 1 to {} bytes",
                Self::MAX_STOP_STRING_BYTES
            )
        } else if self.logprobs > Some(Logprobs::MAX_TOP) {
            format!(
                "log-probabilities are given for at most {} tokens",
                Logprobs::MAX_TOP
            )
        } else if self.max_tiles == Some(0) {
            "a picture takes at least 1 tile".into()
        } else if biases.any(|bias| bias.is_nan() || bias == f32::INFINITY) {
            "a logit bias must be a number or minus infinity".into()
        } else {
            return Ok(());
        };
        Err(Error::Setting(problem))
    }

    /// What the chat template is given for this answer.
    pub(crate) fn chat_options(&self) -> ChatOptions {
        let mut options = self.template.clone();
        options.max_tiles = self.max_tiles.or(options.max_tiles);
        // A model that does not know what to write tends to call a tool again.
        let schema = match &self.constraint {
            Some(Constraint::JsonSchema(schema)) => Some(schema.clone()),
            Some(Constraint::JsonObject) => Some(json!({"type": "object"})),
            Some(Constraint::Regex(_)) | None => None,
        };
        if let Some(schema) = schema.filter(|_| !options.tools.is_empty()) {
            options.variables.insert(RESPONSE_SCHEMA.into(), schema);
        }
        if self.tool_choice == ToolChoice::None {
            options.tools.clear();
        }
        if let Some(effort) = &self.reasoning_effort {
            let thinks = !matches!(effort.as_str(), "none" | "minimal");
            options.enable_thinking.get_or_insert(thinks);
            let variable = options.variables.entry("reasoning_effort");
            variable.or_insert(effort.as_str().into());
        }
        options
    }
}
