//! JSON schemas. Each keyword is enforced exactly, or refused with its name and its place.
//!
//! `canonical` brings a schema of any draft into one form. `narrow` adds what keeps the engine's
//! grammar within it, and `validate` checks a finished answer with another library.

mod canonical;
mod narrow;
mod pattern;
mod validate;

use ptero_problem::Problem;
use serde_json::{Map, Value};

use crate::Error;
pub(super) use canonical::MAX_SCHEMAS;

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::model) enum Strictness {
    /// The schema is refused.
    Exact,
    /// The keyword is left out.
    Lenient,
}

/// A schema in draft 2020-12 that has only keywords which the engine can enforce.
#[derive(Clone, Debug)]
pub(in crate::model) struct Schema {
    root: Map<String, Value>,
    /// Whether it may demand so long an array or string that a cycle is the right answer.
    pub demands_length: bool,
}

impl Schema {
    /// This takes time in proportion to the schema's size.
    pub fn new(schema: &Value, strictness: Strictness) -> Result<Self, Error> {
        canonical::read(schema, strictness).map_err(Error::Schema)
    }

    /// The body of a rule in Lark. `layout` has `llguidance`'s options for white space.
    pub fn rule(&self, layout: Value) -> String {
        let mut schema = narrow::narrowed(&self.root);
        schema.insert("x-guidance".into(), layout);
        format!("%json {}", Value::Object(schema))
    }

    /// Says why `text` is not JSON that is valid under this schema.
    pub fn check(&self, text: &str) -> Result<(), String> {
        std::thread::scope(|scope| {
            let check = || validate::check(&self.root, text);
            let thread = super::large_stack().spawn_scoped(scope, check);
            let outcome = thread.map_err(|error| error.to_string())?.join();
            outcome.unwrap_or_else(|_| Err("the validator failed on it".into()))
        })
    }
}

/// The schemas directly within a canonical one.
fn children(schema: &mut Map<String, Value>) -> impl Iterator<Item = &mut Map<String, Value>> {
    let within = |(keyword, value)| members(keyword, value);
    let children = schema
        .iter_mut()
        .map(|(keyword, value)| (keyword.as_str(), value));
    children.flat_map(within).filter_map(Value::as_object_mut)
}

fn members<'a>(keyword: &str, value: &'a mut Value) -> Vec<&'a mut Value> {
    match (keyword, value) {
        ("properties" | "patternProperties" | "$defs", Value::Object(named)) => {
            named.values_mut().collect()
        }
        ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed)) => {
            listed.iter_mut().collect()
        }
        ("items" | "additionalProperties", inner) => vec![inner],
        _ => Vec::new(),
    }
}

/// Whether the schema's `type` allows one of `types`.
fn admits(schema: &Map<String, Value>, types: &[&str]) -> bool {
    let is_wanted = |it: &Value| it.as_str().is_some_and(|it| types.contains(&it));
    match schema.get("type") {
        None => true,
        Some(Value::Array(listed)) => listed.iter().any(is_wanted),
        Some(single) => is_wanted(single),
    }
}

/// Makes `schema` demand `condition` too.
fn require(schema: &mut Map<String, Value>, condition: Value) {
    let conditions = schema.entry("allOf").or_insert(Value::Array(Vec::new()));
    if let Value::Array(conditions) = conditions {
        conditions.push(condition);
    }
}

type Refusal<T> = Result<T, Problem>;
