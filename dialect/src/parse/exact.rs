//! Reads calls that follow a [`Layout`].

use super::fields::FieldReader;
use crate::cursor::Cursor;
use crate::layout::{Layout, Syntax};
use crate::literal::{Literal, is_in_bare_key};
use crate::pattern::{ECHO, ID, NAME, NUMBER, PLACEHOLDERS, lead};
use crate::schema::{interpret, member};
use crate::{Call, Tool, Toolbox};

impl Toolbox {
    /// Reads as many whole calls as there are, and gives `None` if there is none.
    pub(super) fn read_exact(&self, cursor: &mut Cursor, layout: &Layout) -> Option<Vec<Call>> {
        let mut calls = Vec::new();
        let mut head = Some(&layout.first);
        while let Some(call) = cursor.attempt(|cursor| {
            let tool = self.read_head(cursor, head?)?;
            let arguments = self.read_arguments(cursor, layout, tool)?;
            self.is_at_end_of_call(cursor, layout)
                .then(|| Call::new(tool, arguments))
        }) {
            calls.push(call);
            head = layout.next.as_ref();
        }
        self.eat_end(cursor, layout);
        (!calls.is_empty()).then_some(calls)
    }

    /// Reads a pattern that names a tool.
    pub(super) fn read_head(&self, cursor: &mut Cursor, pattern: &str) -> Option<&Tool> {
        self.read_pattern(cursor, pattern)?
    }

    /// Gives the tool that the pattern names, if it names one.
    fn read_pattern(&self, cursor: &mut Cursor, pattern: &str) -> Option<Option<&Tool>> {
        cursor.attempt(|cursor| {
            let mut named: Option<&Tool> = None;
            for piece in pattern.split_inclusive(PLACEHOLDERS) {
                cursor.expect(lead(piece))?;
                match piece.chars().next_back() {
                    Some(NAME) => {
                        let tool = self.read_name(cursor)?;
                        let earlier = named.replace(tool);
                        earlier
                            .is_none_or(|it| it.name == tool.name)
                            .then_some(())?;
                    }
                    Some(ID | ECHO | NUMBER) => {
                        cursor.skip_blank();
                        cursor.take_while(is_in_bare_key);
                    }
                    _ => {}
                }
            }
            Some(named)
        })
    }

    fn is_at_end_of_call(&self, cursor: &mut Cursor, layout: &Layout) -> bool {
        let starts_next = |cursor: &mut Cursor, next: &str| {
            let before_name = next.split(NAME).next().unwrap_or_default();
            let pattern = if before_name.trim().is_empty() {
                next
            } else {
                before_name
            };
            self.read_pattern(cursor, pattern).is_some()
        };
        let next = layout.next.as_deref();
        cursor.peek(|cursor| next.is_some_and(|next| starts_next(cursor, next)))
            || cursor.peek(|cursor| self.eat_end(cursor, layout))
    }

    /// Models often stop before their closing markers. Fields need at least one, or a call that was
    /// cut between two arguments would pass for whole.
    fn eat_end(&self, cursor: &mut Cursor, layout: &Layout) -> bool {
        let is_object = matches!(layout.syntax, Syntax::Object);
        if !is_object && layout.end.trim().is_empty() {
            return cursor.is_done();
        }
        let closed = cursor.attempt(|cursor| {
            let mut is_closed = is_object;
            for piece in layout.end.split_inclusive(['>', ')', ']', '}']) {
                if is_closed && cursor.is_done() {
                    break;
                }
                self.read_pattern(cursor, piece)?;
                is_closed = true;
            }
            Some(())
        });
        closed.is_some()
    }

    fn read_arguments(
        &self,
        cursor: &mut Cursor,
        layout: &Layout,
        tool: &Tool,
    ) -> Option<Vec<(String, Literal)>> {
        let root = &tool.parameters;
        let mut arguments = match &layout.syntax {
            Syntax::Object => match Literal::read(cursor, &layout.notation)? {
                Literal::Map(arguments) => arguments,
                _ => return None,
            },
            Syntax::Fields(fields) => {
                let is_at_end = &|cursor: &mut Cursor| self.is_at_end_of_call(cursor, layout);
                let notation = &layout.notation;
                FieldReader {
                    fields,
                    notation,
                    root,
                    is_at_end,
                }
                .read(cursor)?
            }
        };
        for (key, value) in arguments.iter_mut().filter(|_| layout.quotes_everything) {
            if let Literal::Text(written) = value {
                *value = interpret(written, member(root, key, root), root);
            }
        }
        Some(arguments)
    }
}
