//! The description of a form of calls.

use crate::literal::{Literal, Notation, Sink};
use crate::pattern::{ECHO, ID, NAME, NUMBER, PLACEHOLDERS, lead, leading_tag};
use crate::schema::Kind;

/// Shorter text, such as `[`, occurs too often in prose to announce a call.
const SHORTEST_MARKER: usize = 3;

#[derive(Clone, Debug)]
pub(crate) enum Form {
    Exact(Layout),
    /// Calls as JSON objects or in Python, alone or in a list, after a marker.
    Loose {
        open: String,
        close: String,
    },
}

/// The [patterns](crate::pattern) around the arguments of a turn's calls.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// All before the first call's arguments.
    pub first: String,
    /// All between the arguments of two calls, if a turn can hold several.
    pub next: Option<String>,
    /// All after the last call's arguments.
    pub end: String,
    pub syntax: Syntax,
    pub notation: Notation,
    /// Whether even numbers are in quotation marks, so that only the schema tells their type.
    pub quotes_everything: bool,
    /// Whether calls follow text with nothing but white space between.
    pub follows_text: bool,
}

/// How a call's arguments are written.
#[derive(Clone, Debug)]
pub(crate) enum Syntax {
    /// As one value in braces.
    Object,
    /// One by one: as tags, or as Python's keyword arguments.
    Fields(Fields),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Fields {
    pub before_key: String,
    pub after_key: String,
    /// What replaces `after_key` for values other than strings, in forms that state the type.
    pub typed: Vec<(Kind, String)>,
    pub after_value: String,
    pub separator: String,
    /// Whether strings have quotation marks. Otherwise a value runs up to `after_value`.
    pub quotes_strings: bool,
    pub escape: Escape,
}

/// How a string without quotation marks is kept from looking like markup.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Escape {
    #[default]
    None,
    Cdata,
    Entities,
}

impl Escape {
    pub fn undo(self, written: &str) -> String {
        // The ampersand comes last, so that what it gives is not read again.
        const ENTITIES: [(&str, &str); 9] = [
            ("&lt;", "<"),
            ("&gt;", ">"),
            ("&quot;", "\""),
            ("&#34;", "\""),
            ("&apos;", "'"),
            ("&#39;", "'"),
            ("&#x27;", "'"),
            ("&#x2f;", "/"),
            ("&amp;", "&"),
        ];
        match self {
            Self::None => written.into(),
            Self::Cdata => {
                let inner = written
                    .strip_prefix("<![CDATA[")
                    .and_then(|it| it.strip_suffix("]]>"));
                inner.unwrap_or(written).into()
            }
            Self::Entities => (ENTITIES.iter()).fold(written.into(), |text, (entity, plain)| {
                text.replace(entity, plain)
            }),
        }
    }
}

impl Fields {
    pub fn keywords() -> Self {
        Self {
            after_key: "=".into(),
            separator: ", ".into(),
            quotes_strings: true,
            ..Self::default()
        }
    }

    pub fn after_key_for(&self, kind: Kind) -> &str {
        let typed = self.typed.iter().find(|(it, _)| *it == kind);
        typed.map_or(&self.after_key, |(_, text)| text)
    }
}

/// A call that is written back into a conversation.
pub(crate) struct PastCall<'a> {
    pub id: &'a str,
    pub name: &'a str,
    pub arguments: Literal,
}

impl Layout {
    /// A form whose arguments are a JSON object.
    pub fn json(first: &str, next: Option<&str>, end: &str) -> Self {
        Self {
            first: first.into(),
            next: next.map(String::from),
            end: end.into(),
            syntax: Syntax::Object,
            notation: Notation::Json,
            quotes_everything: false,
            follows_text: false,
        }
    }

    /// The tag that announces calls.
    pub fn tag(&self) -> Option<&str> {
        leading_tag(self.first.trim_start())
    }

    /// The least text that shows a call of the tool `name` to have begun.
    pub fn trigger(&self, name: &str) -> String {
        let first = self.first.trim_start();
        let lead = lead(first);
        let word = lead.split(char::is_whitespace).next().unwrap_or_default();
        match (self.tag(), first[lead.len()..].strip_prefix(NAME)) {
            (Some(tag), _) => tag.into(),
            (None, Some(after)) if word.len() < SHORTEST_MARKER => {
                let bracket = after.get(..1).filter(|it| "({\"".contains(it));
                format!("{lead}{name}{}", bracket.unwrap_or_default())
            }
            (None, _) => word.into(),
        }
    }

    pub fn write(&self, calls: &[PastCall], sink: Sink) {
        for (index, call) in calls.iter().enumerate() {
            let previous = index.checked_sub(1).map(|it| calls[it].name);
            match (previous, &self.next) {
                (None, _) => fill(self.first.trim_start(), call, index, "", sink),
                (Some(previous), Some(next)) => fill(next, call, index, previous, sink),
                (Some(previous), None) => {
                    fill(&self.end, call, index, previous, sink);
                    sink("\n", false);
                    fill(self.first.trim_start(), call, index, "", sink);
                }
            }
            self.write_arguments(call, sink);
        }
        if let Some(last) = calls.last() {
            fill(&self.end, last, calls.len() - 1, last.name, sink);
        }
    }

    pub fn write_example(&self, name: &str, sink: Sink) {
        let call = PastCall {
            id: "ID",
            name,
            arguments: Literal::Map(vec![("KEY".into(), Literal::Text("VALUE".into()))]),
        };
        self.write(&[call], sink);
    }

    fn write_arguments(&self, call: &PastCall, sink: Sink) {
        let (fields, arguments) = match (&self.syntax, &call.arguments) {
            (Syntax::Fields(fields), Literal::Map(arguments)) => (fields, arguments),
            // A client may send back arguments that are no JSON at all.
            (_, Literal::Text(text)) => return sink(text, false),
            (_, arguments) => return arguments.write(&self.notation, sink),
        };
        for (index, (key, value)) in arguments.iter().enumerate() {
            if index > 0 {
                sink(&fields.separator, true);
            }
            sink(&fields.before_key, true);
            sink(key, false);
            sink(fields.after_key_for(value.kind()), true);
            match value {
                Literal::Text(text) if !fields.quotes_strings => sink(text, false),
                value => value.write(&self.notation, sink),
            }
            fill(&fields.after_value, call, index, key, sink);
        }
    }
}

fn fill(pattern: &str, call: &PastCall, index: usize, echo: &str, sink: Sink) {
    for piece in pattern.split_inclusive(PLACEHOLDERS) {
        sink(lead(piece), true);
        match piece.chars().next_back() {
            Some(NAME) => sink(call.name, false),
            Some(ID) => sink(call.id, false),
            Some(NUMBER) => sink(&index.to_string(), false),
            Some(ECHO) => sink(echo, false),
            _ => {}
        }
    }
}
