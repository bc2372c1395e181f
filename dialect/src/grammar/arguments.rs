//! The rules for a call's arguments.
//!
//! The engine knows only JSON. So other syntaxes are spelled out here as far as a schema is plain,
//! and any value with further conditions is written as JSON, which every form reads too.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{ID_CHARACTER, Piece, Rules, spelled};
use crate::Tool;
use crate::layout::{Fields, Syntax};
use crate::literal::{Literal, Notation, quoted};
use crate::pattern::ECHO;
use crate::schema::{Kind, is_patterned, kinds, listed, referent};

/// Below this, values are JSON, which also ends a schema that refers to itself.
const MAX_DEPTH: usize = 4;
const MAX_STEPS: usize = 10_000;
const LARGE_BYTES: usize = 1 << 20;
const ANNOTATIONS: [&str; 13] = [
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "nullable",
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
];
const OBJECT_KEYWORDS: [&str; 4] = ["type", "properties", "required", "additionalProperties"];
const TEXT_KEYWORDS: [&str; 3] = ["type", "minLength", "maxLength"];

type Rule = Result<String, String>;

/// The first keyword of `schema` that restricts values and is not among `known`.
fn other_keyword<'s>(schema: &'s Value, known: &[&str]) -> Option<&'s str> {
    let mut keywords = schema.as_object()?.keys().map(String::as_str);
    keywords.find(|it| !known.contains(it) && !ANNOTATIONS.contains(it) && !it.starts_with("x-"))
}

fn has_only(schema: &Value, known: &[&str]) -> bool {
    schema.is_object() && other_keyword(schema, known).is_none()
}

/// The schemas of which `schema` allows any one, if it says nothing else.
fn alternatives(schema: &Value, root: &Value) -> Option<Vec<Value>> {
    if let Some(referent) = referent(schema, root).filter(|_| has_only(schema, &["$ref"])) {
        return Some(vec![referent.clone()]);
    }
    if let Some(types) = schema["type"].as_array().filter(|it| !it.is_empty()) {
        let of_type = |kind: &Value| {
            let mut schema = schema.clone();
            schema["type"] = kind.clone();
            schema
        };
        return (schema.get("enum").is_none() && types.len() <= 7)
            .then(|| types.iter().map(of_type).collect());
    }
    let branches = schema["anyOf"].as_array().filter(|it| !it.is_empty());
    branches.filter(|_| has_only(schema, &["anyOf"])).cloned()
}

/// The values that `schema` lists, if it says nothing else.
fn constants(schema: &Value) -> Option<Vec<Literal>> {
    let values = match (schema["enum"].as_array(), schema.get("const")) {
        (Some(values), None) => &values[..],
        (None, Some(value)) => std::slice::from_ref(value),
        _ => return None,
    };
    let types = kinds(&json!({"type": schema["type"]}), &Value::Null);
    let values = values.iter().map(Literal::from);
    let values: Vec<_> = values
        .filter(|it| types.is_empty() || types.contains(&it.kind()))
        .collect();
    (has_only(schema, &["type", "enum", "const"]) && !values.is_empty()).then_some(values)
}

/// Each property with whether it is required. As for JSON, no others are written.
fn properties(schema: &Value) -> Vec<(&str, &Value, bool)> {
    let required: BTreeSet<_> = listed(&schema["required"])
        .iter()
        .filter_map(Value::as_str)
        .collect();
    let described = schema["properties"].as_object().into_iter().flatten();
    let described = described.filter(|(_, schema)| *schema != false);
    let described =
        described.map(|(key, schema)| (key.as_str(), schema, required.contains(key.as_str())));
    let others = required
        .iter()
        .filter(|key| schema["properties"].get(key).is_none());
    let rest = schema
        .get("additionalProperties")
        .unwrap_or(&Value::Bool(true));
    described
        .chain(others.map(|&key| (key, rest, true)))
        .collect()
}

impl Rules<'_> {
    pub(super) fn arguments(&mut self, tool: &Tool) -> Rule {
        let layout = self.layout;
        let schema = &tool.parameters;
        let fields = match &layout.syntax {
            Syntax::Object if layout.notation == Notation::Json => return self.json(schema, tool),
            Syntax::Object => return self.value(schema, tool, 0),
            Syntax::Fields(fields) => fields,
        };
        if let Some(keyword) = other_keyword(schema, &OBJECT_KEYWORDS).filter(|_| tool.strict) {
            return Err(format!(
                "`{keyword}` cannot be enforced on the parameters as a whole, as this model writes them one by one"
            ));
        }
        let separator = self.pattern(&fields.separator, "");
        let before_key = self.exactly(&fields.before_key);
        let rest = schema
            .get("additionalProperties")
            .unwrap_or(&Value::Bool(true));
        if schema.get("properties").is_none() && schema.get("required").is_none() && *rest != false
        {
            let value = self.field(fields, None, rest, tool, 0)?;
            let field = self.rule("", format!("{before_key} {}{{1,64}} {value}", ID_CHARACTER));
            return Ok(format!("({field} ({separator} {field})*)?"));
        }
        let mut members = Vec::new();
        for (key, schema, is_required) in properties(schema) {
            let value = self.field(fields, Some(key), schema, tool, 0)?;
            members.push((
                format!("{before_key} {} {value}", spelled(key)),
                is_required,
            ));
        }
        Ok(self.in_order(members, &separator))
    }

    /// Members in their order, with `separator` between those that are written.
    fn in_order(&mut self, members: Vec<(String, bool)>, separator: &str) -> String {
        let mut as_first = self.rule("", String::new());
        let mut as_later = as_first.clone();
        for (member, is_required) in members.into_iter().rev() {
            let member = self.rule("", member);
            let mut first = format!("{member} {as_later}");
            let mut later = format!("{separator} {first}");
            if !is_required {
                first += &format!(" | {as_first}");
                later += &format!(" | {as_later}");
            }
            as_first = self.rule("", first);
            as_later = self.rule("", later);
        }
        as_first
    }

    /// All of a field that follows its key.
    fn field(
        &mut self,
        fields: &Fields,
        key: Option<&str>,
        schema: &Value,
        tool: &Tool,
        depth: usize,
    ) -> Rule {
        let is_bare = !fields.quotes_strings;
        let branches =
            alternatives(schema, &tool.parameters).filter(|_| is_bare && depth < MAX_DEPTH);
        if let Some(branches) = branches.filter(|_| !self.is_large()) {
            let branches = branches
                .iter()
                .map(|it| self.field(fields, key, it, tool, depth + 1));
            let branches = branches.collect::<Result<_, _>>()?;
            return Ok(self.choice(branches));
        }
        let after_value = match (key, fields.after_value.contains(ECHO)) {
            (None, true) => return Err("parameters that have no names cannot be enforced".into()),
            _ => (fields.after_value).replace(ECHO, key.unwrap_or_default()),
        };
        let enclose = |rules: &Self, kind, value: &str| {
            let after_key = rules.exactly(fields.after_key_for(kind));
            format!("{after_key} {value} {}", rules.exactly(&after_value))
        };
        if let Some(values) = constants(schema).filter(|_| is_bare) {
            let constant = |value: &Literal| match value {
                Literal::Text(text) => enclose(self, Kind::String, &spelled(text)),
                other => enclose(self, other.kind(), &self.constant(other)),
            };
            return Ok(self.choice(values.iter().map(constant).collect()));
        }
        let kinds = kinds(schema, &tool.parameters);
        let is_text = kinds.is_empty() || kinds.iter().all(|it| *it == Kind::String);
        if is_bare && is_text && !(tool.strict && is_patterned(schema)) {
            if let Some(keyword) = other_keyword(schema, &TEXT_KEYWORDS).filter(|_| tool.strict) {
                return Err(format!(
                    "`{keyword}` cannot be enforced on a string that this model writes without quotation marks"
                ));
            }
            let text = self.text_until(schema, &after_value);
            return Ok(format!("{} {text}", self.exactly(&fields.after_key)));
        }
        let value = self.value(schema, tool, 1)?;
        // A form that states types reads JSON wherever the type is not a string.
        let kind = kinds.into_iter().find(|it| *it != Kind::String);
        Ok(enclose(self, kind.unwrap_or(Kind::Object), &value))
    }

    /// A string without escapes, and the `end` that follows it.
    fn text_until(&mut self, schema: &Value, end: &str) -> String {
        let bound = |keyword| schema[keyword].as_u64().map(|it| it.to_string());
        let least = bound("minLength").unwrap_or("0".into());
        let count = match bound("maxLength") {
            None if least == "0" => "*".into(),
            most => format!("{{{least},{}}}", most.unwrap_or_default()),
        };
        let text = format!("/(?s:.{count})/");
        match &self.pieces(end)[..] {
            [] => self.rule("", format!(r"/[^\n,;|&)\]}}<]{count}/")),
            [Piece::Special(_), ..] => format!("{} {}", self.rule("", text), self.exactly(end)),
            [Piece::Plain(plain), others @ ..] => {
                let is_padding = plain.trim().is_empty() && !others.is_empty();
                let attributes = if is_padding { "" } else { "[lazy]" };
                // A lazy rule makes one lexeme of its parts, and a greedy one needs a regex for it.
                let body = match is_padding {
                    true => format!("/(?s:.{count}){}/", plain.escape_default()),
                    false => format!("{text} {}", quoted(plain)),
                };
                format!(
                    "{} {}",
                    self.rule(attributes, body),
                    self.exactly(&end[plain.len()..])
                )
            }
        }
    }

    /// A value in the form's notation.
    fn value(&mut self, schema: &Value, tool: &Tool, depth: usize) -> Rule {
        let notation = &self.layout.notation;
        if *notation == Notation::Json || depth > MAX_DEPTH || self.is_large() {
            return self.json(schema, tool);
        }
        if let Some(branches) = alternatives(schema, &tool.parameters) {
            let branches = branches.iter().map(|it| self.value(it, tool, depth + 1));
            let branches = branches.collect::<Result<_, _>>()?;
            return Ok(self.choice(branches));
        }
        if let Some(values) = constants(schema) {
            return Ok(self.choice(values.iter().map(|it| self.constant(it)).collect()));
        }
        let is_plain = |known: &[&str]| has_only(schema, known) || !tool.strict;
        let comma = r#""," " "?"#;
        let choices = match (Kind::named(&schema["type"]), notation) {
            (Some(Kind::Null), _) if is_plain(&["type"]) => vec![self.constant(&Literal::Null)],
            (Some(Kind::Boolean), _) if is_plain(&["type"]) => [true, false]
                .map(|it| self.constant(&Literal::Boolean(it)))
                .into(),
            (Some(Kind::String), Notation::Token(quote)) if is_plain(&TEXT_KEYWORDS) => {
                vec![format!(
                    "{} {}",
                    self.exactly(quote),
                    self.text_until(schema, quote)
                )]
            }
            (Some(Kind::String), Notation::Python) if has_only(schema, &["type"]) => {
                vec![
                    self.json(schema, tool)?,
                    r#"/'([^'\\\n]|\\['"\\nrt])*'/"#.into(),
                ]
            }
            (Some(Kind::Array), _)
                if has_only(schema, &["type", "items"]) && schema["items"].is_object() =>
            {
                let item = self.value(&schema["items"], tool, depth + 1)?;
                vec![format!(r#""[" ({item} ({comma} {item})*)? "]""#)]
            }
            (Some(Kind::Object), _)
                if is_plain(&OBJECT_KEYWORDS) && schema["properties"].is_object() =>
            {
                let mut members = Vec::new();
                for (key, schema, is_required) in properties(schema) {
                    let value = self.value(schema, tool, depth + 1)?;
                    let mut keys = vec![spelled(&notation.key(key))];
                    keys.extend(single_quoted(key, notation));
                    members.push((
                        format!(r#"({}) ":" " "? {value}"#, keys.join(" | ")),
                        is_required,
                    ));
                }
                vec![format!(r#""{{" {} "}}""#, self.in_order(members, comma))]
            }
            _ => return self.json(schema, tool),
        };
        Ok(self.choice(choices))
    }

    /// A fixed value in the form's notation, or in another spelling that its models use.
    fn constant(&self, value: &Literal) -> String {
        let notation = &self.layout.notation;
        let written = |notation| {
            let mut parts = Vec::new();
            value.write(notation, &mut |text, is_markup| {
                parts.push(if is_markup {
                    self.exactly(text)
                } else {
                    spelled(text)
                });
            });
            parts.join(" ")
        };
        let mut spellings = vec![written(notation)];
        match value {
            Literal::Text(text) => spellings.extend(single_quoted(text, notation)),
            _ if *notation == Notation::Python => spellings.push(written(&Notation::Json)),
            _ => {}
        }
        spellings.dedup();
        format!("({})", spellings.join(" | "))
    }

    fn json(&mut self, schema: &Value, tool: &Tool) -> Rule {
        let mut schema = schema.clone();
        if schema.is_object() && schema.to_string().contains("\"$ref\"") {
            for keyword in ["$defs", "definitions"] {
                if let Some(definitions) = tool.parameters.get(keyword) {
                    schema[keyword] = definitions.clone();
                }
            }
        }
        self.steps += 1;
        if self.steps > 2 * MAX_STEPS || self.source.len() > 8 * LARGE_BYTES {
            return Err("the schemas of the tools are too large to enforce; simplify them".into());
        }
        let body = self.engine.json(&schema, tool.strict)?;
        Ok(self.rule("", body))
    }

    /// References can multiply the work at each level, so spelling out has to end somewhere.
    fn is_large(&mut self) -> bool {
        self.steps += 1;
        self.steps > MAX_STEPS || self.source.len() > LARGE_BYTES
    }
}

fn single_quoted(text: &str, notation: &Notation) -> Option<String> {
    let is_simple = *notation == Notation::Python && !text.contains(['\'', '\\', '\n']);
    is_simple.then(|| spelled(&format!("'{text}'")))
}
