//! Writes the grammar of an answer with tools, in the dialect of Lark that `llguidance` reads.

mod arguments;

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::Value;

use crate::layout::Layout;
use crate::literal::quoted;
use crate::pattern::{ECHO, ID, NAME, NUMBER, PLACEHOLDERS, atoms, is_word};
use crate::{Error, Markers, Tool, Toolbox};

/// What a grammar needs of the constraint engine and the vocabulary.
pub trait Engine {
    /// The body of a rule for JSON on one line that is valid under `schema`. Unless it is `strict`,
    /// what cannot be enforced is left out and not refused.
    fn json(&self, schema: &Value, strict: bool) -> Result<String, String>;

    /// The id of the special token with this spelling, which no other tokens can spell.
    fn special_token(&self, text: &str) -> Option<u32>;
}

impl Markers {
    /// The grammar of an answer without tools, whose text matches the rule `text`.
    pub fn grammar(&self, text: &str, engine: &dyn Engine) -> String {
        let layout = Layout::json("", None, "");
        let mut rules = Rules::new(engine, &layout);
        let joint = rules.optional(&self.joint);
        let open = rules.optional(&self.text_open);
        format!("start: {joint} {open} text\ntext: {text}\n")
    }
}

impl Toolbox {
    /// A grammar in which every call is one of a tool, in the model's form and valid for its schema.
    ///
    /// Unless a call is [forced](Self::forced), the answer may be text instead. That matches the
    /// rule `text` if there is one, and otherwise it is free and may lead up to the calls.
    pub fn grammar(&self, text: Option<&str>, engine: &dyn Engine) -> Result<String, Error> {
        let mut rules = Rules::new(engine, &self.layout);
        if self.layout.end.contains(ECHO) {
            rules.any_name = rules.choice(self.tools.iter().map(|it| spelled(&it.name)).collect());
        }
        let is_free = text.is_none() && !self.forced;
        // Llama's templates show a bare call, and its models often announce it.
        let python_tag = engine.special_token("<|python_tag|>");
        let python_tag = python_tag.filter(|_| self.layout.tag().is_none());
        let mut firsts = Vec::new();
        let mut nexts = Vec::new();
        for tool in &self.tools {
            let arguments = rules
                .arguments(tool)
                .map_err(|cause| Error::Unenforceable {
                    tool: tool.name.clone(),
                    cause,
                })?;
            let whole = rules.pattern(self.layout.first.trim_start(), &tool.name);
            let mut first = match is_free {
                true => rules.first_after_text(tool),
                false => whole.clone(),
            };
            if let Some(id) = python_tag {
                first = format!("({first} | <[{id}]> {whole})");
            }
            firsts.push(format!("{first} {arguments}"));
            if let Some(next) = self.layout.next.as_ref().filter(|_| self.parallel) {
                nexts.push(format!("{} {arguments}", rules.pattern(next, &tool.name)));
            }
        }
        let mut calls = rules.choice(firsts);
        if !nexts.is_empty() {
            calls += &format!(" {}*", rules.choice(nexts));
        }
        calls += &format!(" {}", rules.pattern(&self.layout.end, ""));
        // A line end before the stop token must not commit the model to another call.
        if self.parallel {
            calls += &format!(" {BLANK}");
        }

        let joint = rules.optional(&self.markers.joint);
        let start = match text.filter(|_| !self.forced) {
            _ if is_free => format!("{}* ({calls})?", rules.free_text(&self.markers.fillers)),
            Some(text) => {
                let open = rules.optional(&self.markers.text_open);
                format!(
                    "{joint} ({open} {} | {BLANK} {calls})",
                    rules.rule("", text.into())
                )
            }
            None => format!("{joint} {BLANK} {calls}"),
        };
        Ok(format!("start: {start}\nTEXT: /(?s:.+)/\n{}", rules.source))
    }
}

/// What models write around their calls.
const BLANK: &str = r#"(" " | "\n" "\n"?)?"#;
const ID_CHARACTER: &str = "/[a-zA-Z0-9_]/";

/// A piece of fixed text.
enum Piece {
    Plain(String),
    Special(u32),
}

struct Rules<'a> {
    engine: &'a dyn Engine,
    layout: &'a Layout,
    source: String,
    /// The name of each rule, by its attributes and body.
    names: HashMap<String, String>,
    /// How many schemas have been spelled out.
    steps: usize,
    /// The rule for the name in a closing tag.
    any_name: String,
}

impl<'a> Rules<'a> {
    fn new(engine: &'a dyn Engine, layout: &'a Layout) -> Self {
        Self {
            engine,
            layout,
            source: String::new(),
            names: HashMap::new(),
            steps: 0,
            any_name: String::new(),
        }
    }

    /// Defines a rule, unless there is one like it, and gives its name.
    fn rule(&mut self, attributes: &str, body: String) -> String {
        let count = self.names.len();
        let body = if body.trim().is_empty() {
            "\"\"".into()
        } else {
            body
        };
        let name = self.names.entry(format!("{attributes}: {body}"));
        let name = name.or_insert_with_key(|definition| {
            let _ = writeln!(self.source, "r{count}{definition}");
            format!("r{count}")
        });
        name.clone()
    }

    fn choice(&mut self, choices: Vec<String>) -> String {
        self.rule("", choices.join(" | "))
    }

    fn optional(&mut self, text: &str) -> String {
        match text {
            "" => String::new(),
            _ => format!("({})?", self.exactly(text)),
        }
    }

    fn pieces(&self, text: &str) -> Vec<Piece> {
        let mut pieces = Vec::new();
        let mut rest = text;
        while let Some(atom) = atoms(rest).next() {
            // A token may span atoms, as `]<]minimax[>[` does.
            let ends = atoms(rest).take(8).scan(0, |end, atom| {
                *end += atom.len();
                Some(*end)
            });
            let specials =
                ends.filter_map(|end| Some((end, self.engine.special_token(&rest[..end])?)));
            match (specials.last(), pieces.last_mut()) {
                (Some((len, id)), _) => {
                    pieces.push(Piece::Special(id));
                    rest = &rest[len..];
                    continue;
                }
                (None, Some(Piece::Plain(plain))) => plain.push_str(atom),
                (None, _) => pieces.push(Piece::Plain(atom.into())),
            }
            rest = &rest[atom.len()..];
        }
        pieces
    }

    /// The template's text as it stands.
    fn exactly(&self, text: &str) -> String {
        let piece = |piece| match piece {
            Piece::Plain(text) => spelled(&text),
            Piece::Special(id) => format!("<[{id}]>"),
        };
        self.pieces(text)
            .into_iter()
            .map(piece)
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// A pattern for the tool `name`, in which the model may shorten white space.
    fn pattern(&self, pattern: &str, name: &str) -> String {
        let mut parts = Vec::new();
        let mut rest = pattern;
        while let Some(first) = rest.chars().next() {
            let ends_part = |it: char| {
                it.is_whitespace() != first.is_whitespace() || PLACEHOLDERS.contains(&it)
            };
            let len = rest
                .find(ends_part)
                .unwrap_or(rest.len())
                .max(first.len_utf8());
            let part;
            (part, rest) = rest.split_at(len);
            let follows_name = pattern[..pattern.len() - rest.len() - len].ends_with(NAME);
            let parts_words = rest.starts_with(is_word) || follows_name && rest.is_empty();
            parts.push(match first {
                NAME => spelled(name),
                ID => format!("{ID_CHARACTER}{{1,64}}"),
                ECHO => self.any_name.clone(),
                NUMBER => "/[0-9]/{1,3}".into(),
                // White space may be all that parts two words.
                _ if first.is_whitespace() && (part == " " || parts_words) => spelled(part),
                _ if first.is_whitespace() => format!("({} | \"\\n\")?", spelled(part)),
                _ => self.exactly(part),
            });
        }
        parts.join(" ")
    }

    /// Free text ends at the first trigger, from where on the call must be whole.
    fn first_after_text(&mut self, tool: &Tool) -> String {
        let first = self.layout.first.trim_start();
        let trigger = self.layout.trigger(&tool.name);
        let named = first.replacen(NAME, &tool.name, 1);
        let rest = first
            .strip_prefix(&trigger)
            .or_else(|| named.strip_prefix(&trigger));
        let (Some(rest), [Piece::Plain(_)]) = (rest, &self.pieces(&trigger)[..]) else {
            return self.pattern(first, &tool.name);
        };
        let is_anywhere = self.layout.follows_text || self.layout.tag().is_some();
        let before = if is_anywhere { "(?s:.*)" } else { r"\s*" };
        let head = self.rule("[lazy]", format!("/{before}/ {}", quoted(&trigger)));
        format!("{head} {}", self.pattern(rest, &tool.name))
    }

    /// Any text, or one of the markers that no text can spell.
    fn free_text(&mut self, fillers: &[String]) -> String {
        let starts_special = |it: &&String| matches!(self.pieces(it)[..], [Piece::Special(_), ..]);
        let fillers = fillers
            .iter()
            .filter(starts_special)
            .map(|it| self.exactly(it));
        self.choice(fillers.chain(["TEXT".into()]).collect())
    }
}

/// Each character is a lexeme of its own. The lexer is greedy and never goes back, so longer ones
/// that start alike would rule each other out.
fn spelled(text: &str) -> String {
    let characters = text.chars().map(|it| quoted(it.encode_utf8(&mut [0; 4])));
    characters.collect::<Vec<_>>().join(" ")
}
