//! An answer that ends is valid under its JSON schema, or the schema is refused by name.

use std::ops::ControlFlow;

use ptero_runner_llama::{Answer, Error, ErrorKind, Explain, Model, Request, Stop};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use crate::support::toy::{END, Toy};
use crate::support::{assert_contains, oracle};

fn open() -> Model {
    let toy = Toy {
        context: 1024,
        ..Toy::default()
    };
    Model::open(toy.write(tempfile::tempdir().unwrap().path())).unwrap()
}

fn ask(model: &mut Model, request: Value) -> Result<Answer, Error> {
    Request::parse(model, &request.to_string())?.answer(model, |_| ControlFlow::Continue(()))
}

/// Draws almost evenly among the allowed bytes, with a push towards those that end something.
fn draw(model: &mut Model, schema: &Value, seed: u64) -> Result<Answer, Error> {
    let request = json!({
        "prompt_ids": [1], "json_schema": schema, "temperature": 9, "seed": seed, "max_tokens": 120,
        "logit_bias": {"34": 35, "44": 9, "93": 9, "125": 9, "32": "-inf", "10": "-inf"},
    });
    ask(model, request)
}

/// Whether the grammar lets an answer be exactly `text`.
fn allows(model: &mut Model, schema: &Value, text: &str) -> bool {
    let request = json!({"prompt_ids": [1], "json_schema": schema, "max_tokens": 60});
    let mut request = Request::parse(model, &request.to_string()).unwrap();
    let ids: Vec<_> = [1]
        .into_iter()
        .chain(text.bytes().map(u32::from))
        .chain([END])
        .collect();
    let steps = (2..=ids.len()).map(|len| (ids[..len].to_vec(), 99.0));
    request.generation.rules.sequence_bias = steps.collect();
    let answer = request.answer(model, |_| ControlFlow::Continue(()));
    answer.unwrap().text == text
}

#[test]
fn bounds_are_exact_on_both_sides() {
    let mut model = open();
    for (bounds, valid, invalid) in [
        (
            json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
            &["0.5", "0.4", "0.001"][..],
            &["0", "0.0", "-0", "0.51"][..],
        ),
        (
            json!({"type": "number", "minimum": -0.25, "exclusiveMaximum": 0}),
            &["-0.25", "-0.2", "-0.1"],
            &["-0", "0", "-0.26"],
        ),
        (
            json!({"type": "number", "minimum": 0.1, "exclusiveMaximum": 0.15}),
            &["0.1", "0.14", "0.149"],
            &["0.15", "0.1499999999999999999999"],
        ),
        (
            json!({"type": "number", "minimum": 1, "exclusiveMinimum": true, "maximum": 1e308}),
            &["1.5", "2", "123456789012"],
            &["1", "1.0"],
        ),
        (
            json!({"type": "integer", "exclusiveMinimum": -1.5, "exclusiveMaximum": 3}),
            &["-1", "2"],
            &["-2", "3"],
        ),
        (
            json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}),
            &["-1234567890123456789", "1234567890123456789"],
            &["18446744073709551616"],
        ),
        (
            json!({"type": "number", "multipleOf": 0.01}),
            &["0.07", "19.99", "3"],
            &["0.075"],
        ),
        (json!({"type": "number"}), &["3E89067666761390"], &["1."]),
        (
            json!({"type": "string", "format": "date"}),
            &[r#""2024-02-29""#, r#""2000-02-29""#, r#""2023-02-28""#],
            &[r#""2023-02-29""#, r#""1900-02-29""#],
        ),
    ] {
        for text in valid.iter().chain(invalid) {
            let is_allowed = allows(&mut model, &bounds, text);
            assert_eq!(is_allowed, valid.contains(text), "{text} under {bounds}");
        }
    }
}

#[test]
fn a_refusal_names_the_keyword_its_place_and_a_fix() {
    let mut model = open();
    let email = json!({"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z]+$"});
    for (schema, parts) in [
        (
            json!({"properties": {"to": email}}),
            &["`pattern`", "#/properties/to", "look-ahead"][..],
        ),
        (json!({"pattern": r"\bx"}), &["`pattern`", "word boundary"]),
        (
            json!({"pattern": "(.{999}){999}"}),
            &["`pattern`", "repeats"],
        ),
        (
            json!({"enum": [1234567890123456789_u64]}),
            &["`enum`", "1234567890123456789"],
        ),
        (json!({"const": {"a": [-1e23]}}), &["`const`"]),
        (json!({"minimum": 1e19}), &["`minimum`"]),
        (
            json!({"type": "object", "minProperties": 2}),
            &["`minProperties`"],
        ),
        (
            json!({"items": {"uniqueItems": true}}),
            &["`uniqueItems`", "#/items"],
        ),
        (
            json!({"$ref": "#/x/y", "x": {"y": {"not": {}}}}),
            &["`not`", "#/x/y"],
        ),
        (
            json!({"propertyNames": {"maxLength": 1}}),
            &["`propertyNames`"],
        ),
        (json!({"type": "text"}), &["`type`"]),
        (
            json!({"$ref": "file:///none.json"}),
            &["`$ref`", "none.json"],
        ),
    ] {
        let error = draw(&mut model, &schema, 0).unwrap_err();
        assert_contains(&error.to_string(), parts);
        assert!(error.kind() == ErrorKind::Schema && error.problem().fix.is_some());
    }
    let overlapping = json!({"oneOf": [{"type": "number"}, {"type": "integer"}]});
    let error = draw(&mut model, &overlapping, 0).unwrap_err();
    assert_contains(&error.to_string(), &["`oneOf`", "anyOf"]);
}

#[test]
fn a_keyword_that_rules_nothing_out_is_accepted() {
    let mut model = open();
    let record =
        json!({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}});
    let tuple = json!({"items": [{"const": 1}], "additionalItems": false, "uniqueItems": false});
    let unused = json!({"$defs": {"a/b": {"const": 1}, "c": {"not": {}}}, "$ref": "#/$defs/a~1b"});
    for (schema, valid, invalid) in [
        (
            json!({"type": "string", "format": "path", "examples": 1}),
            r#""a""#,
            "1",
        ),
        (record, r#"{"a":true}"#, r#"{"a":1}"#),
        (tuple, "[1]", "[1,1]"),
        (
            json!({"prefixItems": [{"const": 1}], "additionalItems": false}),
            "[1,2]",
            "[2]",
        ),
        (unused, "1", "2"),
    ] {
        assert!(allows(&mut model, &schema, valid), "{schema}");
        assert!(!allows(&mut model, &schema, invalid), "{schema}");
    }
}

#[test]
fn a_schema_that_would_take_long_is_refused_at_once() {
    let names = |count: usize| (0..count).map(|it| it.to_string());
    let optional: Map<_, _> = names(3000).map(|name| (name, true.into())).collect();
    let link = |number: usize| json!({"$ref": format!("#/$defs/{number}")});
    let doubling = (1..40).map(|next| json!({"allOf": [link(next), link(next)]}));
    let doubling: Vec<_> = doubling.chain([json!({"type": "null"})]).collect();
    let mut model = open();
    for (schema, named) in [
        (
            json!({"allOf": vec![link(29); 999], "$defs": doubling}),
            "written out",
        ),
        (
            json!({"required": names(20_000).collect::<Value>()}),
            "`required`",
        ),
        (json!({"enum": names(30_000).collect::<Value>()}), "`enum`"),
        (json!({"anyOf": vec![true; 6000]}), "objects"),
        (
            json!({"properties": optional, "minProperties": 1}),
            "`minProperties`",
        ),
        (json!({"$ref": "#/$defs/0", "$defs": doubling}), "`$ref`"),
        (
            json!({"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
            "circle",
        ),
    ] {
        assert_contains(
            &draw(&mut model, &schema, 0).unwrap_err().to_string(),
            &[named],
        );
    }
}

#[test]
fn a_cancelled_request_does_not_wait_for_its_grammar() {
    // Only the engine finds that these branches overlap.
    let schema = json!({"oneOf": [{"type": "number"}, {"type": "integer"}]});
    let mut model = open();
    let request = json!({"prompt_ids": [1], "json_schema": schema});
    let request = Request::parse(&model, &request.to_string()).unwrap();
    request.generation.cancel.cancel();
    let answer = request.answer(&mut model, |_| ControlFlow::Continue(()));
    assert_eq!(answer.unwrap().stop, Stop::Cancelled);
}

#[test]
fn an_invalid_answer_is_an_error() {
    // The grammar takes the escape for another key than `a`.
    let schema = json!({"properties": {"a": {"const": 1}}, "additionalProperties": true});
    let mut model = open();
    let request = json!({"prompt_ids": [1], "json_schema": schema});
    let mut request = Request::parse(&model, &request.to_string()).unwrap();
    let ids: Vec<_> = r#"{"\u0061":2}"#.bytes().map(u32::from).collect();
    let steps = (1..=ids.len()).map(|len| ([&[1], &ids[..len]].concat(), 99.0));
    request.generation.rules.sequence_bias = steps.collect();
    let answer = request.answer(&mut model, |_| ControlFlow::Continue(()));
    assert_contains(&answer.unwrap_err().to_string(), &["not valid", "/a"]);
}

#[test]
fn a_cycle_that_the_schema_demands_is_written_whole() {
    let zeros = json!({"type": "array", "items": {"const": 0}, "minItems": 300, "maxItems": 300});
    let bias = json!({"32": "-inf", "10": "-inf"});
    let request = json!({"prompt_ids": [1], "json_schema": zeros, "logit_bias": bias});
    let answer = ask(&mut open(), request).unwrap();
    assert_eq!((answer.stop, answer.text.len()), (Stop::StopToken, 601));
}

fn number_schema(rng: &mut ChaCha8Rng) -> Value {
    const BOUNDS: [f64; 14] = [
        -1e30, -100.0, -2.5, -1.0, -0.25, 0.0, 0.0, 1e-9, 0.1, 0.15, 0.5, 1.0, 12.75, 1e17,
    ];
    let mut schema = json!({"type": (["number", "number", "integer"].choose(rng))});
    let low = rng.random_range(0..BOUNDS.len() - 1);
    let high = (low + rng.random_range(1..4)).min(BOUNDS.len() - 1);
    for (keywords, bound) in [
        (["minimum", "exclusiveMinimum", "title"], low),
        (["maximum", "exclusiveMaximum", "default"], high),
    ] {
        schema[*keywords.choose(rng).unwrap()] = BOUNDS[bound].into();
    }
    if rng.random_bool(0.2) {
        schema["multipleOf"] = (*[0.01, 0.25, 0.5, 2.0, 3.0].choose(rng).unwrap()).into();
    }
    schema
}

fn random_schema(rng: &mut ChaCha8Rng, depth: u32) -> Value {
    let kind = rng.random_range(0..if depth < 2 { 14 } else { 8 });
    let count = rng.random_range(0..3);
    let mut inner = || random_schema(rng, depth + 1);
    match kind {
        0..=3 => number_schema(rng),
        4 => json!({"type": "string", "minLength": count, "maxLength": 3}),
        5 => json!({"type": "string", "pattern": (["^[a-c]{2}$", r"^\d+x$", "^(a/b|é)$"][count])}),
        6 => json!({"type": "string", "format": (["date", "ipv4", "uuid"][count])}),
        7 => json!({"enum": [null, "a\"b", 0.1, 9007199254740991_u64, [1.5], {"k": true}]}),
        8 => {
            json!({"type": "array", "prefixItems": [inner()], "items": inner(), "minItems": count, "maxItems": 3})
        }
        9 => {
            json!({"type": "object", "properties": {"a": inner(), "b": inner()}, "required": (["a", "b"][..count])})
        }
        10 => {
            json!({"type": "object", "additionalProperties": inner(), "minProperties": count, "maxProperties": 2})
        }
        11 => json!({(["anyOf", "anyOf", "oneOf"][count]): [inner(), inner()]}),
        12 => json!({"allOf": [number_schema(rng), number_schema(rng)]}),
        _ => json!({"$ref": "#/$defs/shared", "maximum": 0.75}),
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_answer_that_ends_is_valid_for_pythons_jsonschema() {
    let mut model = open();
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut ended = Vec::new();
    for _ in 0..120 {
        let mut schema = random_schema(&mut rng, 0);
        schema["$defs"] = json!({"shared": number_schema(&mut rng)});
        for seed in 0..3 {
            match draw(&mut model, &schema, seed) {
                Ok(answer) if answer.stop.is_cut() => {}
                Ok(answer) => ended.push((schema.clone(), answer.text)),
                Err(error) => {
                    let told = error.to_string();
                    let reasons = ["`oneOf`", "`minProperties`", "no text satisfies"];
                    assert!(
                        reasons.iter().any(|it| told.contains(it)),
                        "{schema}: {told}"
                    );
                    break;
                }
            }
        }
    }
    assert!(ended.len() > 200, "only {} answers ended", ended.len());
    let faults = oracle("json_schema.py", &json!(ended));
    for (index, (schema, text)) in ended.iter().enumerate() {
        assert_eq!(
            faults.get(index),
            Some(&Value::Null),
            "{text} under {schema}"
        );
    }
}
