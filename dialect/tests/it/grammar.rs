//! The grammar, as `llguidance` reads it, lets through what a template renders and only whole calls.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use ptero_dialect::{Engine, Phase, Reply, Tool, Toolbox};
use ptero_tokenizer::Message;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::round_trip::written;
use crate::support::{learn, own_template, own_templates, toolbox};

/// They follow the 256 bytes. The first ends the answer.
const SPECIAL: [&str; 12] = [
    "<eos>",
    "<|q|>",
    "<|call>",
    "<call|>",
    "[RUN]",
    "[WITH]",
    "</v>",
    "<|channel|>",
    "<|message|>",
    "<|start|>",
    "<|end|>",
    "<|constrain|>",
];
const END: u32 = 256;

struct Bytes(ParserFactory);

impl Engine for Bytes {
    fn json(&self, schema: &Value, _: bool) -> Result<String, String> {
        let mut schema = schema.clone();
        if schema.get("properties").is_some() {
            schema["additionalProperties"] = false.into();
        }
        schema["x-guidance"] =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        Ok(format!("%json {schema}"))
    }

    fn special_token(&self, text: &str) -> Option<u32> {
        (END..).zip(SPECIAL).find(|it| it.1 == text).map(|it| it.0)
    }
}

impl Bytes {
    fn new() -> Self {
        let marked = SPECIAL.map(|it| [&[TokTrie::SPECIAL_TOKEN_MARKER], it.as_bytes()].concat());
        let bytes = (0..=255).map(|it: u8| if it < 0xFF { vec![it] } else { Vec::new() });
        let words: Vec<_> = bytes.chain(marked).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, END), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new(&tokens, Default::default(), &[]).unwrap();
        factory.quiet();
        Self(factory)
    }

    fn matcher(&self, toolbox: &Toolbox) -> Matcher {
        let lark = toolbox.grammar(None, self).unwrap();
        let parser = self
            .0
            .create_parser(TopLevelGrammar::from_lark(lark.clone()));
        Matcher::new(Ok(parser.unwrap_or_else(|error| panic!("{error}\n{lark}"))))
    }
}

fn accepts(matcher: &Matcher, mut text: &str) -> bool {
    let mut matcher = matcher.deep_clone();
    while !text.is_empty() {
        let special = (END..).zip(SPECIAL).find(|it| text.starts_with(it.1));
        let (id, len) = special.map_or((text.as_bytes()[0].into(), 1), |it| (it.0, it.1.len()));
        if matcher.consume_token(id).is_err() {
            return false;
        }
        text = &text[len..];
    }
    matcher.is_accepting().unwrap()
}

#[test]
fn random_forced_answers_are_valid_calls_in_every_form() {
    let engine = Bytes::new();
    let definition = json!({"name": "f", "strict": true, "parameters": {
        "properties": {
            "a": {"enum": ["7", "x y"]},
            "b": {"anyOf": [{"$ref": "#/$defs/small"}, {"type": "null"}]},
            "c": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
            "d": {"type": "string", "pattern": "^[a-z]{2}$"},
        },
        "required": ["a", "d"],
        "$defs": {"small": {"type": "integer", "minimum": 1, "maximum": 9}},
    }});
    let rng = &mut ChaCha8Rng::seed_from_u64(4);
    for (name, source) in own_templates() {
        let dialect = learn(&source).unwrap().1;
        let mut toolbox = Toolbox::new(&dialect, vec![Tool::new(&definition).unwrap()]);
        toolbox.forced = true;
        toolbox.parallel = false;
        let fresh = engine.matcher(&toolbox);
        for _ in 0..4 {
            let mut matcher = fresh.deep_clone();
            let mut bytes = Vec::new();
            while !matcher.is_stopped() {
                let mask = matcher.compute_mask().unwrap_or_else(|error| {
                    panic!(
                        "{name}: {error}\n{}",
                        toolbox.grammar(None, &engine).unwrap()
                    )
                });
                let id = *mask.to_list().choose(rng).unwrap();
                matcher.consume_token(id).unwrap();
                match id.checked_sub(END) {
                    Some(0) => break,
                    Some(index) => bytes.extend(SPECIAL[index as usize].bytes()),
                    None => bytes.push(id as u8),
                }
            }
            let text = String::from_utf8(bytes).unwrap();
            let mut reply = Reply::new(
                dialect.markers().clone(),
                Phase::Opening,
                &[],
                Some(&toolbox),
            );
            reply.push(&text);
            let calls = reply.finish(true).calls;
            assert!(
                calls.len() == 1 && reply.text.is_empty(),
                "{name}: {text:?}"
            );
            let found = &calls[0].arguments;
            let is_valid = (found["a"] == "7" || found["a"] == "x y")
                && (found["b"].is_null() || matches!(found["b"].as_i64(), Some(1..=9)))
                && found.get("c").is_none_or(Value::is_array)
                && found["d"].as_str().is_some_and(|it| it.len() == 2);
            assert!(is_valid, "{name}: {text:?} gave {found}");
        }
    }
}

#[test]
fn text_may_lead_up_to_calls_as_the_template_writes_them_but_not_to_wrong_ones() {
    let engine = Bytes::new();
    // These write other JSON than the engine, or another order than their models.
    let others = [
        "sorted keys",
        "whole calls",
        "fenced text",
        "Python dict",
        "channels",
        "escaped tags",
    ];
    for (name, source) in own_templates()
        .into_iter()
        .filter(|it| !others.contains(&&*it.0))
    {
        let (template, dialect) = learn(&source).unwrap();
        let matcher = engine.matcher(&toolbox(&dialect));
        let answer = |days: Value| {
            let first = json!({"city": "a <b> c", "days": days, "exact": true});
            let calls = [("get_tide", first), ("web-search", json!({}))];
            written(&template, &calls, &Message::assistant("So <"))
                .unwrap()
                .1
        };
        assert!(accepts(&matcher, "Only text."), "{name}");
        assert!(
            accepts(&matcher, &answer(json!(3))),
            "{name}: {}",
            answer(json!(3))
        );
        assert!(!accepts(&matcher, &answer(json!("many"))), "{name}");
    }
}

#[test]
fn what_a_form_cannot_enforce_is_refused_by_name_if_the_tool_is_strict() {
    let dialect = learn(&own_template("parameter tags")).unwrap().1;
    let grammar = |strict| {
        let definition = json!({"name": "f", "strict": strict, "parameters": {"minProperties": 1}});
        Toolbox::new(&dialect, vec![Tool::new(&definition).unwrap()]).grammar(None, &Bytes::new())
    };
    assert!(
        grammar(true)
            .unwrap_err()
            .to_string()
            .contains("`f`, `minProperties`")
    );
    assert!(grammar(false).is_ok());
}
