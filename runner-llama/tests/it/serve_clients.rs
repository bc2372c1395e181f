//! What today's clients ask of `serve`: the Responses route, the tokenizer and optional fields.

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::server::{Reply, Server};
use crate::support::toy::{ANSWER, START, Toy};

const CHAT: &str = "chat/completions";
const THINKS_AND_CALLS: &[&str] = &[
    "<think>",
    "Hm.",
    "</think>",
    "<tool_call>",
    r#"{"name": "weather", "#,
    r#""arguments": {"city": "Oslo"}}"#,
    "</tool_call>",
];

fn start(script: &'static [&'static str]) -> Server {
    let toy = Toy {
        script,
        context: 4096,
        ..Toy::default()
    };
    Server::start(Sandbox::with_toy(toy), "")
}

fn chat(mut fields: Value) -> Value {
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    fields
}

fn weather() -> Value {
    json!({"type": "function", "name": "weather", "parameters": {"type": "object"}})
}

/// The events of a streamed response, which must be named and numbered.
fn events(reply: &Reply) -> Vec<Value> {
    let field = |name| {
        reply
            .body
            .lines()
            .filter_map(move |it| it.strip_prefix(name))
    };
    let read = |(number, (name, data)): (usize, (&str, &str))| {
        let event: Value = serde_json::from_str(data).unwrap();
        assert_eq!(event["type"], name);
        assert_eq!(event["sequence_number"], number);
        event
    };
    field("event: ")
        .zip(field("data: "))
        .enumerate()
        .map(read)
        .collect()
}

fn input_tokens(server: &Server, request: &Value) -> Value {
    server.post("responses", request).json(200)["usage"]["input_tokens"].take()
}

#[test]
fn a_response_comes_whole_or_as_events() {
    let server = start(&[]);
    let request = json!({"model": "any", "input": "Hi", "include": [], "metadata": {"k": "v"}});
    let whole = server.post("responses", &request).json(200);
    assert_eq!(whole["status"], "completed");
    assert_eq!(whole["metadata"], request["metadata"]);
    assert_eq!(whole["usage"]["total_tokens"], 30);
    assert_eq!(whole["notes"], Value::Null);
    let part = json!({"type": "output_text", "text": ANSWER, "annotations": [], "logprobs": []});
    assert_eq!(whole["output"][0]["content"], json!([part]));

    let request = json!({"input": "Hi", "stream": true, "max_output_tokens": 2});
    let events = events(&server.post("responses", &request));
    let names: Vec<_> = events
        .iter()
        .map(|it| it["type"].as_str().unwrap())
        .collect();
    let expected = [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "incomplete",
    ];
    assert_eq!(names, expected.map(|name| format!("response.{name}")));
    let response = &events[9]["response"];
    assert_eq!(
        response["incomplete_details"]["reason"],
        "max_output_tokens"
    );
    assert_eq!(response["output"], json!([events[8]["item"]]));
    assert_eq!(events[4]["item_id"], events[8]["item"]["id"]);
    assert_eq!(events[6]["text"], "Ok");

    let format =
        json!({"type": "json_schema", "name": "n", "strict": true, "schema": {"const": 7}});
    let request = json!({"input": "Hi", "text": {"format": format}});
    let whole = server.post("responses", &request).json(200);
    assert_eq!(whole["output"][0]["content"][0]["text"], "7");
}

#[test]
fn reasoning_and_calls_are_items_that_can_be_sent_back() {
    let server = start(THINKS_AND_CALLS);
    let request = json!({"input": "Hi", "tools": [weather()], "stream": true});
    let events = events(&server.post("responses", &request));
    let response = &events.last().unwrap()["response"];
    let [reasoning, call] = &response["output"].as_array().unwrap()[..] else {
        panic!("{response}");
    };
    assert_eq!(reasoning["content"][0]["text"], "Hm.");
    assert_eq!(call["name"], "weather");
    let arguments: Value = call["arguments"].as_str().unwrap().parse().unwrap();
    assert_eq!(arguments, json!({"city": "Oslo"}));

    // All three ways to go on give the prompt of the same chat completion.
    let question = json!({"role": "user", "content": [{"type": "input_text", "text": "Hi"}]});
    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Rain"});
    let reference = |item: &Value| json!({"type": "item_reference", "id": item["id"]});
    let function = json!({"name": "weather", "arguments": call["arguments"]});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "Hm.",
         "tool_calls": [{"id": call["call_id"], "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": call["call_id"], "content": "Rain"},
    ]);
    let completion = server.post(CHAT, &json!({"messages": messages})).json(200);
    for request in [
        json!({"input": [question, reasoning, call, result]}),
        json!({"input": [question, reference(reasoning), reference(call), result]}),
        json!({"input": [result], "previous_response_id": response["id"]}),
    ] {
        assert_eq!(
            input_tokens(&server, &request),
            completion["usage"]["prompt_tokens"]
        );
    }
}

#[test]
fn a_response_is_remembered_only_for_its_user_and_only_if_stored() {
    let server = start(&[]);
    let ask = |request: Value| server.post("responses", &request);
    let kept = ask(json!({"input": "Hi", "user": "a"})).json(200);
    let unkept = ask(json!({"input": "Hi", "user": "a", "store": false})).json(200);
    let follow = |response: &Value, user| {
        ask(json!({"input": "And?", "user": user, "previous_response_id": response["id"]}))
    };
    follow(&kept, "a").json(200);
    for refused in [follow(&kept, "b"), follow(&unkept, "a")] {
        assert_eq!(
            refused.json(400)["error"]["code"],
            "previous_response_not_found"
        );
    }
}

#[test]
fn a_refused_field_of_a_response_has_the_name_that_the_client_used() {
    let server = start(&[]);
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]);
    for (mut request, param) in [
        (json!({"max_output_tokens": -1}), "max_output_tokens"),
        (json!({"text": {"format": {"type": "yaml"}}}), "text.format"),
        (json!({"text": {"colour": 1}}), "text.colour"),
        (json!({"tools": [{"type": "web_search"}]}), "tools"),
        (json!({"background": true}), "background"),
        (json!({"input": image}), "input"),
        (json!({"input": [7]}), "input"),
        (
            json!({"input": [{"role": "judge", "content": "Hi"}]}),
            "input",
        ),
    ] {
        if request["input"].is_null() {
            request["input"] = "Hi".into();
        }
        let error = &server.post("responses", &request).json(400)["error"];
        assert_eq!(error["param"], param, "{error}");
    }
}

#[test]
fn tokens_that_are_held_back_make_no_chunk() {
    let server = start(THINKS_AND_CALLS);
    let request =
        chat(json!({"tools": [{"type": "function", "function": weather()}], "stream": true}));
    let chunks = server.post(CHAT, &request).chunks();
    let deltas: Vec<_> = chunks.iter().map(|it| &it["choices"][0]["delta"]).collect();
    assert_eq!(deltas.len(), 3, "{deltas:?}");
    assert_eq!(
        *deltas[0],
        json!({"role": "assistant", "reasoning_content": "Hm."})
    );
    assert_eq!(deltas[1]["tool_calls"][0]["function"]["name"], "weather");
    assert!(deltas.iter().all(|delta| delta.get("content").is_none()));
}

#[test]
fn valid_fields_are_honoured_or_noted() {
    let server = start(&[]);
    for (fields, is_noted) in [
        (json!({"service_tier": "default"}), false),
        (json!({"service_tier": "flex"}), true),
        (json!({"verbosity": "low"}), true),
        (json!({"prompt_cache_retention": "24h"}), true),
        (json!({"store": true}), true),
        (json!({"store": false}), false),
    ] {
        let name = fields.as_object().unwrap().keys().next().unwrap().clone();
        let answer = server.post(CHAT, &chat(fields)).json(200);
        assert_eq!(answer["choices"][0]["message"]["content"], ANSWER);
        assert_eq!(
            answer["notes"].to_string().contains(&name),
            is_noted,
            "{answer}"
        );
    }
    let chunks = server
        .post(CHAT, &chat(json!({"store": true, "stream": true})))
        .chunks();
    assert_contains(
        &chunks.last().unwrap()["notes"].to_string(),
        &["store", "no effect"],
    );

    server
        .post(CHAT, &chat(json!({"reasoning_effort": "low"})))
        .json(200);
    let plain = server.post(CHAT, &chat(json!({"logprobs": false, "top_logprobs": 0})));
    assert_eq!(plain.json(200)["choices"][0]["logprobs"], Value::Null);
}

#[test]
fn each_prompt_of_a_list_gets_a_choice() {
    let server = start(&[]);
    let mut request = json!({"prompt": ["0", [53], "78"], "max_tokens": 2});
    let whole = server.post("completions", &request).json(200);
    assert_eq!(whole["usage"]["total_tokens"], 4 + 6);
    request["stream"] = true.into();
    let chunks = server.post("completions", &request).chunks();
    for (index, text) in ["12", "67", "90"].into_iter().enumerate() {
        assert_eq!(whole["choices"][index]["text"], text);
        assert_eq!(whole["choices"][index]["index"], index);
        let choices = chunks.iter().map(|chunk| &chunk["choices"][0]);
        let own = choices.filter(|choice| choice["index"] == index);
        assert_eq!(
            own.map(|it| it["text"].as_str().unwrap())
                .collect::<String>(),
            text
        );
    }
    let one_too_long = json!({"prompt": ["0", "1".repeat(5000)]});
    server.post("completions", &one_too_long).json(400);
}

#[test]
fn tokenize_counts_what_an_answer_would_read() {
    let server = start(&[]);
    let post = |path: &str, body: Value| server.ask(&format!("POST {path}"), "", &body.to_string());
    let request = chat(json!({"tools": [{"type": "function", "function": weather()}]}));
    let counted = post("/tokenize", request.clone()).json(200);
    assert_eq!(
        counted["count"],
        server.post(CHAT, &request).json(200)["usage"]["prompt_tokens"]
    );
    assert_eq!(counted["max_model_len"], 4096);

    let tokens = post("/tokenize", json!({"prompt": "<|im_start|>é"})).json(200)["tokens"].take();
    assert_eq!(tokens, json!([START, 0xC3, 0xA9]));
    assert_eq!(
        post("/detokenize", json!({"tokens": tokens})).json(200)["content"],
        "<|im_start|>é"
    );
    let pieces = post("/tokenize", json!({"content": "a", "with_pieces": true})).json(200);
    assert_eq!(pieces["tokens"], json!([{"id": 97, "piece": "a"}]));
    post("/tokenize", json!({})).json(400);
    post("/detokenize", json!({"tokens": [9999]})).json(400);
}

#[test]
fn an_overflow_has_the_words_that_clients_know_and_the_tools_share() {
    let server = start(&[]);
    let function = json!({"name": "long", "description": "x".repeat(5000)});
    let request = chat(json!({"tools": [{"type": "function", "function": function}]}));
    let count = |request: &Value| {
        let reply = server.ask("POST /tokenize", "", &request.to_string());
        reply.json(200)["count"].as_u64().unwrap()
    };
    let share = format!(
        "tools take {} of",
        count(&request) - count(&chat(json!({})))
    );
    let error = &server.post(CHAT, &request).json(400)["error"];
    assert_eq!(error["code"], "context_length_exceeded");
    let known = [
        "prompt is too long",
        "This model's maximum context length is 4096",
        &share,
    ];
    assert_contains(error["message"].as_str().unwrap(), &known);
}

#[test]
fn a_cached_prefix_serves_only_its_owner_and_outlives_a_side_request() {
    let toy = Toy {
        context: 512,
        ..Toy::default()
    };
    let server = Server::start(Sandbox::with_cached_toy(toy), "");
    let cached = |text: &str, mut request: Value| {
        request["messages"] = json!([{"role": "user", "content": text}]);
        let usage = &server.post(CHAT, &request).json(200)["usage"];
        let cached = &usage["prompt_tokens_details"]["cached_tokens"];
        cached.as_f64().unwrap() / usage["prompt_tokens"].as_f64().unwrap()
    };
    let secret = "My code is 4711. ".repeat(20);
    let owner = json!({"user": "a", "safety_identifier": "b", "prompt_cache_key": "c"});
    assert_eq!(cached(&secret, owner.clone()), 0.0);
    for field in ["user", "safety_identifier", "prompt_cache_key"] {
        let mut other = owner.clone();
        other[field] = "other".into();
        assert_eq!(cached(&secret, other), 0.0, "{field}");
    }
    assert_eq!(cached(&secret, json!({})), 0.0);
    cached("Give this chat a title.", owner.clone());
    assert!(cached(&secret, owner) > 0.9);
}

#[test]
fn a_file_that_is_overwritten_gives_no_answer_and_shows_in_the_health() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let file = sandbox.path().join("toy.pte");
    let bytes = std::fs::read(&file).unwrap();
    let server = Server::start(sandbox, "");
    let health = || server.ask("GET /health", "", "").status;
    server.post(CHAT, &chat(json!({}))).json(200);

    std::fs::write(&file, &bytes[..bytes.len() / 2]).unwrap();
    let error = &server.post(CHAT, &chat(json!({}))).json(503)["error"];
    assert_eq!(error["code"], "model_changed");
    assert_contains(error["fix"].as_str().unwrap(), &["rename"]);
    assert_eq!(health(), 503);
}
