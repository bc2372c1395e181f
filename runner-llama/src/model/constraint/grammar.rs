//! Writes the grammar of an answer, in the dialect of Lark that `llguidance` reads.

use llguidance::regex_to_lark;
use ptero_tokenizer::Tokenizer;
use serde_json::{Map, Value, json};

use super::Constraint;
use crate::Error;
use crate::model::tools::{CallFormat, Toolbox};

/// Enough for a line end and deep indentation. Without a bound, a small model can pad for ever.
const JSON_WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

/// Compiling recurses through references, so only a schema's size bounds its depth.
pub(super) const MAX_SCHEMA_OBJECTS: usize = 5000;

pub(super) fn lark(
    constraint: Option<&Constraint>,
    toolbox: Option<&Toolbox>,
    tokenizer: &Tokenizer,
) -> Result<String, Error> {
    let layout = json!({"whitespace_pattern": JSON_WHITESPACE});
    let text = match constraint {
        Some(Constraint::JsonObject) => Some(json_rule(&json!({"type": "object"}), layout)?),
        Some(Constraint::JsonSchema(schema)) => Some(json_rule(schema, layout)?),
        Some(Constraint::Regex(regex)) => Some(regex_rule(regex)?),
        None => None,
    };
    let Some(toolbox) = toolbox else {
        return Ok(format!("start: {}\n", text.unwrap_or_default()));
    };
    let calls = call_rules(toolbox, tokenizer)?;
    Ok(match text {
        _ if toolbox.forced => format!("start: calls\n{calls}"),
        Some(text) => format!("start: text | calls\ntext: {text}\n{calls}"),
        None => {
            let marker = toolbox.format.marker().replace('|', r"\|");
            let call = match toolbox.format {
                CallFormat::Llama3 => r"/\s*\{(?s:.*)/".into(),
                _ => format!("/(?s:.*){marker}(?s:.*)/"),
            };
            format!("start: TEXT | calls\nTEXT: /(?s:.+)/ & ~{call}\n{calls}")
        }
    })
}

fn regex_rule(regex: &str) -> Result<String, Error> {
    // Within the grammar, a wrong expression could read as another one.
    match regex_syntax::ast::parse::Parser::new().parse(regex) {
        Ok(_) => Ok(format!("/(?:{})/", regex_to_lark(regex, ""))),
        Err(error) => Err(Error::Constraint(format!(
            "{} at byte {}",
            error.kind(),
            error.span().start.offset
        ))),
    }
}

/// The rule `calls` and its parts, laid out as the models were trained to write them.
fn call_rules(toolbox: &Toolbox, tokenizer: &Tokenizer) -> Result<String, Error> {
    let marker = |text: &str| match tokenizer.token_to_id(text) {
        Some(id) if tokenizer.is_special(id) => format!("<[{id}]>"),
        _ => literal(text),
    };
    let (start, end) = (
        marker(toolbox.format.marker()),
        marker(CallFormat::HERMES_END),
    );
    let repeated = |one: &str, separator: &str| match toolbox.parallel {
        true => format!("{one} ({} {one})*", literal(separator)),
        false => one.to_owned(),
    };
    let calls = match toolbox.format {
        CallFormat::Hermes => repeated(&format!(r#"{start} "\n" call "\n" {end}"#), "\n"),
        CallFormat::Granite3 => format!(r#"{start} "[" {} "]""#, repeated("call", ", ")),
        CallFormat::Llama3 => format!("{start}? call"),
    };
    let (mut choices, mut rules) = (Vec::new(), String::new());
    for (index, tool) in toolbox.tools.iter().enumerate() {
        let (name, key) = (literal(&tool.name), toolbox.format.arguments_key());
        let head = literal(&format!(r#"{{"name": {name}, "{key}": "#));
        choices.push(format!(r#"{head} arguments_{index} "}}""#));
        let layout =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        rules += &format!(
            "arguments_{index}: {}\n",
            json_rule(&tool.parameters, layout)?
        );
    }
    Ok(format!(
        "calls: {calls}\ncall: {}\n{rules}",
        choices.join(" | ")
    ))
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

fn json_rule(schema: &Value, layout: Value) -> Result<String, Error> {
    if objects(schema) > MAX_SCHEMA_OBJECTS {
        let problem = format!("the schema has over {MAX_SCHEMA_OBJECTS} objects; simplify it");
        return Err(Error::Constraint(problem));
    }
    let mut schema = match schema {
        Value::Bool(true) => Map::new(),
        Value::Object(schema) => schema.clone(),
        _ => return Err(Error::Constraint("a JSON schema must be an object".into())),
    };
    let mut closed = schema.clone();
    if close_objects(&mut closed) {
        schema = closed;
    }
    schema.insert("x-guidance".into(), layout);
    Ok(format!("%json {}", Value::Object(schema)))
}

fn objects(value: &Value) -> usize {
    match value {
        Value::Object(fields) => 1 + fields.values().map(objects).sum::<usize>(),
        Value::Array(items) => items.iter().map(objects).sum(),
        _ => 0,
    }
}

/// Keeps objects to the properties that they list, unless they say otherwise: a small model would
/// invent keys without end. Gives false if the schema combines descriptions of one object, as
/// closing each of those could rule out all that is valid.
fn close_objects(schema: &mut Map<String, Value>) -> bool {
    const COMBINING: [&str; 3] = ["$ref", "anyOf", "oneOf"];
    const OPENING: [&str; 3] = ["additionalProperties", "patternProperties", "minProperties"];
    let has_any = |keys: &[&str]| keys.iter().any(|&key| schema.contains_key(key));
    let describes_object = has_any(&["properties", "required"]) || has_any(&OPENING);
    if has_any(&["allOf", "oneOf"]) || describes_object && has_any(&COMBINING) {
        return false;
    }
    if let Some(Value::Object(properties)) = schema.get("properties") {
        let mut required = schema
            .get("required")
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        let is_listed = |name: &Value| name.as_str().is_some_and(|it| properties.contains_key(it));
        if !has_any(&OPENING) && required.all(is_listed) {
            schema.insert("additionalProperties".into(), false.into());
        }
    }
    let close = |inner: &mut Value| inner.as_object_mut().is_none_or(close_objects);
    schema
        .iter_mut()
        .all(|(keyword, value)| match (keyword.as_str(), value) {
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().all(close)
            }
            ("anyOf" | "prefixItems", Value::Array(listed)) => listed.iter_mut().all(close),
            ("items" | "additionalProperties", inner) => close(inner),
            _ => true,
        })
}
