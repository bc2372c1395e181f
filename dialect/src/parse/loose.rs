//! Reads calls that are JSON objects or Python, in whatever order and wrapping a model chose.

use crate::cursor::Cursor;
use crate::literal::{Literal, Notation, is_in_bare_key, read_items};
use crate::pattern::is_word;
use crate::{Call, Toolbox};

const FENCE: &str = "```";
const NAME_KEYS: [&str; 5] = ["name", "tool_name", "tool", "function", "function_name"];
const ARGUMENT_KEYS: [&str; 7] = [
    "arguments",
    "parameters",
    "args",
    "params",
    "input",
    "tool_input",
    "kwargs",
];
/// Keys of a call that say nothing about what is to be done.
const IDLE_KEYS: [&str; 5] = ["id", "tool_call_id", "call_id", "type", "index"];

impl Toolbox {
    pub(super) fn read_loose(
        &self,
        cursor: &mut Cursor,
        open: &str,
        close: &str,
    ) -> Option<Vec<Call>> {
        cursor.expect(open)?;
        let is_fenced = eat_fence(cursor);
        let mut calls = self.read_call_or_list(cursor)?;
        while let Some(more) = cursor.attempt(|cursor| {
            cursor.take_while(|it| it.is_whitespace() || it == ';' || it == ',');
            self.read_call_or_list(cursor)
        }) {
            calls.extend(more);
        }
        if is_fenced {
            cursor.eat(FENCE);
        }
        cursor.eat(close);
        Some(calls)
    }

    pub(super) fn begins_loose_call(&self, cursor: &mut Cursor) -> bool {
        eat_fence(cursor);
        cursor.eat("[");
        if !cursor.eat("{") {
            return self.read_name(cursor).is_some() && cursor.eat("(");
        }
        let mut keys = NAME_KEYS.iter().chain(&ARGUMENT_KEYS).chain(&IDLE_KEYS);
        (cursor.eat("\"") || cursor.eat("'")) && keys.any(|key| cursor.eat(key))
    }

    fn read_call_or_list(&self, cursor: &mut Cursor) -> Option<Vec<Call>> {
        let calls = match cursor.eat("[") {
            true => read_items(cursor, "]", |cursor| self.read_call(cursor))?,
            false => vec![self.read_call(cursor)?],
        };
        (!calls.is_empty()).then_some(calls)
    }

    fn read_call(&self, cursor: &mut Cursor) -> Option<Call> {
        if cursor.peek(|cursor| cursor.eat("{")) {
            return self.call_from(Literal::read(cursor, &Notation::Json)?);
        }
        let tool = self.read_name(cursor)?;
        cursor.expect("(")?;
        let arguments = read_items(cursor, ")", |cursor| {
            cursor.skip_blank();
            let key = Some(cursor.take_while(is_in_bare_key)).filter(|it| !it.is_empty())?;
            cursor.expect("=")?;
            Some((key.into(), Literal::read(cursor, &Notation::Python)?))
        })?;
        Some(Call::new(tool, arguments))
    }

    /// An object is a call only if none of its fields would be lost.
    fn call_from(&self, object: Literal) -> Option<Call> {
        let Literal::Map(mut fields) = object else {
            return None;
        };
        let tool = fields
            .iter()
            .enumerate()
            .find_map(|(index, field)| match field {
                (key, Literal::Text(name)) if NAME_KEYS.contains(&&**key) => {
                    Some((index, self.named(name)?))
                }
                _ => None,
            });
        let is_idle = |key: &str| IDLE_KEYS.contains(&key);
        let Some((index, tool)) = tool else {
            // OpenAI's interface has the call inside `function`.
            fields.retain(|(key, _)| !is_idle(key));
            let [(key, inner)] = <[_; 1]>::try_from(fields).ok()?;
            return self.call_from(inner).filter(|_| key == "function");
        };
        fields.remove(index);
        let is_parameter = |key: &str| tool.parameters["properties"].get(key).is_some();
        let has_wrapper = fields
            .iter()
            .any(|(key, _)| ARGUMENT_KEYS.contains(&&**key));
        fields.retain(|(key, _)| !is_idle(key) || !has_wrapper && is_parameter(key));
        let arguments = match &fields[..] {
            [(key, value)] if ARGUMENT_KEYS.contains(&&**key) => match value {
                Literal::Null => Some(Literal::Map(Vec::new())),
                Literal::Text(json) if json.is_empty() => Some(Literal::Map(Vec::new())),
                Literal::Text(json) => Literal::parse(json),
                other => Some(other.clone()),
            },
            _ => None,
        };
        match arguments {
            Some(Literal::Map(arguments)) => Some(Call::new(tool, arguments)),
            _ => (fields.iter().all(|(key, _)| is_parameter(key))).then(|| Call::new(tool, fields)),
        }
    }
}

/// Passes the start of a code block, with the name of its language.
fn eat_fence(cursor: &mut Cursor) -> bool {
    let is_fenced = cursor.eat(FENCE);
    if is_fenced {
        cursor.take_while(is_word);
    }
    is_fenced
}
