//! Turns a conversation and its options into a template's variables.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr};
use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::message::{Part, REASONING_FIELDS};
use super::python;
use super::shield::Cover;
use super::{ChatOptions, Message, MessageStyle};
use crate::{Error, Result, limits};

/// Follows the content of a message that is to be continued. Its space shows whether the template
/// trims that content.
pub(super) const CONTINUATION: &str = "\u{FFFFD}\u{FFFFC} ";

/// A number that would print otherwise than it was written, such as `1.50` or one of 30 digits.
#[derive(Debug)]
pub(super) struct ExactNumber(String);

impl Object for ExactNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Every text that reaches a template passes through here, and so through the cover.
pub(super) struct Converter<'c, 'm> {
    pub cover: Option<&'c mut Cover<'m>>,
}

impl Converter<'_, '_> {
    pub fn variables(
        &mut self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<BTreeMap<String, Value>> {
        let continues = options.continue_final_message;
        let opens_turn = options.add_generation_prompt && !continues;
        let mut variables = BTreeMap::from([
            ("tools".into(), Value::from(())),
            ("documents".into(), Value::from(())),
            ("add_generation_prompt".into(), opens_turn.into()),
        ]);
        if let Some(on) = options.enable_thinking {
            variables.insert("enable_thinking".into(), on.into());
        }
        for (name, value) in &options.variables {
            variables.insert(name.clone(), self.json(value)?);
        }
        for (name, list) in [("tools", &options.tools), ("documents", &options.documents)] {
            if !list.is_empty() {
                variables.insert(name.into(), self.list(list)?);
            }
        }
        let turns = messages.iter().enumerate().map(|(index, message)| {
            let is_continued = continues && index + 1 == messages.len();
            self.message(message, options.style, is_continued)
        });
        variables.insert("messages".into(), turns.collect::<Result<_>>()?);
        Ok(variables)
    }

    /// The message as `transformers` hands it to a template: without its null fields, and with
    /// its reasoning under both of the names that templates read.
    fn message(
        &mut self,
        message: &Message,
        style: MessageStyle,
        is_continued: bool,
    ) -> Result<Value> {
        let given = |name: &str| message.extra.get(name).filter(|value| !value.is_null());
        let reasoning = REASONING_FIELDS.into_iter().find_map(given);
        let reasoning = reasoning.map(|text| self.json(text)).transpose()?;

        // The texts before, between and after the pictures.
        let mut texts = Vec::new();
        let mut text = String::new();
        for part in message.parts() {
            match (part, &mut self.cover) {
                (Part::Text(part), Some(cover)) => text += &cover.hide(part)?,
                (Part::Text(part) | Part::Markup(part), _) => text += part,
                (Part::Picture(_), _) => texts.push(std::mem::take(&mut text)),
            }
        }
        if is_continued {
            text += CONTINUATION;
        }
        let content = if !texts.is_empty() {
            texts.push(text);
            parts_with_pictures(&texts)
        } else if style.null_beside_calls && text.is_empty() && given("tool_calls").is_some() {
            Value::from(())
        } else if style.content_as_parts {
            Value::from(vec![text_part(&text)])
        } else {
            Value::from(text)
        };

        let mut fields = Vec::new();
        fields.extend(reasoning.clone().map(|text| ("thinking".into(), text)));
        fields.push((Value::from("role"), self.text(&message.role)?));
        fields.push(("content".into(), content));
        for (name, value) in message.extra.iter().filter(|(_, value)| !value.is_null()) {
            let parses = style.parses_arguments && name == "tool_calls";
            let value = match parses {
                true => self.calls(value)?,
                false => self.json(value)?,
            };
            fields.push((self.text(name)?, value));
        }
        fields.extend(reasoning.map(|text| (REASONING_FIELDS[0].into(), text)));
        Ok(fields.into_iter().collect())
    }

    /// Like [`Self::json`], but `arguments` that are the text of a JSON object become that object.
    fn calls(&mut self, calls: &Json) -> Result<Value> {
        let fields = match calls {
            Json::Array(calls) => return calls.iter().map(|call| self.calls(call)).collect(),
            Json::Object(fields) => fields,
            other => return self.json(other),
        };
        let field = |(name, value): (&String, &Json)| {
            let written = value.as_str().filter(|_| name == "arguments");
            let object = written.and_then(|text| serde_json::from_str::<&RawValue>(text).ok());
            let value = match object.filter(|object| object.get().starts_with('{')) {
                Some(object) => self.written(object, 0)?,
                None if name == "function" => self.calls(value)?,
                None => self.json(value)?,
            };
            Ok((self.text(name)?, value))
        };
        fields.iter().map(field).collect()
    }

    fn written(&mut self, json: &RawValue, depth: usize) -> Result<Value> {
        let what = "the depth of a tool call's arguments";
        limits::check(what, depth, limits::TEMPLATE_NESTING)?;
        let text = json.get();
        let invalid = |error| Error::malformed("arguments of a tool call", error);
        match text.as_bytes()[0] {
            b'{' => {
                let fields: BTreeMap<String, &RawValue> =
                    serde_json::from_str(text).map_err(invalid)?;
                // The values point into the text, which gives back the order they were written in.
                let mut fields = Vec::from_iter(fields);
                fields.sort_by_key(|(_, value)| value.get().as_ptr());
                let field = |(name, value): (String, &RawValue)| {
                    Ok((self.text(&name)?, self.written(value, depth + 1)?))
                };
                fields.into_iter().map(field).collect()
            }
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(text).map_err(invalid)?;
                (items.into_iter().map(|item| self.written(item, depth + 1))).collect()
            }
            b'-' | b'0'..=b'9' => Ok(number(text)),
            _ => self.json(&serde_json::from_str(text).map_err(invalid)?),
        }
    }

    fn json(&mut self, json: &Json) -> Result<Value> {
        match json {
            Json::String(text) => self.text(text),
            Json::Array(items) => self.list(items),
            Json::Object(fields) => (fields.iter())
                .map(|(name, value)| Ok((self.text(name)?, self.json(value)?)))
                .collect(),
            scalar => Ok(Value::from_serialize(scalar)),
        }
    }

    fn list(&mut self, items: &[Json]) -> Result<Value> {
        items.iter().map(|item| self.json(item)).collect()
    }

    fn text(&mut self, text: &str) -> Result<Value> {
        Ok(match &mut self.cover {
            Some(cover) => cover.hide(text)?.into(),
            None => text.into(),
        })
    }
}

fn text_part(text: &str) -> Value {
    Value::from_iter([("type", "text"), ("text", text)])
}

/// A picture stands between each two of `texts`. Templates look at which kind comes first.
fn parts_with_pictures(texts: &[String]) -> Value {
    let mut parts = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        if index > 0 {
            parts.push(Value::from_iter([("type", "image")]));
        }
        if !text.is_empty() {
            parts.push(text_part(text));
        }
    }
    parts.into()
}

fn number(text: &str) -> Value {
    let integer = text.parse().ok().filter(|it: &i64| it.to_string() == text);
    let float = || text.parse().ok().filter(|&it| python::float(it) == text);
    (integer.map(Value::from))
        .or_else(|| float().map(Value::from))
        .unwrap_or_else(|| Value::from_object(ExactNumber(text.into())))
}
