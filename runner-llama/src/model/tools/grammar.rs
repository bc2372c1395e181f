//! Puts the grammar of a model's calls on the constraint engine.

use ptero_dialect::{Engine, Toolbox};
use ptero_problem::Explain;
use ptero_tokenizer::Tokenizer;
use serde_json::{Value, json};

use crate::Error;
use crate::model::constraint::{Schema, Strictness};

/// The grammar of an answer with tools. `text` is the rule for its text, if that has one.
pub(in crate::model) fn grammar(
    toolbox: &Toolbox,
    text: Option<&str>,
    tokenizer: &Tokenizer,
) -> Result<String, Error> {
    for tool in toolbox.tools().iter().filter(|tool| tool.strict) {
        Schema::new(&tool.parameters, Strictness::Exact).map_err(|error| {
            Error::Schema(
                error
                    .problem()
                    .within(format_args!("in the tool `{}`", tool.name)),
            )
        })?;
    }
    let grammar = toolbox.grammar(text, &Schemas(tokenizer));
    grammar.map_err(|error| Error::Constraint(error.to_string()))
}

pub(super) fn validate(schema: &Value, json: &str) -> Result<(), String> {
    let schema = Schema::new(schema, Strictness::Exact).map_err(|error| error.to_string())?;
    schema.check(json)
}

pub(in crate::model) struct Schemas<'a>(pub &'a Tokenizer);

impl Engine for Schemas<'_> {
    fn json(&self, schema: &Value, strict: bool) -> Result<String, String> {
        let layout =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        let strictness = if strict {
            Strictness::Exact
        } else {
            Strictness::Lenient
        };
        let schema = Schema::new(schema, strictness).map_err(|error| error.to_string())?;
        Ok(schema.rule(layout))
    }

    fn special_token(&self, text: &str) -> Option<u32> {
        self.0.token_to_id(text).filter(|&id| self.0.is_special(id))
    }
}
