//! Stop strings, constraints, tools and reasoning, on toys that say what a test needs.

use std::ops::ControlFlow;

use ptero_runner_llama::{
    Answer, Chat, Error, Generation, Message, Model, Prompt, Stop, messages_from_json,
};
use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::toy::Toy;

const CALL: &str = r#"{"name": "weather", "arguments": {"city": "Oslo"}}"#;
/// What marks each family's template, and what its models write to call a tool.
const FAMILIES: [(&str, &[&str]); 3] = [
    ("", &["<tool_call>", CALL, "</tool_call>"]),
    ("<|tool_call|>", &["<|tool_call|>", "[ ", CALL, " ]"]),
    ("<|start_header_id|> ipython", &["<|python_tag|>", CALL]),
];

fn open(family: &'static str, script: &'static [&'static str]) -> Model {
    let toy = Toy {
        context: 2048,
        script,
        family,
        ..Toy::default()
    };
    Model::open(toy.write(tempfile::tempdir().unwrap().path())).unwrap()
}

fn generation(settings: Value) -> Result<Generation, Error> {
    let mut generation = Generation::default();
    generation.separate_reasoning = true;
    generation.update(settings.as_object().unwrap())?;
    Ok(generation)
}

/// Also checks that the stream adds up to the answer.
fn ask(model: &mut Model, settings: Value) -> Result<Answer, Error> {
    let (mut text, mut reasoning) = (String::new(), String::new());
    let answer = model.generate(Prompt::User("Hi"), &generation(settings)?, |token| {
        text.push_str(token.text);
        reasoning.push_str(token.reasoning);
        ControlFlow::Continue(())
    })?;
    assert_eq!((&text, &reasoning), (&answer.text, &answer.reasoning));
    Ok(answer)
}

fn tools(strict: bool) -> Value {
    let parameters =
        json!({"properties": {"city": {"enum": ["Rome", "Köln"]}}, "required": ["city"]});
    json!([
        {"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": strict}},
        {"type": "function", "function": {"name": "time"}},
    ])
}

#[test]
fn a_stop_string_spans_tokens_and_what_only_resembles_one_is_kept() {
    let mut model = open("", &[]);
    let answer = ask(&mut model, json!({"stop": ["zz", ", ca"]})).unwrap();
    assert_eq!((&*answer.text, answer.stop), ("Ok", Stop::StopString));
    let answer = ask(&mut model, json!({"stop": "fé!"})).unwrap();
    assert_eq!((&*answer.text, answer.stop), ("Ok, café", Stop::StopToken));
    let answer = ask(&mut model, json!({"stop": ", ca", "max_tokens": 4})).unwrap();
    assert_eq!((&*answer.text, answer.stop), ("Ok, ", Stop::MaxNewTokens));
}

#[test]
fn a_bias_changes_the_token_and_not_its_log_probability() {
    let settings = json!({"logit_bias": {"55": 9}, "top_logprobs": 2, "max_tokens": 1});
    let answer = ask(&mut open("", &[]), settings).unwrap();
    let total = (8_f32.exp() + 257.0).ln();
    let logprobs = &answer.logprobs[0];
    assert_eq!((&*answer.text, logprobs.top[0].0), ("7", u32::from(b'O')));
    assert!((logprobs.logprob + total).abs() < 1e-5);
    assert!((logprobs.top[0].1 - 8.0 + total).abs() < 1e-5);
}

#[test]
fn random_answers_keep_to_their_constraint() {
    let mut model = open("", &[]);
    let schema = json!({
        "type": "object",
        "properties": {"n": {"$ref": "#/$defs/n"}, "s": {"type": "string", "maxLength": 3}},
        "required": ["n", "s"],
        "$defs": {"n": {"type": "integer", "minimum": -5, "maximum": 17}},
    });
    for seed in 0..10 {
        let answer = ask(
            &mut model,
            json!({"json_schema": schema, "temperature": 9, "seed": seed}),
        );
        let value: Value = serde_json::from_str(&answer.unwrap().text).unwrap();
        assert!((-5..=17).contains(&value["n"].as_i64().unwrap()), "{value}");
        assert!(value["s"].as_str().unwrap().chars().count() <= 3, "{value}");
        assert_eq!(value.as_object().unwrap().len(), 2, "{value}");

        let settings =
            json!({"regex": "é/\"[0-9]{2}|x", "temperature": 9, "top_k": 50, "seed": seed});
        let Answer { text, stop, .. } = ask(&mut model, settings).unwrap();
        let digits = text.strip_prefix("é/\"").filter(|it| it.len() == 2);
        assert!(
            text == "x" || digits.unwrap().parse::<u8>().is_ok(),
            "{text}"
        );
        assert_eq!(stop, Stop::StopToken);
    }
    let settings = json!({"response_format": {"type": "json_object"}, "logit_bias": {"125": 20}});
    assert_eq!(ask(&mut model, settings).unwrap().text, "{}");
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let mut model = open("", &[]);
    for (settings, named) in [
        (
            json!({"json_schema": {"type": "array", "uniqueItems": true}}),
            "uniqueItems",
        ),
        (json!({"json_schema": {"$ref": "other.json"}}), "other.json"),
        (json!({"json_schema": 3}), "must be an object"),
        (json!({"regex": "(a"}), "unclosed group"),
        (
            json!({"regex": "a", "json_schema": {}}),
            "cannot be combined",
        ),
        (json!({"min_p": 2}), "min_p"),
        (json!({"stop": [""]}), "stop"),
        (json!({"top_logprobs": 21}), "at most 20"),
        (json!({"logit_bias": {"258": 1}}), "258"),
        (json!({"mirostat": 1}), "mirostat"),
        (json!({"tool_choice": "required"}), "no tool is defined"),
        (
            json!({"tools": tools(false), "tool_choice": "news"}),
            "news",
        ),
        (
            json!({"tools": [{"type": "web_search"}]}),
            "each tool must be",
        ),
    ] {
        let error = ask(&mut model, settings).unwrap_err().to_string();
        assert_contains(&error, &[named]);
        assert!(!error.contains("start:"), "{error}");
    }
}

#[test]
fn each_familys_call_comes_back_parsed() {
    for (family, script) in FAMILIES {
        let mut model = open(family, script);
        let answer = ask(&mut model, json!({"tools": tools(false)})).unwrap();
        let [call] = &answer.tool_calls[..] else {
            panic!("{answer:?}");
        };
        assert_eq!(
            (&*call.name, &call.arguments),
            ("weather", &json!({"city": "Oslo"}))
        );
        assert_eq!(answer.text, "");
        let answer = ask(
            &mut model,
            json!({"tools": tools(false), "tool_choice": "none"}),
        )
        .unwrap();
        assert!(answer.tool_calls.is_empty() && answer.text.contains(CALL));
    }
}

#[test]
fn a_forced_or_strict_call_is_held_to_its_schema() {
    let is_valid = |answer: &Answer| match &answer.tool_calls[..] {
        [call] if call.name == "time" => call.arguments == json!({}),
        [call] => [json!({"city": "Rome"}), json!({"city": "Köln"})].contains(&call.arguments),
        _ => false,
    };
    for (family, script) in FAMILIES {
        let mut model = open(family, script);
        for (seed, choice) in ["required", "required", "weather", "time"]
            .iter()
            .enumerate()
        {
            let settings = json!({"tools": tools(false), "tool_choice": choice, "temperature": 9, "seed": seed});
            let answer = ask(&mut model, settings).unwrap();
            assert!(is_valid(&answer) && answer.text.is_empty(), "{answer:?}");
            assert!(["required", &answer.tool_calls[0].name].contains(choice));
        }
        let settings = json!({"tools": tools(true), "parallel_tool_calls": false});
        let answer = ask(&mut model, settings).unwrap();
        assert!(is_valid(&answer), "{answer:?}");
    }
    let unforced = ask(&mut open("", &[]), json!({"tools": tools(true)}));
    assert_eq!(unforced.unwrap().text, "Ok, café");
}

#[test]
fn only_allowed_tools_are_called_though_all_are_shown() {
    let mut model = open("", FAMILIES[0].1);
    let all = ask(&mut model, json!({"tools": tools(false)})).unwrap();
    for mode in ["auto", "required"] {
        let allowed =
            json!({"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]});
        let choice = json!({"type": "allowed_tools", "allowed_tools": allowed});
        let answer = ask(
            &mut model,
            json!({"tools": tools(false), "tool_choice": choice}),
        )
        .unwrap();
        assert_eq!(answer.tool_calls[0].name, "time");
        assert_eq!(answer.stats.prompt_tokens, all.stats.prompt_tokens);
    }
}

#[test]
fn a_strict_call_may_follow_text() {
    const ROME: &str = "\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Rome\"}}\n";
    let mut model = open("", &["Let me see.", "<tool_call>", ROME, "</tool_call>"]);
    let answer = ask(&mut model, json!({"tools": tools(true)})).unwrap();
    assert_eq!((&*answer.text, answer.tool_calls.len()), ("Let me see.", 1));
}

#[test]
fn a_call_that_ends_unclosed_reasoning_counts_only_if_it_fits_a_strict_schema() {
    let mut model = open("", &["<think>", "Hm.", "<tool_call>", CALL, "</tool_call>"]);
    let answer = ask(&mut model, json!({"tools": tools(false)})).unwrap();
    assert_eq!((&*answer.reasoning, answer.tool_calls.len()), ("Hm.", 1));
    let answer = ask(&mut model, json!({"tools": tools(true)})).unwrap();
    assert!(answer.tool_calls.is_empty() && answer.stop == Stop::StopToken);
    assert_contains(&answer.notes[0], &["breaks the schema of `weather`"]);
    let any_city = json!([{"name": "weather", "parameters": {}}]);
    let answer = ask(
        &mut model,
        json!({"tools": any_city, "tool_choice": "required"}),
    )
    .unwrap();
    assert_eq!((&*answer.reasoning, answer.tool_calls.len()), ("Hm.", 1));
}

#[test]
fn arguments_keep_their_digits_in_the_answer_and_in_the_next_prompt() {
    const EXACT: &str =
        r#"{"name": "time", "args": {"a":123456789012345678901234,"b":3E89067666761390}}"#;
    let mut model = open("", &["<tool_call>", EXACT]);
    let generation = generation(json!({"tools": tools(false)})).unwrap();
    let mut chat = Chat::new(None);
    let answer = chat.send(&mut model, "Hi", &generation, |_| ControlFlow::Continue(()));
    let printed = serde_json::to_string(&answer.unwrap()).unwrap();
    let messages = messages_from_json(&json!(chat.messages())).unwrap();
    let ids = model.encode(Prompt::Messages(&messages), &generation.template);
    for text in [
        printed,
        model
            .tokenizer()
            .unwrap()
            .decode(&ids.unwrap())
            .replace(' ', ""),
    ] {
        assert_contains(
            &text,
            &[r#"{"a":123456789012345678901234,"b":3E89067666761390}"#],
        );
    }
}

#[test]
fn a_broken_call_comes_back_with_its_special_marker_and_a_note() {
    let mut model = open("<|tool_call|>", &["<|tool_call|>", "[{\"name\": 3"]);
    let answer = ask(&mut model, json!({"tools": tools(false)})).unwrap();
    assert_eq!(answer.text, "<|tool_call|>[{\"name\": 3");
    assert_contains(&answer.notes[0], &["looks like a tool call"]);
}

#[test]
fn with_tools_the_model_is_shown_the_schema_of_its_answer() {
    let mut model = open("", &[]);
    for (tools, is_shown) in [(tools(false), true), (json!([]), false)] {
        let settings = json!({"tools": tools, "json_schema": {"enum": ["tide"]}, "max_tokens": 1});
        ask(&mut model, settings).unwrap();
        let prompt = model.tokenizer().unwrap().decode(model.decoder().tokens());
        assert_eq!(
            prompt.contains(r#"{"enum":["tide"]}"#),
            is_shown,
            "{prompt}"
        );
    }
}

#[test]
fn a_continued_message_stays_one_message() {
    let mut model = open("", &[]);
    let generation = generation(json!({"continue_final_message": true})).unwrap();
    let mut chat = Chat::from_messages(vec![Message::user("Hi"), Message::assistant("Ok,")]);
    let answer = chat.reply(&mut model, &generation, |_| ControlFlow::Continue(()));
    assert_eq!(answer.unwrap().text, " café");
    assert_eq!(chat.messages()[1..], [Message::assistant("Ok, café")]);
}

#[test]
fn reasoning_that_opens_with_several_tokens_is_free_of_the_constraint() {
    let mut model = open(
        "</musing_think>",
        &["<musing", "_think>", "Hm.", "</musing_think>", "Yes"],
    );
    let answer = ask(&mut model, json!({"regex": "No"})).unwrap();
    assert_eq!((&*answer.reasoning, &*answer.text), ("Hm.", "No"));
}

#[test]
fn a_template_without_tools_still_shows_them_with_calls_and_results() {
    let mut model = open("", FAMILIES[0].1);
    let generation = generation(json!({"tools": tools(false)})).unwrap();
    let mut chat = Chat::new(Some("Be brief."));
    let go_on = |_: ptero_runner_llama::Token<'_>| ControlFlow::Continue(());
    let answer = chat.send(&mut model, "Hi", &generation, go_on).unwrap();
    chat.push(Message::tool(&answer.tool_calls[0].id, "12 degrees"));
    let counted = chat.count_tokens(&model, &generation).unwrap();
    let next = chat.reply(&mut model, &generation, go_on).unwrap();
    assert_eq!(next.stats.prompt_tokens, counted);
    assert_ne!(next.tool_calls[0].id, answer.tool_calls[0].id);
    let prompt = model
        .tokenizer()
        .unwrap()
        .decode(&model.decoder().tokens()[..counted]);
    assert_contains(
        &prompt,
        &[
            "Be brief.\n\nYou can call",
            "Köln",
            "Oslo",
            "user\n<tool_response>\n12 degrees",
        ],
    );
}

#[test]
fn reasoning_is_apart_on_request_and_free_of_the_constraint() {
    let mut model = open("", &["<think>", "\nHm. ", "</think>", "\n\nYes"]);
    let answer = ask(&mut model, json!({"stop": "."})).unwrap();
    assert_eq!((&*answer.reasoning, &*answer.text), ("Hm.", "Yes"));
    let answer = ask(&mut model, json!({"regex": "No"})).unwrap();
    assert_eq!((&*answer.reasoning, &*answer.text), ("Hm.", "No"));
    let whole = model.generate(Prompt::User("Hi"), &Generation::default(), |_| {
        ControlFlow::Continue(())
    });
    assert_eq!(whole.unwrap().text, "<think>\nHm. </think>\n\nYes");
}

#[test]
fn a_runaway_answer_leaves_the_earlier_turns() {
    let toy = Toy {
        endless: true,
        ..Toy::default()
    };
    let mut model = Model::open(toy.write(tempfile::tempdir().unwrap().path())).unwrap();
    let mut chat = Chat::from_messages(vec![Message::user("I am Ada."), Message::assistant("Hi")]);
    let answer = chat.send(&mut model, "Count", &Generation::default(), |_| {
        ControlFlow::Continue(())
    });
    let answer = answer.unwrap();
    assert_eq!((answer.stop, answer.dropped_turns), (Stop::ContextFull, 0));
}

#[test]
fn messages_are_read_as_clients_send_them() {
    let call =
        json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}});
    let messages = json!([
        {"role": "developer", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": null, "refusal": null, "annotations": [], "tool_calls": [call]},
    ]);
    let called = Message::assistant("").with_tool_call("c", "f", json!({"x": 1}));
    assert_eq!(
        messages_from_json(&messages).unwrap(),
        [Message::system("a"), called]
    );
    for wrong in [
        json!({"role": "user", "content": [{"type": "image_url"}]}),
        json!({"role": "user"}),
        json!({"role": "king", "content": ""}),
        json!(3),
    ] {
        let error = messages_from_json(&json!([wrong])).unwrap_err();
        assert_contains(&error.to_string(), &["messages[0]"]);
    }
}
