//! Reshapes a conversation so that a template shows all of it.
//!
//! Templates refuse or skip parts of a conversation in too many ways to list. So a skeleton of it,
//! with a mark in place of each text, is rendered with more and more repairs until every mark
//! shows. Then the repairs that turn out needless are taken back.

mod calls;
mod repairs;
mod skeleton;

use ptero_tokenizer::{ChatOptions, ChatTemplate, Error, Message};

use crate::Dialect;
pub(crate) use calls::named_id;
use repairs::{REPAIRS, Repair};
use skeleton::Skeleton;

/// The name of the [variable](ChatOptions::variables) that holds a JSON schema for the answer's text.
/// [`Dialect::fit`] moves it into the system prompt.
pub const RESPONSE_SCHEMA: &str = "ptero_response_schema";

/// What a template is given.
#[derive(Clone)]
struct Conversation {
    messages: Vec<Message>,
    options: ChatOptions,
}

impl Dialect {
    /// The messages and options to give `template`, so that it accepts the conversation and shows
    /// every text, tool, call and result. One that the template shows whole stays as it is, and so
    /// does one that no repair helps. It fails only if it is [cancelled](ChatOptions::cancel).
    pub fn fit(
        &self,
        template: &ChatTemplate,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<(Vec<Message>, ChatOptions), Error> {
        let conversation = self.prepared(messages, options);
        let repairs = self.needed_repairs(template, &Skeleton::of(&conversation))?;
        let conversation = self.repaired(conversation, &repairs);
        Ok((conversation.messages, conversation.options))
    }

    fn prepared(&self, messages: &[Message], options: &ChatOptions) -> Conversation {
        let mut conversation = Conversation {
            messages: messages.to_vec(),
            options: options.clone(),
        };
        conversation.options.style = self.style;
        for message in &mut conversation.messages {
            if message.role == "developer" && !self.knows_developer {
                message.role = "system".into();
            }
        }
        calls::normalize(&mut conversation.messages, self);
        if let Some(schema) = conversation.options.variables.shift_remove(RESPONSE_SCHEMA) {
            let request =
                "When you answer without calling a tool, write only JSON with this schema:";
            conversation.add_to_system_prompt(&Message::system(format!("{request}\n{schema}")));
        }
        conversation
    }

    fn needed_repairs(
        &self,
        template: &ChatTemplate,
        skeleton: &Skeleton,
    ) -> Result<Vec<Repair>, Error> {
        let mut failed: Option<Conversation> = None;
        let mut works = |repairs: &[Repair]| {
            let tried = self.repaired(skeleton.conversation.clone(), repairs);
            if failed.as_ref() == Some(&tried) {
                return Ok(false);
            }
            match template.render(&tried.messages, &tried.options) {
                Err(Error::Cancelled) => return Err(Error::Cancelled),
                Ok(prompt) if skeleton.shows_in(&prompt) => return Ok(true),
                _ => failed = Some(tried),
            }
            Ok(false)
        };
        let mut count = 0;
        while !works(&REPAIRS[..count])? {
            count += 1;
            if count > REPAIRS.len() {
                return Ok(Vec::new());
            }
        }
        let mut repairs = REPAIRS[..count].to_vec();
        for index in (0..count.saturating_sub(1)).rev() {
            let repair = repairs.remove(index);
            if !works(&repairs)? {
                repairs.insert(index, repair);
            }
        }
        Ok(repairs)
    }
}

/// Repairs change nothing else of the options.
impl PartialEq for Conversation {
    fn eq(&self, other: &Self) -> bool {
        self.messages == other.messages
            && self.options.tools == other.options.tools
            && self.options.variables == other.options.variables
    }
}

impl Conversation {
    fn add_to_system_prompt(&mut self, addition: &Message) {
        if !self.messages.first().is_some_and(is_system) {
            self.messages.insert(0, Message::system(""));
        }
        append(&mut self.messages[0], "\n\n", addition);
    }
}

fn is_system(message: &Message) -> bool {
    matches!(&*message.role, "system" | "developer")
}

fn append(message: &mut Message, separator: &str, more: &Message) {
    if !message.content.is_empty() && !more.content.is_empty() {
        message.content.push_str(separator);
    }
    message.push_content(more);
}
