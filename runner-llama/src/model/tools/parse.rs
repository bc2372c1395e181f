//! Reads the calls that a model wrote.

use serde_json::{Deserializer, Value, json};

use super::{CallFormat, ToolCall, Toolbox};

impl Toolbox {
    /// Splits the end of an answer, from its first marker on, into calls and other text. What is
    /// not a whole call of a known tool stays text. The calls have no ids yet.
    pub fn parse(&self, mut rest: &str) -> (Vec<ToolCall>, String) {
        let marker = self.format.marker();
        let (mut calls, mut text) = (Vec::new(), String::new());
        while !rest.is_empty() {
            let announced = rest.strip_prefix(marker);
            let body = announced.or((self.format == CallFormat::Llama3).then_some(rest));
            if let Some((found, after)) = body.and_then(|body| self.leading_calls(body)) {
                calls.extend(found);
                let after = after.trim_start();
                let end = after.strip_prefix(CallFormat::HERMES_END);
                rest = end
                    .or(after.strip_prefix(';'))
                    .unwrap_or(after)
                    .trim_start();
            } else {
                let next = rest.match_indices(marker).find(|&(at, _)| at > 0);
                let (other, after) = rest.split_at(next.map_or(rest.len(), |(at, _)| at));
                text.push_str(other);
                rest = after;
            }
        }
        if !self.parallel {
            calls.truncate(1);
        }
        (calls, text)
    }

    /// The call or list of calls that `text` starts with, and what follows it.
    fn leading_calls<'t>(&self, text: &'t str) -> Option<(Vec<ToolCall>, &'t str)> {
        let mut values = Deserializer::from_str(text).into_iter::<Value>();
        let calls = match values.next()?.ok()? {
            Value::Array(list) if !list.is_empty() => list,
            single => vec![single],
        };
        let calls: Option<_> = calls.iter().map(|call| self.call(call)).collect();
        Some((calls?, &text[values.byte_offset()..]))
    }

    fn call(&self, call: &Value) -> Option<ToolCall> {
        let tool = self.tools.iter().find(|tool| call["name"] == *tool.name)?;
        let arguments = match call.get("arguments").or(call.get("parameters")) {
            None => json!({}),
            Some(Value::String(text)) => serde_json::from_str(text).ok()?,
            Some(arguments) => arguments.clone(),
        };
        arguments.is_object().then(|| ToolCall {
            id: String::new(),
            name: tool.name.clone(),
            arguments,
        })
    }
}
