//! Reads a schema of any draft, and keeps the keywords that constrain a value.

use std::collections::{HashMap, HashSet};

use percent_encoding::percent_decode_str;
use ptero_problem::{Problem, problem};
use serde_json::{Map, Value, json};

use super::narrow::EXACT_INTEGERS;
use super::{Refusal, Schema, Strictness, admits, pattern, require};

/// Compiling recurses through references, so only a schema's size bounds its depth.
pub(in crate::model) const MAX_SCHEMAS: usize = 5000;
// The engine's time grows faster than each of the following.
const MAX_REQUIRED: usize = 5000;
const MAX_CONSTANTS: usize = 20_000;
const MAX_PATTERNS_SIZE: usize = 500_000;
const MAX_PATTERN_PROPERTIES: usize = 32;
const MAX_COUNTED_PROPERTIES: usize = 300;
/// How many schemas may apply to one value, and through how many references in a row.
const MAX_APPLIED: usize = 20_000;
const MAX_REFERENCE_CHAIN: usize = 64;
/// The same count, over all references.
const MAX_EXPANDED: usize = 500_000;
/// A demand for more items or characters than this may need an exact cycle.
const LONG: u64 = 16;

const DEFINITIONS: &str = "#/$defs/";
/// The formats that the engine knows. Any other is an annotation, as the specification says.
const FORMATS: [&str; 10] = [
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
];

pub(super) fn read(document: &Value, strictness: Strictness) -> Refusal<Schema> {
    let mut reader = Reader {
        document,
        strictness,
        targets: Vec::new(),
        numbers: HashMap::new(),
        uses: Vec::new(),
        counts: Counts::default(),
    };
    let mut root = match reader.schema(document, "#")? {
        Value::Object(root) => root,
        Value::Bool(true) => Map::new(),
        _ => return Err(problem!("no text satisfies it")),
    };
    let mut definitions = Vec::new();
    while let Some((place, target)) = reader.targets.get(definitions.len()).cloned() {
        definitions.push(reader.schema(target, &place)?);
    }
    let mut known = vec![None; definitions.len()];
    let mut counts = reader.counts;
    for (definition, uses) in definitions.iter().zip(reader.uses) {
        let (count, _) = applied(definition, &definitions, &mut known, 0)?;
        let what = "objects with its `$ref`s written out";
        spend(&mut counts.expanded, uses * count, MAX_EXPANDED, what)?;
    }
    if counts.limits_properties && counts.properties > MAX_COUNTED_PROPERTIES {
        return Err(problem!(
            "`minProperties` and `maxProperties` cannot be enforced in a schema with over \
             {MAX_COUNTED_PROPERTIES} properties";
            "leave them out"
        ));
    }
    if !definitions.is_empty() {
        let numbered = definitions.into_iter().enumerate();
        let numbered = numbered.map(|(number, it)| (number.to_string(), it));
        root.insert("$defs".into(), numbered.collect());
    }
    Ok(Schema {
        root,
        demands_length: counts.demands_length,
    })
}

struct Reader<'a> {
    document: &'a Value,
    strictness: Strictness,
    /// What references point to, with its place. Each becomes the definition of its number.
    targets: Vec<(String, &'a Value)>,
    numbers: HashMap<String, usize>,
    /// How many references each target has.
    uses: Vec<usize>,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    schemas: usize,
    expanded: usize,
    required: usize,
    constants: usize,
    patterns_size: usize,
    properties: usize,
    limits_properties: bool,
    demands_length: bool,
}

/// What becomes of one keyword.
enum Outcome {
    Keep(Value),
    /// It is an annotation, or rules out no value.
    Drop,
    /// It cannot be enforced, for this reason.
    Refuse(String),
}

impl Reader<'_> {
    fn schema(&mut self, schema: &Value, place: &str) -> Refusal<Value> {
        spend(&mut self.counts.schemas, 1, MAX_SCHEMAS, "objects")?;
        let given = match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(given) => given,
            _ if self.strictness == Strictness::Lenient => return Ok(true.into()),
            _ => return Err(problem!("the JSON schema at {place} must be an object")),
        };
        let mut read = Map::new();
        for (keyword, value) in given {
            let Some((keyword, value)) = modern(given, keyword, value) else {
                continue;
            };
            match self.keyword(given, keyword, value, place)? {
                Outcome::Keep(value) => drop(read.insert(keyword.into(), value)),
                Outcome::Refuse(why) if self.strictness == Strictness::Exact => {
                    return Err(problem!(
                        "`{keyword}` at {place} cannot be enforced: {why}";
                        "leave it out, and check it in your own code"
                    ));
                }
                Outcome::Drop | Outcome::Refuse(_) => {}
            }
        }
        if self.strictness == Strictness::Lenient {
            if let Some(branches) = read.shift_remove("oneOf") {
                require(&mut read, json!({"anyOf": branches}));
            }
            if given.contains_key("patternProperties") {
                read.insert("additionalProperties".into(), true.into());
            }
        }
        Ok(read.into())
    }

    fn keyword(
        &mut self,
        schema: &Map<String, Value>,
        keyword: &str,
        value: &Value,
        place: &str,
    ) -> Refusal<Outcome> {
        let is_lenient = self.strictness == Strictness::Lenient;
        let inner = |step: &dyn std::fmt::Display| format!("{place}/{keyword}/{step:.60}");
        let refuse = |why: &str| Outcome::Refuse(why.into());
        let keep = || Outcome::Keep(value.clone());
        if !applies(schema, keyword) {
            return Ok(Outcome::Drop);
        }
        Ok(match (keyword, value) {
            ("$ref", Value::String(reference)) => self.reference(reference),
            ("items" | "additionalProperties", _) => {
                Outcome::Keep(self.schema(value, &format!("{place}/{keyword}"))?)
            }
            ("prefixItems", Value::Array(listed)) if listed.is_empty() => Outcome::Drop,
            ("allOf" | "anyOf" | "oneOf" | "prefixItems", Value::Array(listed))
                if !listed.is_empty() =>
            {
                let listed = listed.iter().enumerate();
                let read = listed.map(|(index, it)| self.schema(it, &inner(&index)));
                Outcome::Keep(read.collect::<Refusal<_>>()?)
            }
            ("patternProperties" | "minProperties" | "maxProperties", _) if is_lenient => {
                Outcome::Drop
            }
            ("properties" | "patternProperties", Value::Object(named)) => {
                if keyword == "properties" {
                    self.counts.properties += named.len();
                } else if let Some(why) = self.key_patterns(named)? {
                    return Ok(Outcome::Refuse(why));
                }
                let mut read = Map::new();
                for (name, schema) in named {
                    read.insert(name.clone(), self.schema(schema, &inner(name))?);
                }
                Outcome::Keep(read.into())
            }
            ("required", Value::Array(names)) if names.iter().all(Value::is_string) => {
                spend(
                    &mut self.counts.required,
                    names.len(),
                    MAX_REQUIRED,
                    "`required` names",
                )?;
                Outcome::Keep(distinct(names))
            }
            ("type", _) => types(value),
            ("const", _) | ("enum", Value::Array(_)) => {
                let mut inexact = None;
                let count = count_constants(value, &mut inexact);
                let what = "values in `enum` and `const`";
                spend(&mut self.counts.constants, count, MAX_CONSTANTS, what)?;
                match inexact {
                    Some(number) => {
                        Outcome::Refuse(format!("{number} is beyond 2^53, so make it a string"))
                    }
                    None => keep(),
                }
            }
            ("pattern", Value::String(text)) => {
                self.pattern(text)?.map_or_else(keep, Outcome::Refuse)
            }
            ("format", Value::String(name)) if FORMATS.contains(&name.as_str()) => keep(),
            ("minimum" | "exclusiveMinimum", _) if value.as_f64() >= Some(EXACT_INTEGERS) => {
                refuse("it is beyond 2^53")
            }
            ("maximum" | "exclusiveMaximum", _)
                if value.as_f64().is_some_and(|it| it <= -EXACT_INTEGERS) =>
            {
                refuse("it is beyond 2^53")
            }
            ("minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum", Value::Number(_)) => {
                keep()
            }
            ("multipleOf", _) if value.as_f64() > Some(0.0) => match is_short_decimal(value) {
                true => keep(),
                false => refuse("it has too many digits in binary"),
            },
            (
                "minItems" | "maxItems" | "minLength" | "maxLength" | "minProperties"
                | "maxProperties",
                _,
            ) => self.count(schema, keyword, value),
            ("uniqueItems", Value::Bool(false)) | ("not", Value::Bool(false)) => Outcome::Drop,
            ("uniqueItems", _) if schema.get("maxItems").is_some_and(|it| it == 1) => Outcome::Drop,
            ("if", _) if !schema.contains_key("then") && !schema.contains_key("else") => {
                Outcome::Drop
            }
            ("propertyNames", _) if *value == json!({"type": "string"}) => Outcome::Drop,
            (
                "propertyNames"
                | "unevaluatedProperties"
                | "unevaluatedItems"
                | "dependencies"
                | "dependentRequired"
                | "dependentSchemas",
                _,
            ) if value == true || *value == json!({}) => Outcome::Drop,
            (
                "uniqueItems"
                | "not"
                | "if"
                | "contains"
                | "propertyNames"
                | "unevaluatedProperties"
                | "unevaluatedItems"
                | "dependencies"
                | "dependentRequired"
                | "dependentSchemas"
                | "$dynamicRef"
                | "$recursiveRef",
                _,
            ) => refuse("ptero has no grammar for it"),
            (
                "$ref" | "allOf" | "anyOf" | "oneOf" | "prefixItems" | "properties"
                | "patternProperties" | "required" | "enum" | "pattern" | "minimum"
                | "exclusiveMinimum" | "maximum" | "exclusiveMaximum" | "multipleOf",
                _,
            ) => refuse(WRONG_VALUE),
            _ => Outcome::Drop,
        })
    }

    fn reference(&mut self, reference: &str) -> Outcome {
        let pointer = reference.strip_prefix('#').map(percent_decode_str);
        let pointer = pointer.map(|it| it.decode_utf8_lossy());
        let target = match pointer.as_deref() {
            Some("/") => Some(self.document),
            pointer => pointer.and_then(|it| self.document.pointer(it)),
        };
        let Some(target) = target else {
            return Outcome::Refuse(format!("{reference:.200} is no place within the schema"));
        };
        let number = *self.numbers.entry(reference.into()).or_insert_with(|| {
            self.targets.push((format!("{reference:.200}"), target));
            self.uses.push(0);
            self.targets.len() - 1
        });
        self.uses[number] += 1;
        Outcome::Keep(format!("{DEFINITIONS}{number}").into())
    }

    /// Gives the reason if the pattern cannot be enforced.
    fn pattern(&mut self, text: &str) -> Refusal<Option<String>> {
        let checked = pattern::check(text);
        let size = text.len() + checked.as_ref().map_or(0, |&size| size as usize);
        let what = "bytes of patterns, with their repetitions written out";
        spend(
            &mut self.counts.patterns_size,
            size,
            MAX_PATTERNS_SIZE,
            what,
        )?;
        Ok(checked.err().map(|why| format!("in `{text:.100}`, {why}")))
    }

    fn key_patterns(&mut self, named: &Map<String, Value>) -> Refusal<Option<String>> {
        if named.len() > MAX_PATTERN_PROPERTIES {
            return Ok(Some(format!(
                "it has over {MAX_PATTERN_PROPERTIES} patterns"
            )));
        }
        let mut reasons = named.keys().map(|text| self.pattern(text).transpose());
        reasons.find_map(|reason| reason).transpose()
    }

    fn count(&mut self, schema: &Map<String, Value>, keyword: &str, value: &Value) -> Outcome {
        let is_count = |it: &f64| *it >= 0.0 && it.fract() == 0.0;
        let Some(count) = value.as_f64().filter(is_count).map(|it| it as u64) else {
            return Outcome::Refuse(WRONG_VALUE.into());
        };
        let required = schema.get("required").and_then(Value::as_array);
        let required = || required.map_or(0, |it| it.iter().collect::<HashSet<_>>().len() as u64);
        match keyword {
            "minProperties" if count <= required() => return Outcome::Drop,
            // A grammar can count keys, but cannot tell whether they differ.
            "minProperties" if count > required() + 1 => {
                return Outcome::Refuse(
                    "it may exceed the number of `required` names by one at most".into(),
                );
            }
            "minProperties" | "maxProperties" => self.counts.limits_properties = true,
            "minItems" | "minLength" if count > u64::from(u32::MAX >> 1) => {
                return Outcome::Refuse("no context holds so much".into());
            }
            "minItems" | "minLength" => self.counts.demands_length |= count > LONG,
            _ if count > u64::from(u32::MAX >> 1) => return Outcome::Drop,
            _ => {}
        }
        Outcome::Keep(count.into())
    }
}

const WRONG_VALUE: &str = "JSON Schema does not allow this value for it";

fn spend(spent: &mut usize, amount: usize, most: usize, what: &str) -> Refusal<()> {
    *spent += amount;
    match *spent > most {
        true => Err(problem!("the schema has over {most} {what}"; "simplify it")),
        false => Ok(()),
    }
}

/// A keyword of an older draft as draft 2020-12 has it, or `None` if it has no part there.
fn modern<'a>(
    schema: &'a Map<String, Value>,
    keyword: &'a str,
    value: &'a Value,
) -> Option<(&'a str, &'a Value)> {
    let is_tuple = || schema.get("items").is_some_and(Value::is_array);
    match (keyword, value) {
        ("items", Value::Array(_)) => Some(("prefixItems", value)),
        ("additionalItems", _) => is_tuple().then_some(("items", value)),
        ("exclusiveMinimum" | "exclusiveMaximum", Value::Bool(false)) => None,
        ("exclusiveMinimum", Value::Bool(true)) => Some((keyword, schema.get("minimum")?)),
        ("exclusiveMaximum", Value::Bool(true)) => Some((keyword, schema.get("maximum")?)),
        _ => Some((keyword, value)),
    }
}

/// Whether `keyword` concerns a type that the schema allows.
fn applies(schema: &Map<String, Value>, keyword: &str) -> bool {
    match keyword {
        "minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum" | "multipleOf" => {
            admits(schema, &["number", "integer"])
        }
        "pattern" | "format" | "minLength" | "maxLength" => admits(schema, &["string"]),
        "required" | "minProperties" | "maxProperties" | "propertyNames" => {
            admits(schema, &["object"])
        }
        "uniqueItems" | "contains" => admits(schema, &["array"]),
        _ => true,
    }
}

fn types(value: &Value) -> Outcome {
    const TYPES: [&str; 7] = [
        "array", "boolean", "integer", "null", "number", "object", "string",
    ];
    let is_type = |it: &Value| it.as_str().is_some_and(|it| TYPES.contains(&it));
    match value {
        Value::Array(listed) if !listed.is_empty() && listed.iter().all(is_type) => {
            Outcome::Keep(distinct(listed))
        }
        single if is_type(single) => Outcome::Keep(single.clone()),
        _ => Outcome::Refuse(format!("it must be among {}", TYPES.join(", "))),
    }
}

fn distinct(values: &[Value]) -> Value {
    let mut seen = HashSet::new();
    values
        .iter()
        .filter(|it| seen.insert(*it))
        .cloned()
        .collect()
}

/// The engine holds numbers as doubles, so `inexact` gets an integer that it would change.
fn count_constants<'a>(value: &'a Value, inexact: &mut Option<&'a Value>) -> usize {
    if value.as_f64().is_some_and(|it| it.abs() >= EXACT_INTEGERS) {
        *inexact = Some(value);
    }
    1 + match value {
        Value::Array(items) => items.iter().map(|it| count_constants(it, inexact)).sum(),
        Value::Object(fields) => fields.values().map(|it| count_constants(it, inexact)).sum(),
        _ => 0,
    }
}

/// Whether the engine, which multiplies by ten until a number is whole, finds its digits.
fn is_short_decimal(value: &Value) -> bool {
    let scaled = std::iter::successors(value.as_f64(), |it| Some(it * 10.0));
    let whole = scaled.take(10).find(|it| it.fract() == 0.0);
    whole.is_some_and(|it| it <= 1e9)
}

/// How many schemas apply to a value that `schema` applies to. A validator visits them all.
fn applied(
    schema: &Value,
    definitions: &[Value],
    known: &mut [Option<(usize, usize)>],
    chain: usize,
) -> Refusal<(usize, usize)> {
    let too_much = || -> Problem {
        problem!(
            "its `$ref`s lead in a circle, through over {MAX_REFERENCE_CHAIN} others, or to over \
             {MAX_APPLIED} schemas for one value";
            "simplify it"
        )
    };
    let mut count = 1;
    let mut longest = 0;
    let reference = schema["$ref"]
        .as_str()
        .and_then(|it| it.strip_prefix(DEFINITIONS));
    if let Some(number) = reference.and_then(|it| it.parse::<usize>().ok()) {
        let (applied, length) = match known[number] {
            Some(found) => found,
            None if chain >= MAX_REFERENCE_CHAIN => return Err(too_much()),
            None => applied(&definitions[number], definitions, known, chain + 1)?,
        };
        known[number] = Some((applied, length));
        count += applied;
        longest = length + 1;
    }
    let lists = ["allOf", "anyOf", "oneOf"].map(|keyword| schema[keyword].as_array());
    for branch in lists.into_iter().flatten().flatten() {
        let (applied, length) = applied(branch, definitions, known, chain + 1)?;
        count += applied;
        longest = longest.max(length);
    }
    match count > MAX_APPLIED || longest > MAX_REFERENCE_CHAIN {
        true => Err(too_much()),
        false => Ok((count, longest)),
    }
}
