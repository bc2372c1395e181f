//! What a JSON schema says of the type of a value.

use serde_json::Value;

use crate::literal::Literal;

/// How many subschemas one question may look at, as references can form cycles.
const MAX_VISITS: usize = 64;

/// A type of JSON Schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    pub fn named(name: &Value) -> Option<Self> {
        Some(match name.as_str()? {
            "null" => Self::Null,
            "boolean" => Self::Boolean,
            "integer" => Self::Integer,
            "number" => Self::Number,
            "string" => Self::String,
            "array" => Self::Array,
            "object" => Self::Object,
            _ => return None,
        })
    }
}

/// What `schema` refers to within `root`.
pub(crate) fn referent<'s>(schema: &Value, root: &'s Value) -> Option<&'s Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The value itself, or its items if it is a list.
pub(crate) fn listed(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

/// `schema`, and those that it refers to or combines.
fn branches<'s>(schema: &'s Value, root: &'s Value) -> Vec<&'s Value> {
    let mut found = vec![schema];
    let mut done = 0;
    while let Some(&schema) = found.get(done) {
        let combined = ["anyOf", "oneOf", "allOf"].map(|keyword| listed(&schema[keyword]));
        let more = combined.into_iter().flatten().chain(referent(schema, root));
        found.extend(more.take(MAX_VISITS - found.len()));
        done += 1;
    }
    found
}

/// The types that `schema` names. If there are none, it allows any.
pub(crate) fn kinds(schema: &Value, root: &Value) -> Vec<Kind> {
    let mut kinds = Vec::new();
    for schema in branches(schema, root) {
        kinds.extend(listed(&schema["type"]).iter().filter_map(Kind::named));
        let values = listed(&schema["enum"]).iter().take(MAX_VISITS);
        let values = values.chain(schema.get("const"));
        kinds.extend(values.map(|value| Literal::from(value).kind()));
    }
    if kinds.contains(&Kind::Number) {
        kinds.push(Kind::Integer);
    }
    kinds
}

/// The schema of the property `key` of an object, or of an item if `schema` is that of an array.
pub(crate) fn member<'s>(schema: &'s Value, key: &str, root: &'s Value) -> &'s Value {
    let mut owners = branches(schema, root).into_iter();
    let member = owners.find_map(|owner| owner["properties"].get(key).or(owner.get("items")));
    member.unwrap_or(&schema["additionalProperties"])
}

/// Reads an argument that was written without quotation marks, where `7` may be text or a number.
pub(crate) fn interpret(written: &str, schema: &Value, parameters: &Value) -> Literal {
    let kinds = kinds(schema, parameters);
    let is_meant = |value: &Literal| match value {
        // The grammar holds such strings to their schema in quotation marks.
        Literal::Text(_) => branches(schema, parameters).into_iter().any(is_patterned),
        _ if kinds.is_empty() && written.trim_start().starts_with('(') => false,
        other => !kinds.contains(&Kind::String) || kinds.contains(&other.kind()),
    };
    match (written, &kinds[..]) {
        ("", [Kind::Array]) => Literal::List(Vec::new()),
        ("", [Kind::Object]) => Literal::Map(Vec::new()),
        _ => (Literal::parse(written).filter(is_meant))
            .unwrap_or_else(|| Literal::Text(written.into())),
    }
}

pub(crate) fn is_patterned(schema: &Value) -> bool {
    schema.get("pattern").or(schema.get("format")).is_some()
}
