//! Writes the grammar of an answer, in the dialect of Lark that `llguidance` reads.

use llguidance::regex_to_lark;
use ptero_dialect::{Markers, Toolbox};
use ptero_tokenizer::Tokenizer;
use serde_json::{Value, json};

use super::{Constraint, Schema, Strictness};
use crate::Error;
use crate::model::tools::{self, Schemas};

/// Enough for a line end and deep indentation. Without a bound, a small model can pad for ever.
const JSON_WHITESPACE: &str = r"\x20|\x0A[\x20\x09]{0,32}";

pub(super) fn lark(
    constraint: Option<&Constraint>,
    toolbox: Option<&Toolbox>,
    markers: &Markers,
    tokenizer: &Tokenizer,
) -> Result<String, Error> {
    let layout = json!({"whitespace_pattern": JSON_WHITESPACE});
    let text = match constraint {
        Some(Constraint::JsonObject) => Some(json_rule(&json!({"type": "object"}), layout)?),
        Some(Constraint::JsonSchema(schema)) => Some(json_rule(schema, layout)?),
        Some(Constraint::Regex(regex)) => Some(regex_rule(regex)?),
        None => None,
    };
    match toolbox {
        Some(toolbox) => tools::grammar(toolbox, text.as_deref(), tokenizer),
        None => Ok(markers.grammar(&text.unwrap_or_default(), &Schemas(tokenizer))),
    }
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

fn json_rule(schema: &Value, layout: Value) -> Result<String, Error> {
    Ok(Schema::new(schema, Strictness::Exact)?.rule(layout))
}
