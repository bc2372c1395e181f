//! Writes the grammar of an answer, in the dialect of Lark that `llguidance` reads.

use llguidance::regex_to_lark;
use ptero_tokenizer::Tokenizer;
use serde_json::{Value, json};

use super::{Constraint, Schema, Strictness};
use crate::Error;
use crate::model::tools::{CallFormat, Toolbox};

/// Enough for a line end and deep indentation. Without a bound, a small model can pad for ever.
const JSON_WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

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
    Ok(Schema::new(schema, Strictness::Exact)?.rule(layout))
}
