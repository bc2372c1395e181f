//! Learns the form of calls.

use serde_json::{Value, json};

use super::probe::{self, IDS, KEYS, NAMES, Prober, TEXT, VALUES};
use super::without_common_suffix;
use crate::cursor::Cursor;
use crate::layout::{Escape, Fields, Form, Layout, Syntax};
use crate::literal::{Literal, Notation};
use crate::pattern::{
    ECHO, ID, NAME, NUMBER, PLACEHOLDERS, atoms, common_prefix, common_suffix, leading_tag,
};
use crate::schema::Kind;
use crate::{Tool, Toolbox, common};

/// A number that no template writes of its own accord.
const NUMBER_PROBE: u32 = 7391;

pub(super) struct Learned {
    pub layout: Layout,
    pub variants: Vec<Form>,
    /// What the template writes between text and calls.
    pub after_text: String,
}

/// `turn` is one call from where the model starts to write, and `text_tail` is what follows text.
pub(super) fn learn(prober: &Prober, turn: &str, text_tail: &str) -> Option<Learned> {
    let turn = until_end(prober, turn, text_tail)?;
    let exact = exact(prober, turn, text_tail).filter(|it| reads_back(it, turn));
    exact.or_else(|| {
        // JSON with its keys in another order, or with the arguments as a string.
        let open = &turn[..turn.find('{')?];
        let close = &turn[turn.rfind('}')? + 1..];
        let layout = common::objects(open, close, "arguments");
        let variants = loosened(&layout).into_iter().collect();
        let after_text = String::new();
        Some(Learned {
            layout,
            variants,
            after_text,
        })
        .filter(|it| reads_back(it, turn))
    })
}

/// Takes off what ends any turn, which the model does not write or ends its answer with.
fn until_end<'t>(prober: &Prober, turn: &'t str, text_tail: &str) -> Option<&'t str> {
    let (call, tail) = turn.split_at(turn.rfind(VALUES[1])?);
    let tail = prober.until_stop(without_common_suffix(tail, text_tail));
    let tail = without_common_suffix(tail, prober.until_stop(text_tail));
    Some(&turn[..call.len() + tail.len()])
}

/// For calls that are JSON objects, the form that has only their markers.
pub(super) fn loosened(layout: &Layout) -> Option<Form> {
    let (open, _) = layout.first.split_once('{')?;
    let (_, close) = layout.end.rsplit_once('}')?;
    let open = open.trim().strip_suffix('[').unwrap_or(open).trim();
    let close = close.trim().strip_prefix(']').unwrap_or(close).trim();
    let is_fixed = !open.contains(PLACEHOLDERS) && !close.contains(PLACEHOLDERS);
    (is_fixed && !open.is_empty()).then(|| Form::Loose {
        open: open.into(),
        close: close.into(),
    })
}

fn reads_back(learned: &Learned, turn: &str) -> bool {
    let tools = Tool::new(&probe::tool(NAMES[0])).into_iter().collect();
    let own = [Form::Exact(learned.layout.clone())].into_iter();
    let forms = own.chain(learned.variants.clone()).collect();
    let toolbox = Toolbox::with_forms(learned.layout.clone(), forms, tools);
    let calls = toolbox.parse(turn).calls;
    matches!(&calls[..], [call] if call.arguments == probe::strings())
}

fn exact(prober: &Prober, turn: &str, text_tail: &str) -> Option<Learned> {
    let (key, _) = turn.split_once(KEYS[0])?;
    let (head, rest) = turn.split_at(key.len());
    let (after_key, rest) = rest[KEYS[0].len()..].split_once(VALUES[0])?;
    let (between, tail) = rest.split_once(&[KEYS[1], after_key, VALUES[1]].concat())?;
    let samples = Samples::of(prober);

    let mut layout = Layout::json("", None, "");
    if samples
        .after_key(Kind::Boolean)
        .is_some_and(|it| it.contains("True"))
    {
        layout.notation = Notation::Python;
    }
    let mut bare_fields = None;
    let span = match object_at(turn, head, after_key, &mut layout.notation) {
        Some(span) => {
            layout.quotes_everything = samples.quotes_numbers(after_key);
            span
        }
        None => {
            let mut fields = split_fields(head, after_key, between, tail);
            let start = head.len() - fields.before_key.len();
            let value_end = turn.find(VALUES[1])? + VALUES[1].len();
            let end = value_end + fields.after_value.replace(ECHO, KEYS[1]).len();
            let is_python =
                head.trim_end().ends_with('(') && after_key.trim_start().starts_with('=');
            if is_python {
                layout.quotes_everything =
                    samples.quotes_numbers(after_key) && after_key.trim() != "=";
                bare_fields = Some(fields).filter(|it| it.after_key.trim() == "=");
                fields = Fields::keywords();
                layout.notation = Notation::Python;
            } else {
                samples.refine(&mut fields, &mut layout.notation);
                fields.escape = escape(prober);
            }
            layout.syntax = Syntax::Fields(fields);
            start..end
        }
    };

    let arguments = turn.get(span.clone())?;
    let first = turn[..span.start].trim_start();
    layout.first = generalize(first, NAMES[0]);
    layout.end = generalize(&turn[span.end..], NAMES[1]);
    let two = prober.calls(2, "", &probe::strings());
    // Some templates close a list of calls only when it has several.
    let ending = two
        .as_deref()
        .and_then(|two| until_end(prober, two, text_tail)?.rsplit_once(arguments));
    if let Some((_, end)) = ending.filter(|(_, end)| end.starts_with(&layout.end)) {
        layout.end = generalize(end, NAMES[0]).replace(NAME, &ECHO.to_string());
    }
    let next = two
        .as_deref()
        .and_then(|two| Some(two.split_once(arguments)?.1.split_once(arguments)?.0));
    layout.next = next
        .map(|next| generalize(next, NAMES[1]))
        .filter(|it| it.contains(NAME));

    let with_text = prober.calls(1, TEXT, &probe::strings());
    let before_call = with_text
        .as_deref()
        .and_then(|it| it.split_once(TEXT)?.1.split_once(arguments));
    let after_text =
        before_call.and_then(|(before, _)| before.trim_end().strip_suffix(first.trim_end()));
    layout.follows_text = after_text.is_some_and(|it| it.trim().is_empty());

    let bare = bare_fields.map(|fields| Layout {
        syntax: Syntax::Fields(fields),
        ..layout.clone()
    });
    let is_plain = |text: &&str| !layout.follows_text && leading_tag(text.trim()).is_none();
    let announced = after_text.filter(is_plain).map(|marker| Layout {
        first: format!("{}{}", marker.trim_start(), layout.first),
        follows_text: true,
        ..layout.clone()
    });
    let variants = bare.into_iter().chain(announced).map(Form::Exact);
    layout.first.contains(NAME).then(|| Learned {
        variants: variants.chain(loosened(&layout)).collect(),
        layout,
        after_text: after_text.unwrap_or_default().into(),
    })
}

fn escape(prober: &Prober) -> Escape {
    match prober.calls(1, "", &json!({KEYS[0]: "<a>\n&"})) {
        Some(turn) if turn.contains("<![CDATA[<a>") => Escape::Cdata,
        Some(turn) if turn.contains("&lt;a&gt;") => Escape::Entities,
        _ => Escape::None,
    }
}

/// Where the arguments lie, if they are one value in braces.
fn object_at(
    turn: &str,
    head: &str,
    after_key: &str,
    notation: &mut Notation,
) -> Option<std::ops::Range<usize>> {
    let start = head.rfind('{')?;
    let found = match after_key.split_once(':')?.1.trim() {
        "\"" | "'" => Notation::Json,
        "" => return None,
        token => Notation::Token(token.into()),
    };
    let cursor = &mut Cursor::new(&turn[start..]);
    (Literal::read(cursor, &found)?.to_value() == probe::strings()).then(|| {
        *notation = found;
        start..start + cursor.at
    })
}

/// What lies between two fields ends the one as the last field ends, and starts the other as the
/// first field starts.
fn split_fields(head: &str, after_key: &str, between: &str, tail: &str) -> Fields {
    let between = between.replace(KEYS[0], KEYS[1]);
    let mut after_value = common_prefix(&between, tail);
    // A tag that repeats the key is the last of its field.
    if let Some(at) = after_value.find(&format!("{}>", KEYS[1])) {
        let end = at + KEYS[1].len() + 1;
        after_value = &after_value[..after_value.len() - after_value[end..].trim_start().len()];
    }
    let rest = &between[after_value.len()..];
    let before_key = common_suffix(rest, head);
    Fields {
        before_key: before_key.into(),
        after_key: after_key.into(),
        after_value: after_value.replace(KEYS[1], &ECHO.to_string()),
        separator: rest[..rest.len() - before_key.len()].into(),
        ..Fields::default()
    }
}

/// Turns rendered text into a pattern, in which `name` is the tool that is called.
fn generalize(text: &str, name: &str) -> String {
    let mut text = text.replace(name, &NAME.to_string());
    for name in NAMES {
        text = text.replace(name, &ECHO.to_string());
    }
    for id in IDS {
        // Models leave out an id that follows the arguments as often as they write it.
        text = text.replace(&format!(r#", "id": "{id}"}}"#), "}");
        text = text.replace(id, &ID.to_string());
    }
    let number = NUMBER.to_string();
    let is_position = |atom| ["0", "1", "2"].contains(&atom);
    atoms(&text)
        .map(|atom| if is_position(atom) { &number } else { atom })
        .collect()
}

/// How the template renders an argument of each type but string: all that follows its key.
struct Samples(Vec<(Kind, String)>);

impl Samples {
    fn of(prober: &Prober) -> Self {
        let values = [
            (Kind::Integer, json!(NUMBER_PROBE)),
            (Kind::Number, json!(0.5)),
            (Kind::Boolean, json!(true)),
            (Kind::Array, json!([1])),
            (Kind::Object, json!({"a": 1})),
            (Kind::Null, Value::Null),
        ];
        let render = |(kind, value)| {
            let turn = prober.calls(1, "", &json!({KEYS[0]: value}))?;
            Some((kind, turn.split_once(KEYS[0])?.1.into()))
        };
        Self(values.into_iter().filter_map(render).collect())
    }

    fn after_key(&self, kind: Kind) -> Option<&str> {
        let sample = self.0.iter().find(|(it, _)| *it == kind);
        sample.map(|(_, text)| text.as_str())
    }

    fn before_number(&self) -> Option<&str> {
        let (before, _) = self
            .after_key(Kind::Integer)?
            .split_once(&NUMBER_PROBE.to_string())?;
        Some(before)
    }

    fn quotes_numbers(&self, after_key: &str) -> bool {
        self.before_number() == Some(after_key)
    }

    /// Tells the quotation marks of strings, and the names of types, from the fixed text.
    fn refine(&self, fields: &mut Fields, notation: &mut Notation) {
        let Some(before_number) = self.before_number().filter(|it| *it != fields.after_key) else {
            return;
        };
        if let Some(quote) = fields.after_key.strip_prefix(before_number)
            && let Some(after_value) = fields.after_value.strip_prefix(quote)
        {
            if !["\"", "'"].contains(&quote) {
                *notation = Notation::Token(quote.into());
            }
            fields.after_value = after_value.into();
            fields.after_key = before_number.into();
            fields.quotes_strings = true;
            return;
        }
        let visible = fields.after_key.trim_end();
        let Some(last) = visible.chars().next_back() else {
            return;
        };
        let earlier = visible.matches(last).count() - 1;
        for (kind, sample) in &self.0 {
            if let Some((at, _)) = sample.match_indices(last).nth(earlier) {
                let padding = &fields.after_key[visible.len()..];
                fields
                    .typed
                    .push((*kind, format!("{}{last}{padding}", &sample[..at])));
            }
        }
    }
}
