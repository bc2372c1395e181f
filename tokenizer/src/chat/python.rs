//! Python's behaviour, where minijinja's would give another prompt.

use std::sync::LazyLock;

use minijinja::value::{Kwargs, ValueKind, from_args};
use minijinja::{Error, Value};
use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind};

use super::budget::{Budget, ITEM, failure};
use super::shield::STAND_INS;
use super::variables::ExactNumber;

/// `str()` of each value, joined.
pub(super) fn show(budget: &Budget, values: &[Value]) -> Result<Value, Error> {
    let mut writer = Writer::new(budget, Notation::Repr);
    for value in values {
        match value.as_str() {
            Some(text) => writer.push(text)?,
            None if value.is_undefined() => {}
            None => budget.hold(value).and_then(|_| writer.value(value, 0))?,
        }
    }
    Ok(writer.text.into())
}

/// `json.dumps`, with the defaults of the `tojson` filter in `transformers`.
pub(super) fn tojson(budget: &Budget, arguments: &[Value]) -> Result<Value, Error> {
    let (value, ascii, options): (&Value, Option<Value>, Kwargs) = from_args(arguments)?;
    let is_on = |option: Option<Value>| option.is_some_and(|option| option.is_true());
    let ensure_ascii = is_on(ascii.or(options.get("ensure_ascii")?));
    let mut writer = Writer::new(budget, Notation::Json { ensure_ascii });
    writer.sort_keys = is_on(options.get("sort_keys")?);
    writer.indent = options.get("indent")?;
    if writer.indent.is_some() {
        writer.comma = ",".into();
    }
    if let Some(separators) = options.get::<Option<Value>>("separators")? {
        writer.comma = separators.get_item_by_index(0)?.to_string();
        writer.colon = separators.get_item_by_index(1)?.to_string();
    }
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text.into())
}

#[derive(Clone, Copy, PartialEq)]
enum Notation {
    Repr,
    Json { ensure_ascii: bool },
}

/// Writes values whose depth the budget has checked.
struct Writer<'a> {
    budget: &'a Budget,
    text: String,
    notation: Notation,
    sort_keys: bool,
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl<'a> Writer<'a> {
    fn new(budget: &'a Budget, notation: Notation) -> Self {
        let (comma, colon) = (", ".into(), ": ".into());
        Self {
            budget,
            text: String::new(),
            notation,
            sort_keys: false,
            indent: None,
            comma,
            colon,
        }
    }

    fn push(&mut self, text: &str) -> Result<(), Error> {
        self.budget.pay(text.len())?;
        self.text.push_str(text);
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match (value.kind(), self.notation) {
            (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, _) => {
                self.container(value, depth)
            }
            _ if value.downcast_object_ref::<ExactNumber>().is_some() => {
                self.push(&value.to_string())
            }
            (ValueKind::Number, _) if !value.is_integer() => {
                self.push(&float(value.clone().try_into()?))
            }
            (ValueKind::String, Notation::Repr) => {
                self.push(&quote(value.as_str().unwrap_or_default()))
            }
            (ValueKind::Number, _) | (_, Notation::Repr) => self.push(&value.to_string()),
            (ValueKind::String, Notation::Json { ensure_ascii }) => {
                self.push(&json_string(value.to_string(), ensure_ascii))
            }
            (ValueKind::None, _) => self.push("null"),
            (ValueKind::Bool, _) => self.push(if value.is_true() { "true" } else { "false" }),
            (kind, _) => Err(failure(format!(
                "a value of type {kind} cannot be written as JSON"
            ))),
        }
    }

    fn container(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<_> = container.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort_by_cached_key(Value::to_string);
        }
        self.push(if is_map { "{" } else { "[" })?;
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.push(&self.comma.clone())?;
            }
            self.new_line(depth + 1)?;
            if is_map && self.notation != Notation::Repr && item.as_str().is_none() {
                self.value(
                    &item
                        .to_string()
                        .to_lowercase()
                        .replace("none", "null")
                        .into(),
                    depth,
                )?;
            } else {
                self.value(item, depth + 1)?;
            }
            if is_map {
                self.push(&self.colon.clone())?;
                self.value(&container.get_item(item)?, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.push(if is_map { "}" } else { "]" })
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = self.indent {
            self.budget.pay_each(depth, indent)?;
            self.text.push('\n');
            self.text.extend(std::iter::repeat_n(' ', depth * indent));
        }
        Ok(())
    }
}

/// Python switches to an exponent where Rust does, but gives it a sign and two digits.
pub(super) fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn json_string(text: String, ensure_ascii: bool) -> String {
    let quoted = serde_json::Value::String(text).to_string();
    if !ensure_ascii {
        return quoted;
    }
    let mut escaped = String::new();
    for character in quoted.chars() {
        // An escaped stand-in could not be turned back into the character that it hides.
        if character < '\x7F' || STAND_INS.contains(&character) {
            escaped.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            escaped += &format!("\\u{unit:04x}");
        }
    }
    escaped
}

/// What Python calls unprintable, but for the private-use plane in which a shield's stand-ins lie.
static UNPRINTABLE: LazyLock<ClassUnicode> = LazyLock::new(|| {
    let class = regex_syntax::parse(r"[[\p{C}\p{Z}]--[ \x{100000}-\x{10FFFF}]]");
    match class.map(Hir::into_kind) {
        Ok(HirKind::Class(Class::Unicode(class))) => class,
        _ => unreachable!("the pattern is a Unicode class"),
    }
});

/// `repr()` of a string.
fn quote(text: &str) -> String {
    let mark = if text.contains('\'') && !text.contains('"') {
        '"'
    } else {
        '\''
    };
    let mut quoted = String::from(mark);
    for character in text.chars() {
        let ranges = UNPRINTABLE.ranges();
        let next = ranges.get(ranges.partition_point(|range| range.end() < character));
        let hidden = next.is_some_and(|range| range.start() <= character);
        match character {
            '\\' | '\n' | '\r' | '\t' => quoted.extend(character.escape_default()),
            _ if character == mark => quoted.extend(['\\', mark]),
            ..='\u{FF}' if hidden => quoted += &format!("\\x{:02x}", u32::from(character)),
            ..='\u{FFFF}' if hidden => quoted += &format!("\\u{:04x}", u32::from(character)),
            _ if hidden => quoted += &format!("\\U{:08x}", u32::from(character)),
            _ => quoted.push(character),
        }
    }
    quoted.push(mark);
    quoted
}

/// `str.strip`, or one side of it.
pub(super) fn strip(
    budget: &Budget,
    arguments: &[Value],
    left: bool,
    right: bool,
) -> Result<Value, Error> {
    let (value, characters): (Value, Option<&str>) = from_args(arguments)?;
    let value = show(budget, &[value])?;
    let mut text = value.as_str().unwrap_or_default();
    budget.pay_each(text.len(), characters.map_or(0, str::len) / 16)?;
    let unwanted = |character: char| match characters {
        Some(characters) => characters.contains(character),
        // Python counts the four ASCII separators as white space.
        None => character.is_whitespace() || ('\x1C'..='\x1F').contains(&character),
    };
    if left {
        text = text.trim_start_matches(unwanted);
    }
    if right {
        text = text.trim_end_matches(unwanted);
    }
    Ok(text.into())
}

/// `value[start:stop:step]`
pub(super) fn slice(budget: &Budget, operands: &[Value]) -> Result<Value, Error> {
    let (value, start, stop, step): (&Value, Option<i64>, Option<i64>, Option<i64>) =
        from_args(operands)?;
    let indices = |length: usize| {
        let (length, step) = (length as i64, step.unwrap_or(1));
        let (low, high) = if step < 0 {
            (-1, length - 1)
        } else {
            (0, length)
        };
        let place = |index: i64| (if index < 0 { index + length } else { index }).clamp(low, high);
        let (first, last) = if step < 0 { (high, low) } else { (low, high) };
        range(start.map_or(first, place), stop.map_or(last, place), step)
    };
    if let Some(text) = value.as_str() {
        budget.pay_each(text.len(), 2)?;
        let characters: Vec<char> = text.chars().collect();
        return Ok(indices(characters.len())?
            .map(|at| characters[at as usize])
            .collect::<String>()
            .into());
    }
    if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
        return Err(failure(format!(
            "a value of type {} cannot be sliced",
            value.kind()
        )));
    }
    let items: Vec<Value> = value.try_iter()?.collect();
    budget.pay_each(items.len(), ITEM)?;
    Ok(indices(items.len())?
        .map(|at| items[at as usize].clone())
        .collect())
}

pub(super) fn range(start: i64, stop: i64, step: i64) -> Result<impl Iterator<Item = i64>, Error> {
    if step == 0 {
        return Err(failure("a step cannot be zero"));
    }
    let all = std::iter::successors(Some(start), move |at| at.checked_add(step));
    Ok(all.take_while(move |&at| if step < 0 { at > stop } else { at < stop }))
}
