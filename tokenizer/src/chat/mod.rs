//! Chat templates: the Jinja programs that lay a conversation out as a prompt.

mod budget;
mod config;
mod library;
mod message;
mod namespace;
mod program;
mod python;
mod shield;
mod source;

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde_json::{Map, Value};

pub use config::ChatConfig;
pub use message::{ChatOptions, Message};
pub(crate) use shield::Shield;

use self::budget::Budget;
use self::program::Program;
use crate::added::Matcher;
use crate::{Error, Result, limits};

/// In minijinja's units, of which a macro call takes about six.
const RECURSION_LIMIT: usize = 200;

/// A chat template that is known to compile.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    config: ChatConfig,
    /// Compiled for each rendering, as instructions borrow from their source.
    source: String,
    tool_source: Option<String>,
}

impl ChatTemplate {
    /// Compiles the template of `config`.
    pub fn new(config: ChatConfig) -> Result<Self> {
        let checked = |template: &str| {
            let source = source::prepare(template)?;
            Program::compile(&source)?;
            Ok::<_, Error>(source)
        };
        Ok(Self {
            source: checked(&config.template)?,
            tool_source: config.tool_template.as_deref().map(checked).transpose()?,
            config,
        })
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

    /// What the template leaves out of this conversation's prompt: any of `tools`, `documents`
    /// and the names of the messages' [further fields](Message::extra), such as `tool_calls`.
    ///
    /// Like `transformers`, [`Self::render`] does not say so itself.
    pub fn ignored(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<String>> {
        let options = options
            .clone()
            .with_time(options.now.unwrap_or_else(SystemTime::now));
        let whole = self.render(messages, &options)?;
        let is_same = |messages: &[Message], options: &ChatOptions| {
            self.render(messages, options)
                .is_ok_and(|text| text == whole)
        };
        let mut ignored = Vec::new();
        if !options.tools.is_empty() && is_same(messages, &options.clone().with_tools(Vec::new())) {
            ignored.push("tools".to_owned());
        }
        let mut without = options.clone();
        without.documents.clear();
        if !options.documents.is_empty() && is_same(messages, &without) {
            ignored.push("documents".to_owned());
        }
        let fields = messages.iter().flat_map(|message| &message.extra);
        let given = fields.filter(|(_, value)| !value.is_null());
        for name in given.map(|(name, _)| name).collect::<BTreeSet<_>>() {
            let mut without = messages.to_vec();
            for message in &mut without {
                message.extra.shift_remove(name);
            }
            if is_same(&without, &options) {
                ignored.push(name.clone());
            }
        }
        Ok(ignored)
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
        let named = self.config.special_tokens.clone().into_iter();
        variables.extend(named.map(|(name, token)| (name, token.into())));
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

        let count = |name| variables[name].as_array().map_or(0, Vec::len);
        let turns = count("messages") + count("tools") + count("documents");
        let variables = minijinja::Value::from_serialize(&variables);
        let size = Budget::new(usize::MAX).read(&variables)?;
        let work = size.saturating_mul(limits::TEMPLATE_WORK_PER_BYTE);
        let budget = Budget::new(work.saturating_add(limits::TEMPLATE_WORK));
        let fuel = limits::TEMPLATE_FUEL + turns * limits::TEMPLATE_FUEL_PER_MESSAGE;

        let mut environment =
            library::environment(&budget, options.now.unwrap_or_else(SystemTime::now));
        environment.set_fuel(Some(fuel as u64));
        environment.set_recursion_limit(RECURSION_LIMIT);
        let for_tools = self.tool_source.as_ref();
        let source = for_tools.filter(|_| !options.tools.is_empty());
        Program::compile(source.unwrap_or(&self.source))?.run(environment, variables, &budget)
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
    let mut variables = Map::from_iter([("messages".into(), messages), ("tools".into(), tools)]);
    if !options.documents.is_empty() {
        variables.insert("documents".into(), options.documents.clone().into());
    }
    variables
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        Self::Template {
            reason: error.to_string(),
        }
    }
}
