//! Reads the calls that a model wrote.

mod exact;
mod fields;
mod loose;

use crate::cursor::Cursor;
use crate::layout::Form;
use crate::pattern::{is_word, leading_tag};
use crate::{Call, Toolbox};

/// What the end of an answer holds.
#[derive(Default)]
pub(crate) struct Parsed {
    pub calls: Vec<Call>,
    /// All that is no call.
    pub text: String,
    /// Whether a marker in `text` announced a call.
    pub has_stray_marker: bool,
    /// Why a well-formed call stayed in `text`.
    pub rejection: Option<String>,
}

impl Toolbox {
    /// Splits the end of an answer, from where a call may begin, into calls and other text.
    pub(crate) fn parse(&self, written: &str) -> Parsed {
        let mut parsed = Parsed::default();
        let cursor = &mut Cursor::new(written);
        while cursor.at < written.len() {
            let start = cursor.at;
            if let Some(calls) = self.read_calls(cursor) {
                let Some(rejection) = calls.iter().find_map(|call| self.rejection(call)) else {
                    parsed.calls.extend(calls);
                    cursor.take_while(|it| it.is_whitespace() || it == ';' || it == ',');
                    self.skip_to_another_call(cursor);
                    continue;
                };
                parsed.rejection = Some(rejection);
            } else {
                let rest = &written[start..];
                let visible = rest.trim_start();
                let marker = self.trigger_at(visible);
                parsed.has_stray_marker |= marker.and_then(leading_tag).is_some();
                let later = visible.char_indices().skip(1).map(|(at, _)| &visible[at..]);
                let mut announced = later.filter(|later| self.trigger_at(later).is_some());
                cursor.at = written.len() - announced.next().map_or(0, str::len);
            }
            parsed.text.push_str(cursor.since(start));
        }
        parsed
    }

    /// Whether a call begins at the start of `text`, where it needs no marker. Gives `None` if only
    /// more text can tell.
    pub(crate) fn begins_with_call(&self, text: &str) -> Option<bool> {
        let cursor = &mut Cursor::new(text);
        let begins = self.forms.iter().any(|form| {
            cursor.peek(|cursor| match form {
                Form::Exact(layout) => self.read_head(cursor, &layout.first).is_some(),
                Form::Loose { open, .. } => cursor.eat(open) && self.begins_loose_call(cursor),
            })
        });
        let begins = begins || self.reads_bare_calls && self.begins_loose_call(cursor);
        (begins || !cursor.ran_out).then_some(begins)
    }

    /// Whether `text` has a tool's name in a place where a call would have it.
    pub(crate) fn resembles_call(&self, text: &str) -> bool {
        let mut rest = text;
        while let Some(start) = rest.find(is_word) {
            let (before, word) = rest.split_at(start);
            let len = word
                .find(|it| !is_word(it) && it != '-')
                .unwrap_or(word.len());
            let (word, after) = word.split_at(len);
            let is_value = before.ends_with(['"', '\'']) && before.contains([':', '=']);
            let is_called = after.starts_with(['(', '{']) || before.ends_with('=');
            let names_arguments = ["arguments", "parameters"].contains(&word)
                && after.starts_with("\":")
                && text.trim_start().starts_with(['{', '[', '`']);
            if names_arguments || (is_value || is_called) && self.named(word).is_some() {
                return true;
            }
            rest = after;
        }
        false
    }

    fn trigger_at(&self, text: &str) -> Option<&str> {
        let mut triggers = self.triggers.iter().map(String::as_str);
        triggers.find(|trigger| text.starts_with(trigger))
    }

    /// Some forms put each call into a message of its own.
    fn skip_to_another_call(&self, cursor: &mut Cursor) {
        cursor.attempt(|cursor| {
            loop {
                cursor.skip_blank();
                let fillers = self.markers.fillers.iter();
                let next = fillers.filter(|it| cursor.rest().starts_with(*it));
                let Some(len) = next.map(String::len).max() else {
                    break;
                };
                cursor.advance(len);
            }
            cursor.peek(|cursor| self.read_calls(cursor))
        });
    }

    /// The calls at the cursor, in whichever form reads the furthest.
    fn read_calls(&self, cursor: &mut Cursor) -> Option<Vec<Call>> {
        let start = cursor.at;
        let mut best = None;
        let mut end = start;
        for form in self.forms.iter().map(Some).chain([None]) {
            cursor.at = start;
            let calls = match form {
                Some(Form::Exact(layout)) => self.read_exact(cursor, layout),
                Some(Form::Loose { open, close }) => self.read_loose(cursor, open, close),
                None if !self.reads_bare_calls => None,
                None => self.read_loose(cursor, "", "").filter(|_| cursor.is_done()),
            };
            if calls.is_some() && cursor.at > end {
                best = calls;
                end = cursor.at;
            }
        }
        cursor.at = end;
        best
    }

    fn rejection(&self, call: &Call) -> Option<String> {
        let tool = self.named(&call.name).filter(|tool| tool.strict)?;
        let cause = self.validate?(&tool.parameters, &call.arguments_json).err()?;
        Some(format!("it breaks the schema of `{}`: {cause}", tool.name))
    }
}
