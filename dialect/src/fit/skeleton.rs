//! A conversation with a mark in place of each text, to see what a template leaves out.

use serde_json::Value;

use super::Conversation;
use super::calls::calls_mut;
use crate::literal::Literal;

/// Starts each mark. No template escapes or recases digits.
const PREFIX: &str = "73910482";
const INDEX_DIGITS: usize = 8;
/// A template may rightly keep messages with other roles, such as settings, out of the prompt.
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(super) struct Skeleton {
    pub conversation: Conversation,
    marks: usize,
}

impl Skeleton {
    pub fn of(whole: &Conversation) -> Self {
        let mut conversation = whole.clone();
        let mut marks = 0;
        let mut mark = || {
            marks += 1;
            format!("m{PREFIX}{:0INDEX_DIGITS$}", marks - 1)
        };
        for message in &mut conversation.messages {
            // A picture would split the mark. The tokenizer checks that each one shows.
            message.clear_pictures();
            if !message.content.trim().is_empty() && ROLES.contains(&&*message.role) {
                message.content = mark();
            }
            // The real arguments stay, as a template may fail on their types.
            for call in calls_mut(message) {
                let arguments = &mut call["function"]["arguments"];
                match (arguments.as_str().and_then(Literal::parse), &mut *arguments) {
                    (Some(Literal::Map(mut fields)), _) => {
                        fields.push(("mark".into(), Literal::Text(mark())));
                        *arguments = Literal::Map(fields).to_json().into();
                    }
                    (_, Value::Object(fields)) => drop(fields.insert("mark".into(), mark().into())),
                    _ => *arguments = mark().into(),
                }
            }
        }
        let tool = conversation.options.tools.first_mut();
        let name = tool.and_then(|tool| match tool.get("function") {
            Some(_) => tool.pointer_mut("/function/name"),
            None => tool.get_mut("name"),
        });
        if let Some(name) = name {
            *name = mark().into();
        }
        Self {
            conversation,
            marks,
        }
    }

    /// Whether `prompt` has every mark.
    pub fn shows_in(&self, prompt: &str) -> bool {
        let mut is_shown = vec![false; self.marks];
        for after in prompt.split(PREFIX).skip(1) {
            let index = after
                .get(..INDEX_DIGITS)
                .and_then(|it| it.parse::<usize>().ok());
            if let Some(is_shown) = index.and_then(|index| is_shown.get_mut(index)) {
                *is_shown = true;
            }
        }
        !is_shown.contains(&false)
    }
}
