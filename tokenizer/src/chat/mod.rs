//! Chat templates: the Jinja programs that lay a conversation out as a prompt.

mod budget;
mod config;
mod content;
mod library;
mod message;
mod namespace;
mod program;
mod python;
mod shield;
mod source;
mod variables;

use std::collections::BTreeSet;
use std::time::SystemTime;

pub use config::ChatConfig;
pub use content::Attachment;
pub use message::{ChatOptions, Message, MessageStyle};
pub(crate) use shield::Shield;

use self::budget::Budget;
use self::message::REASONING_FIELDS;
use self::program::Program;
use self::shield::Cover;
use self::variables::{CONTINUATION, Converter};
use crate::added::{Matcher, Segment};
use crate::{Error, Result, SpecialTokens, limits};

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
        self.run(messages, options, None)
    }

    /// The words of the template's source. A variable or a field that is not among them is not read
    /// by name.
    pub fn words(&self) -> BTreeSet<&str> {
        let sources = self.tool_source.iter().chain([&self.source]);
        let is_gap = |it: char| !it.is_alphanumeric() && it != '_';
        sources.flat_map(|source| source.split(is_gap)).collect()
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
        let names: BTreeSet<_> = given.map(|(name, _)| name.as_str()).collect();
        // Fields that the template never names share one fate, and so one rendering.
        let words = self.words();
        let is_named = |name: &&str| words.contains(name) || REASONING_FIELDS.contains(name);
        let (named, unnamed): (BTreeSet<_>, _) = names.into_iter().partition(is_named);
        let groups = named.into_iter().map(|name| BTreeSet::from([name]));
        let mut fields = BTreeSet::new();
        for group in groups.chain([unnamed]).filter(|group| !group.is_empty()) {
            let mut without = messages.to_vec();
            for message in &mut without {
                message
                    .extra
                    .retain(|name, _| !group.contains(name.as_str()));
            }
            if is_same(&without, &options) {
                fields.extend(group);
            }
        }
        ignored.extend(fields.into_iter().map(String::from));
        Ok(ignored)
    }

    /// Renders with the conversation's special-token text hidden behind a [`Shield`].
    pub(crate) fn render_shielded(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        special: &Matcher,
    ) -> Result<(String, Shield)> {
        let mut cover = Cover::new(special, false);
        let text = self.run(messages, options, Some(&mut cover))?;
        if !cover.left_opener {
            return Ok((text, cover.shield));
        }
        // A template that cuts or joins texts can build a token from their pieces. Hiding every
        // opener prevents that, but also hides tags that templates look for, such as `</think>`.
        let mut whole_cover = Cover::new(special, true);
        match self.run(messages, options, Some(&mut whole_cover)) {
            Ok(covered) if tokens_in(&covered, special)? != tokens_in(&text, special)? => {
                Ok((covered, whole_cover.shield))
            }
            Err(Error::Cancelled) => Err(Error::Cancelled),
            _ => Ok((text, cover.shield)),
        }
    }

    fn run(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        cover: Option<&mut Cover>,
    ) -> Result<String> {
        let mut variables = Converter { cover }.variables(messages, options)?;
        let config = &self.config;
        let ends = [
            ("bos_token", &config.bos_token),
            ("eos_token", &config.eos_token),
        ];
        let ends = ends
            .into_iter()
            .filter_map(|(name, token)| Some((name, token.as_ref()?)));
        let others = config
            .special_tokens
            .iter()
            .map(|(name, token)| (name.as_str(), token));
        for (name, token) in ends.chain(others) {
            variables
                .entry(name.into())
                .or_insert_with(|| token.as_str().into());
        }

        let count = |name: &str| variables[name].len().unwrap_or(0);
        let turns = count("messages") + count("tools") + count("documents");
        let variables = minijinja::Value::from_iter(variables);
        let size = Budget::new(usize::MAX, None).read(&variables)?;
        let work = size.saturating_mul(limits::TEMPLATE_WORK_PER_BYTE);
        let work = work.saturating_add(limits::TEMPLATE_WORK);
        let budget = Budget::new(work, options.cancel.clone());
        let fuel =
            limits::TEMPLATE_FUEL as u64 + turns as u64 * limits::TEMPLATE_FUEL_PER_MESSAGE as u64;

        let mut environment =
            library::environment(&budget, options.now.unwrap_or_else(SystemTime::now));
        environment.set_fuel(Some(fuel));
        environment.set_recursion_limit(RECURSION_LIMIT);
        let for_tools = self.tool_source.as_ref();
        let source = for_tools.filter(|_| !options.tools.is_empty());
        let program = Program::compile(source.unwrap_or(&self.source))?;
        match program.run(environment, variables, &budget) {
            Err(_) if budget.is_cancelled() => Err(Error::Cancelled),
            Ok(text) if options.continue_final_message => cut_at_continuation(text),
            outcome => outcome,
        }
    }
}

/// Takes off all that the template wrote after the last message's content.
fn cut_at_continuation(mut text: String) -> Result<String> {
    let end = text
        .rfind(CONTINUATION.trim_end())
        .ok_or_else(|| Error::Template {
            reason: "it does not show the last message, which therefore cannot be continued".into(),
        })?;
    let is_trimmed = !text[end..].starts_with(CONTINUATION);
    text.truncate(if is_trimmed {
        text[..end].trim_end().len()
    } else {
        end
    });
    Ok(text)
}

fn tokens_in(text: &str, special: &Matcher) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    special.segments(text, SpecialTokens::Recognize, |segment| {
        if let Segment::Token(id) = segment {
            ids.push(id);
        }
        Ok(())
    })?;
    Ok(ids)
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        Self::Template {
            reason: error.to_string(),
        }
    }
}
