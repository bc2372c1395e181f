//! Chat templates: the Jinja programs that lay a conversation out as a prompt.

mod config;
mod message;
mod shield;

use minijinja::Environment;
use serde_json::{Map, Value};

pub use config::ChatConfig;
pub use message::{ChatOptions, Message};
pub(crate) use shield::Shield;

use crate::added::Matcher;
use crate::{Error, Result};

/// A chat template that is known to compile.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    config: ChatConfig,
}

impl ChatTemplate {
    /// Compiles the template of `config`.
    pub fn new(config: ChatConfig) -> Result<Self> {
        Environment::new().template_from_str(&config.template)?;
        Ok(Self { config })
    }

    /// What the template was made from.
    pub fn config(&self) -> &ChatConfig {
        &self.config
    }

    /// The prompt as text, as `apply_chat_template` in `transformers` gives it.
    ///
    /// To get ids, use [`Tokenizer::encode_chat`](crate::Tokenizer::encode_chat): in this text,
    /// what a user typed can no longer be told from the template's special tokens.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        self.run(conversation(messages, options), options)
    }

    /// Renders with the conversation's special-token text hidden behind a [`Shield`].
    pub(crate) fn render_shielded(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        special: &Matcher,
    ) -> Result<(String, Shield)> {
        let mut conversation = conversation(messages, options);
        let shield = Shield::cover(&mut conversation, special)?;
        Ok((self.run(conversation, options)?, shield))
    }

    fn run(&self, conversation: Map<String, Value>, options: &ChatOptions) -> Result<String> {
        let mut variables = Map::new();
        for (name, token) in [
            ("bos_token", &self.config.bos_token),
            ("eos_token", &self.config.eos_token),
        ] {
            variables.extend(
                token
                    .as_deref()
                    .map(|token| (name.to_owned(), token.into())),
            );
        }
        variables.insert("documents".into(), Value::Null);
        variables.insert(
            "add_generation_prompt".into(),
            options.add_generation_prompt.into(),
        );
        variables.extend(
            options
                .enable_thinking
                .map(|on| ("enable_thinking".into(), on.into())),
        );
        variables.extend(options.variables.clone());
        variables.extend(conversation);
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        Ok(environment.render_str(&self.config.template, variables)?)
    }
}

/// The variables whose text comes from outside the application.
fn conversation(messages: &[Message], options: &ChatOptions) -> Map<String, Value> {
    let tools = if options.tools.is_empty() {
        Value::Null
    } else {
        options.tools.clone().into()
    };
    let messages = messages.iter().map(Message::to_json).collect();
    Map::from_iter([("messages".into(), messages), ("tools".into(), tools)])
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        Self::Template {
            reason: error.to_string(),
        }
    }
}
