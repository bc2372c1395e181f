//! Validates a finished answer with `boon`, which shares no code with the grammar's engine.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::children;

const LOCATION: &str = "urn:ptero:schema";
const MAX_DEPTH: usize = 500;

pub(super) fn check(schema: &Map<String, Value>, text: &str) -> Result<(), String> {
    let raw = serde_json::from_str(text).map_err(|error| error.to_string())?;
    let instance = read(raw, 0).map_err(|error| error.to_string())?;
    let mut schema = schema.clone();
    drop_decimal_steps(&mut schema);

    let mut compiler = boon::Compiler::new();
    compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
    let mut schemas = boon::Schemas::new();
    let added = compiler.add_resource(LOCATION, schema.into());
    added.map_err(|error| format!("{error:#}"))?;
    let compiled = compiler.compile(LOCATION, &mut schemas);
    let index = compiled.map_err(|error| format!("{error:#}"))?;
    schemas.validate(&instance, index).map_err(|error| {
        let mut cause = &error;
        while let Some(inner) = cause.causes.first() {
            cause = inner;
        }
        format!("{:.300}", cause.to_string())
    })
}

/// `boon` divides doubles, and so would find 0.07 no multiple of 0.01. The grammar counts digits.
fn drop_decimal_steps(schema: &mut Map<String, Value>) {
    let step = schema.get("multipleOf").and_then(Value::as_f64);
    if step.is_some_and(|it| it.fract() != 0.0) {
        schema.shift_remove("multipleOf");
    }
    children(schema).for_each(drop_decimal_steps);
}

/// Reads JSON, in which a number may be too large for a double.
fn read(raw: &RawValue, depth: usize) -> serde_json::Result<Value> {
    let text = raw.get();
    let error = match serde_json::from_str(text) {
        Err(error) if depth < MAX_DEPTH => error,
        outcome => return outcome,
    };
    match text.as_bytes()[0] {
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(text)?;
            items.into_iter().map(|it| read(it, depth + 1)).collect()
        }
        b'{' => {
            let fields: BTreeMap<String, &RawValue> = serde_json::from_str(text)?;
            let fields = fields.into_iter();
            fields
                .map(|(key, it)| Ok((key, read(it, depth + 1)?)))
                .collect()
        }
        b'-' => Ok(f64::MIN.into()),
        b'0'..=b'9' => Ok(f64::MAX.into()),
        _ => Err(error),
    }
}
