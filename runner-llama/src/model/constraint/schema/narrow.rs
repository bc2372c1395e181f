//! Adds to a schema what keeps `llguidance`'s grammar within it.

use serde_json::{Map, Value, json};

use super::{admits, children, require};

/// Below this, every integer is a double.
pub(super) const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;
/// The engine reads a bound's whole part as an `i64`.
const LARGEST_BOUND: f64 = 9.223_372_036_854_77e18;
/// It writes a bound's digits out, so one that is closer to zero moves to zero or to this.
const SMALLEST_BOUND: f64 = 1e-30;
/// The engine's dates have a 29th of February in every year, and its times a leap second.
const LEAP_DAY_IN_LEAP_YEAR: &str = "^([0-9]{4}-(0[13-9]|1[0-2]|02-[01]|02-2[0-8])|\
    ([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)";
const NO_LEAP_SECOND: &str = ":[0-5][0-9]:[0-5]";

pub(super) fn narrowed(schema: &Map<String, Value>) -> Map<String, Value> {
    let mut closed = schema.clone();
    if !close_objects(&mut closed) {
        closed = schema.clone();
    }
    narrow(&mut closed);
    closed
}

/// Keeps objects to the properties that they list, unless they say otherwise: a small model would
/// invent keys without end. Gives false if the schema combines descriptions of one object, as
/// closing each of those could rule out all that is valid.
fn close_objects(schema: &mut Map<String, Value>) -> bool {
    const COMBINING: [&str; 2] = ["$ref", "anyOf"];
    const OPENING: [&str; 3] = ["additionalProperties", "patternProperties", "minProperties"];
    let has_any = |keys: &[&str]| keys.iter().any(|&key| schema.contains_key(key));
    let describes_object = has_any(&["properties", "required"]) || has_any(&OPENING);
    if has_any(&["allOf", "oneOf"]) || describes_object && has_any(&COMBINING) {
        return false;
    }
    if let Some(Value::Object(properties)) = schema.get("properties") {
        let required = schema.get("required").and_then(Value::as_array);
        let is_listed = |name: &Value| name.as_str().is_some_and(|it| properties.contains_key(it));
        if !has_any(&OPENING) && required.into_iter().flatten().all(is_listed) {
            schema.insert("additionalProperties".into(), false.into());
        }
    }
    children(schema).all(close_objects)
}

fn narrow(schema: &mut Map<String, Value>) {
    children(schema).for_each(narrow);
    let patterns: &[&str] = match schema.get("format").and_then(Value::as_str) {
        Some("date") => &[LEAP_DAY_IN_LEAP_YEAR],
        Some("date-time") => &[LEAP_DAY_IN_LEAP_YEAR, NO_LEAP_SECOND],
        Some("time") => &[NO_LEAP_SECOND],
        _ => &[],
    };
    for pattern in patterns {
        require(schema, json!({"pattern": pattern}));
    }
    narrow_bounds(schema);
}

/// The engine is right only about inclusive bounds of moderate size. And whoever reads the answer
/// rounds it to a double, which must still be within an exclusive bound.
fn narrow_bounds(schema: &mut Map<String, Value>) {
    let mut take = |keyword| schema.shift_remove(keyword).and_then(|it| it.as_f64());
    let mut low = lowest(take("minimum"), take("exclusiveMinimum"));
    let negated = |bound: Option<f64>| bound.map(|it| 0.0 - it);
    let mut high = negated(lowest(
        negated(take("maximum")),
        negated(take("exclusiveMaximum")),
    ));
    // A multiple with more digits than a double holds would not read as one.
    if let Some(step) = schema.get("multipleOf").and_then(Value::as_f64) {
        let most = if step.fract() == 0.0 {
            EXACT_INTEGERS - 1.0
        } else {
            1e12
        };
        if high.is_none_or(|it| it > -most) && low.is_none_or(|it| it < most) {
            low = Some(low.map_or(-most, |it| it.max(-most)));
            high = Some(high.map_or(most, |it| it.min(most)));
        }
    }
    let mut range = Map::new();
    range.extend(low.map(|it| ("minimum".to_owned(), it.into())));
    range.extend(high.map(|it| ("maximum".to_owned(), it.into())));

    // The engine wants as many decimals as a bound has: up to 0.25, it takes 0.20 but not 0.2.
    let is_within =
        |it: &f64| low.is_none_or(|low| low <= *it) && high.is_none_or(|high| *it <= high);
    let shorter = low.into_iter().chain(high).flat_map(truncations);
    let shorter = shorter.filter(is_within);
    let mut choices: Vec<_> = shorter.map(|it| json!({"const": it})).collect();
    if choices.is_empty() || !admits(schema, &["number"]) {
        schema.extend(range);
    } else {
        choices.push(range.into());
        require(schema, json!({"anyOf": choices}));
    }
}

/// The lowest double that both lower bounds allow.
fn lowest(inclusive: Option<f64>, exclusive: Option<f64>) -> Option<f64> {
    let bounds = inclusive.into_iter().chain(exclusive.map(f64::next_up));
    Some(match bounds.reduce(f64::max)? {
        // It was rounded when it was read, and will be again when it is written.
        bound if bound <= -EXACT_INTEGERS => bound.next_up().next_up().max(-LARGEST_BOUND),
        bound if bound > 0.0 => bound.max(SMALLEST_BOUND),
        bound if bound > -SMALLEST_BOUND => 0.0,
        bound => bound,
    })
}

/// `number` cut after each of its decimals.
fn truncations(number: f64) -> Vec<f64> {
    let text = number.to_string();
    let first_decimal = text.find('.').map_or(text.len(), |point| point + 1);
    let ends = (first_decimal..text.len()).filter(|&end| text.as_bytes()[end] != b'0');
    ends.filter_map(|end| text[..=end].parse().ok()).collect()
}
