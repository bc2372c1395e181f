//! Reads arguments that are written one by one.

use serde_json::Value;

use crate::cursor::Cursor;
use crate::layout::Fields;
use crate::literal::{Literal, Notation, is_in_bare_key};
use crate::pattern::ECHO;
use crate::schema::{Kind, interpret, kinds, member};

/// For tags within tags.
const MAX_DEPTH: usize = 16;

pub(super) struct FieldReader<'a> {
    pub fields: &'a Fields,
    pub notation: &'a Notation,
    /// The schema of all arguments.
    pub root: &'a Value,
    /// Whether the call's arguments end at the cursor.
    pub is_at_end: &'a dyn Fn(&mut Cursor) -> bool,
}

impl FieldReader<'_> {
    pub fn read(&self, cursor: &mut Cursor) -> Option<Vec<(String, Literal)>> {
        let arguments = self.read_members(cursor, self.root, 0)?;
        if self.fields.quotes_strings && !arguments.is_empty() {
            cursor.attempt(|cursor| {
                cursor.expect(&self.fields.separator)?;
                (self.is_at_end)(cursor).then_some(())
            });
        }
        Some(arguments)
    }

    fn read_members(
        &self,
        cursor: &mut Cursor,
        owner: &Value,
        depth: usize,
    ) -> Option<Vec<(String, Literal)>> {
        let mut members = Vec::new();
        while let Some((key, is_string)) = self.read_key(cursor) {
            let close = self.fields.after_value.replace(ECHO, key);
            let schema = member(owner, key, self.root);
            let value = if self.fields.quotes_strings {
                Literal::read(cursor, self.notation).filter(|_| cursor.eat(&close))?
            } else if let Some(nested) =
                cursor.attempt(|it| self.read_nested(it, schema, &close, depth))
            {
                nested
            } else {
                let written = self
                    .fields
                    .escape
                    .undo(self.read_bare_value(cursor, &close, depth)?);
                match is_string {
                    Some(true) => Literal::Text(written),
                    Some(false) => Literal::parse(&written).unwrap_or(Literal::Text(written)),
                    None => interpret(&written, schema, self.root),
                }
            };
            members.push((key.into(), value));
        }
        Some(members)
    }

    /// Where a key is the name of its tag, a list or an object may be tags within that tag.
    fn read_nested(
        &self,
        cursor: &mut Cursor,
        schema: &Value,
        close: &str,
        depth: usize,
    ) -> Option<Literal> {
        if !self.fields.after_value.contains(ECHO) || depth >= MAX_DEPTH {
            return None;
        }
        let kinds = kinds(schema, self.root);
        if kinds.contains(&Kind::String) {
            return None;
        }
        let members = self.read_members(cursor, schema, depth + 1)?;
        if members.is_empty() || !cursor.eat(close) {
            return None;
        }
        let are_items = kinds.is_empty() && members.iter().all(|(key, _)| key == "item");
        Some(match are_items || kinds.contains(&Kind::Array) {
            true => Literal::List(members.into_iter().map(|(_, value)| value).collect()),
            false => Literal::Map(members),
        })
    }

    /// A value may hold its own closing tag, so it ends only where the call goes on after that.
    fn read_bare_value<'t>(
        &self,
        cursor: &mut Cursor<'t>,
        after_value: &str,
        depth: usize,
    ) -> Option<&'t str> {
        let close = after_value.trim_start();
        let padding = &after_value[..after_value.len() - close.len()];
        let between = [after_value, &self.fields.separator, &self.fields.before_key].concat();
        let start = cursor.at;
        loop {
            if let Some(opener) = close.chars().next() {
                cursor.take_while(|it| it != opener);
            }
            let written = cursor.since(start);
            let may_have_key = !close.is_empty() || cursor.rest().starts_with(&between);
            let ended = cursor.attempt(|cursor| {
                cursor.expect(close)?;
                let has_key = may_have_key && cursor.peek(|it| self.read_key(it).is_some());
                (depth > 0 || has_key || (self.is_at_end)(cursor)).then_some(())
            });
            if ended.is_some() {
                return Some(written.strip_suffix(padding).unwrap_or(written));
            }
            cursor.next_char()?;
        }
    }

    /// Reads up to a field's value. Gives its key, and whether it is a string if the form says so.
    fn read_key<'t>(&self, cursor: &mut Cursor<'t>) -> Option<(&'t str, Option<bool>)> {
        let fields = self.fields;
        cursor.attempt(|cursor| {
            cursor.eat(&fields.separator);
            cursor.expect(&fields.before_key)?;
            cursor.skip_blank();
            let is_enclosed = !fields.before_key.trim().is_empty();
            let end = fields.after_key.trim_start().chars().next();
            let is_in_key = |it: char| match end.filter(|_| is_enclosed) {
                Some(end) => it != end && !"<>\n".contains(it),
                None => is_in_bare_key(it) && Some(it) != end,
            };
            let key = cursor.take_while(is_in_key).trim_end();
            if key.is_empty() || key.starts_with('/') {
                return None;
            }
            let typed = fields.typed.iter().map(|(_, text)| (text, false));
            let mut choices = [(&fields.after_key, true)].into_iter().chain(typed);
            let (after_key, is_string) = choices.find(|(text, _)| cursor.eat(text))?;
            // Only the template's own white space goes, as a value may be indented.
            cursor.eat_exactly(&after_key[after_key.trim_end().len()..]);
            Some((key, (!fields.typed.is_empty()).then_some(is_string)))
        })
    }
}
