//! Values as models write them: in JSON, in Python, or with a token for a quotation mark.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::cursor::Cursor;
use crate::pattern::is_word;
use crate::schema::Kind;

/// Below what `serde_json` reads, so that arguments can be sent back within a message.
const MAX_DEPTH: usize = 100;

/// Takes text in pieces, each with whether it is the template's own markup.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&str, bool);

/// A value whose numbers keep their digits.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Literal {
    Null,
    Boolean(bool),
    Number(String),
    Text(String),
    List(Vec<Literal>),
    Map(Vec<(String, Literal)>),
}

/// How values are written. All notations are read alike, but for the token.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Notation {
    #[default]
    Json,
    Python,
    /// Strings lie between two of this token and have no escapes. Keys are bare.
    Token(String),
}

impl Literal {
    pub fn read(cursor: &mut Cursor, notation: &Notation) -> Option<Self> {
        cursor.attempt(|cursor| read_value(cursor, notation, 0))
    }

    /// Gives `None` unless all of `text` is one value.
    pub fn parse(text: &str) -> Option<Self> {
        let cursor = &mut Cursor::new(text);
        Self::read(cursor, &Notation::Json).filter(|_| cursor.is_done())
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Null => Kind::Null,
            Self::Boolean(_) => Kind::Boolean,
            Self::Number(digits) if digits.contains(['.', 'e', 'E']) => Kind::Number,
            Self::Number(_) => Kind::Integer,
            Self::Text(_) => Kind::String,
            Self::List(_) => Kind::Array,
            Self::Map(_) => Kind::Object,
        }
    }

    /// JSON with no white space.
    pub fn to_json(&self) -> String {
        let mut json = String::new();
        self.write_spaced(&Notation::Json, "", &mut |text, _| json.push_str(text));
        json
    }

    /// A number that a [`Value`] cannot hold becomes the string of its digits.
    pub fn to_value(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Boolean(value) => (*value).into(),
            Self::Number(digits) => match digits.parse::<serde_json::Number>() {
                Ok(number) if !number.is_f64() || self.kind() == Kind::Number => number.into(),
                Ok(zero) if digits == "-0" => zero.into(),
                _ => digits.as_str().into(),
            },
            Self::Text(text) => text.as_str().into(),
            Self::List(items) => items.iter().map(Self::to_value).collect(),
            Self::Map(fields) => (fields.iter().map(|(key, it)| (key, it.to_value()))).collect(),
        }
    }

    pub fn write(&self, notation: &Notation, sink: Sink) {
        let is_compact = matches!(notation, Notation::Token(_));
        self.write_spaced(notation, if is_compact { "" } else { " " }, sink);
    }

    fn write_spaced(&self, notation: &Notation, space: &str, sink: Sink) {
        let separate = |index: usize, sink: Sink| {
            if index > 0 {
                sink(",", false);
                sink(space, false);
            }
        };
        match (self, notation) {
            (Self::Null, Notation::Python) => sink("None", false),
            (Self::Null, _) => sink("null", false),
            (Self::Boolean(true), Notation::Python) => sink("True", false),
            (Self::Boolean(false), Notation::Python) => sink("False", false),
            (Self::Boolean(value), _) => sink(&value.to_string(), false),
            (Self::Number(digits), _) => sink(digits, false),
            (Self::Text(text), Notation::Token(quote)) if !text.contains(quote) => {
                sink(quote, true);
                sink(text, false);
                sink(quote, true);
            }
            (Self::Text(text), _) => sink(&quoted(text), false),
            (Self::List(items), _) => {
                sink("[", false);
                for (index, item) in items.iter().enumerate() {
                    separate(index, sink);
                    item.write_spaced(notation, space, sink);
                }
                sink("]", false);
            }
            (Self::Map(fields), _) => {
                sink("{", false);
                for (index, (key, value)) in fields.iter().enumerate() {
                    separate(index, sink);
                    sink(&notation.key(key), false);
                    sink(":", false);
                    sink(space, false);
                    value.write_spaced(notation, space, sink);
                }
                sink("}", false);
            }
        }
    }
}

impl From<&Value> for Literal {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Boolean(*value),
            Value::Number(number) => Self::Number(number.to_string()),
            Value::String(text) => Self::Text(text.clone()),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(fields) => {
                Self::Map((fields.iter().map(|(key, it)| (key.clone(), it.into()))).collect())
            }
        }
    }
}

impl Notation {
    /// The key of a map as it is written.
    pub fn key(&self, key: &str) -> String {
        match self {
            Self::Token(_) if !key.is_empty() && key.chars().all(is_in_bare_key) => key.into(),
            _ => quoted(key),
        }
    }
}

pub(crate) fn is_in_bare_key(character: char) -> bool {
    is_word(character) || "-.$@".contains(character)
}

pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn read_value(cursor: &mut Cursor, notation: &Notation, depth: usize) -> Option<Literal> {
    if depth > MAX_DEPTH {
        return None;
    }
    cursor.skip_blank();
    if starts_text(cursor, notation) {
        return read_text(cursor, notation).map(Literal::Text);
    }
    let item = |cursor: &mut Cursor| read_value(cursor, notation, depth + 1);
    if cursor.eat_exactly("[") {
        return read_items(cursor, "]", item).map(Literal::List);
    }
    if cursor.eat_exactly("(") {
        return read_items(cursor, ")", item).map(Literal::List);
    }
    if cursor.eat_exactly("{") {
        let field = |cursor: &mut Cursor| {
            cursor.skip_blank();
            let key = match starts_text(cursor, notation) {
                true => read_text(cursor, notation)?,
                false => Some(cursor.take_while(is_in_bare_key))
                    .filter(|it| !it.is_empty())?
                    .into(),
            };
            cursor.expect(":")?;
            Some((key, item(cursor)?))
        };
        return read_items(cursor, "}", field).map(Literal::Map);
    }
    match cursor.take_while(|it| it.is_ascii_alphanumeric() || "+-.".contains(it)) {
        "null" | "None" => Some(Literal::Null),
        "true" | "True" => Some(Literal::Boolean(true)),
        "false" | "False" => Some(Literal::Boolean(false)),
        // A raw value is checked for its syntax only, so a number may have any size.
        word => {
            (serde_json::from_str::<&RawValue>(word).ok()).map(|_| Literal::Number(word.into()))
        }
    }
}

/// Reads items with commas between them, and perhaps after them, up to `close`.
pub(crate) fn read_items<'t, T>(
    cursor: &mut Cursor<'t>,
    close: &str,
    mut read: impl FnMut(&mut Cursor<'t>) -> Option<T>,
) -> Option<Vec<T>> {
    let mut items = Vec::new();
    while !cursor.eat(close) {
        items.push(read(cursor)?);
        if !cursor.eat(",") {
            cursor.expect(close)?;
            break;
        }
    }
    Some(items)
}

fn starts_text(cursor: &Cursor, notation: &Notation) -> bool {
    let rest = cursor.rest();
    rest.starts_with(['"', '\'']) || matches!(notation, Notation::Token(it) if rest.starts_with(it))
}

fn read_text(cursor: &mut Cursor, notation: &Notation) -> Option<String> {
    if let Notation::Token(quote) = notation
        && cursor.eat_exactly(quote)
    {
        return cursor.take_until(quote).map(String::from);
    }
    let quotes = ["\"\"\"", "'''", "\"", "'"];
    let quote = quotes.into_iter().find(|it| cursor.eat_exactly(it))?;
    let mut text = String::new();
    while !cursor.eat_exactly(quote) {
        match cursor.next_char()? {
            '\\' => read_escape(cursor, &mut text)?,
            plain => text.push(plain),
        }
    }
    Some(text)
}

fn read_escape(cursor: &mut Cursor, text: &mut String) -> Option<()> {
    let character = match cursor.next_char()? {
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'b' => '\u{8}',
        'f' => '\u{C}',
        itself @ ('"' | '\'' | '\\' | '/') => itself,
        'x' => char::from_u32(read_hex(cursor, 2)?)?,
        'U' => char::from_u32(read_hex(cursor, 8)?)?,
        'u' => {
            let mut units = vec![read_hex(cursor, 4)? as u16];
            if (0xD800..0xDC00).contains(&units[0]) && cursor.eat_exactly("\\u") {
                units.push(read_hex(cursor, 4)? as u16);
            }
            char::decode_utf16(units).next()?.ok()?
        }
        // As in Python, so that `\d` in a regular expression keeps its backslash.
        other => {
            text.push('\\');
            other
        }
    };
    text.push(character);
    Some(())
}

fn read_hex(cursor: &mut Cursor, digits: usize) -> Option<u32> {
    (0..digits).try_fold(0, |sum, _| {
        Some(sum << 4 | cursor.next_char()?.to_digit(16)?)
    })
}
