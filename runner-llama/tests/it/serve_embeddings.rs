//! `serve` with several files, `/v1/embeddings` and `/v1/rerank`.

use serde_json::{Value, json};

use crate::embed_command::sandbox;
use crate::support::assert_contains;
use crate::support::server::Server;
use crate::support::toy::{ANSWER, END, START};

fn start() -> Server {
    Server::start(sandbox(), "letters.pte scorer.pte")
}

#[track_caller]
fn assert_refused(server: &Server, path: &str, request: Value, status: u16, words: &[&str]) {
    let error = server.post(path, &request).json(status)["error"].to_string();
    assert_contains(&error, words);
}

#[test]
fn a_request_picks_its_model_by_name_or_by_its_route() {
    let mut server = start();
    let models = server.ask("GET /v1/models", "", "").json(200);
    let listed = models["data"].as_array().unwrap().iter();
    let listed: Value = listed.map(|it| json!([it["id"], it["task"]])).collect();
    assert_eq!(
        listed,
        json!([
            ["toy", "generate"],
            ["letters", "embed"],
            ["scorer", "rerank"]
        ])
    );
    assert_eq!(
        server.ask("GET /v1/models/letters", "", "").json(200)["dimensions"],
        28
    );

    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    let answer = server.post("chat/completions", &chat).json(200);
    assert_eq!(answer["choices"][0]["message"]["content"], ANSWER);
    for name in [
        json!(null),
        json!(""),
        json!("letters.pte"),
        json!("owner/letters"),
    ] {
        let reply = server.post("embeddings", &json!({"model": name, "input": "a"}));
        assert_eq!(reply.json(200)["model"], "letters");
    }
    let request = |model| json!({"model": model, "input": "a"});
    assert_refused(
        &server,
        "embeddings",
        request("other"),
        404,
        &["model_not_found", "`scorer`"],
    );
    assert_refused(
        &server,
        "embeddings",
        request("toy"),
        400,
        &["language model", "`letters`"],
    );
    assert_refused(
        &server,
        "responses",
        request("letters"),
        400,
        &["/v1/embeddings"],
    );

    let tokenize = |body: Value| server.ask("POST /tokenize", "", &body.to_string());
    let tokens = tokenize(json!({"model": "letters", "prompt": "a"})).json(200);
    assert_eq!(tokens["tokens"], json!([START, 97, END]));
    assert_eq!(
        tokenize(json!({"prompt": "a"})).json(400)["error"]["param"],
        "model"
    );
    // This returns only once every worker has ended.
    assert!(!server.stop().unwrap().stderr.contains("warning"));
}

#[test]
fn files_of_one_model_are_known_by_their_own_names() {
    let sandbox = sandbox();
    std::fs::copy(
        sandbox.path().join("toy.pte"),
        sandbox.path().join("toy.cpu.pte"),
    )
    .unwrap();
    (sandbox.run("serve toy.pte toy.pte --port 0")).fails(2, &["both be served"]);
    (sandbox.run("serve toy.pte absent.pte --port 0")).fails(1, &["absent.pte"]);
    let server = Server::start(sandbox, "toy.cpu.pte");
    let reply = server.post("completions", &json!({"model": "toy.cpu", "prompt": "0"}));
    assert_eq!(reply.json(200)["model"], "toy.cpu");
    assert_refused(
        &server,
        "completions",
        json!({"prompt": "0"}),
        400,
        &["`toy`, `toy.cpu`"],
    );
    assert_refused(
        &server,
        "embeddings",
        json!({"input": "0"}),
        400,
        &["add a file"],
    );
}

#[test]
fn embeddings_come_as_floats_or_base64_for_texts_or_ids() {
    let server = start();
    let request = json!({"input": ["aab", [START, 98, END]], "dimensions": 2, "user": "u"});
    let reply = server.post("embeddings", &request).json(200);
    let entry = |index, embedding| json!({"object": "embedding", "index": index, "embedding": embedding, "truncated": 0});
    assert_eq!(
        reply["data"],
        json!([entry(0, [2.0, 1.0]), entry(1, [0.0, 1.0])])
    );
    assert_eq!(
        reply["usage"],
        json!({"prompt_tokens": 8, "total_tokens": 8})
    );
    assert!(reply["object"] == "list" && reply["notes"].is_null());

    let request = json!({"input": [97], "dimensions": 1, "encoding_format": "base64"});
    let reply = server.post("embeddings", &request).json(200);
    assert_eq!(reply["data"][0]["embedding"], "AACAPw==");
    assert_contains(&reply["notes"].to_string(), &["special tokens"]);

    let long = "a".repeat(50);
    let request = json!({"input": long, "truncate_prompt_tokens": -1});
    assert_eq!(
        server.post("embeddings", &request).json(200)["data"][0]["truncated"],
        4
    );
    for (request, status, words) in [
        (json!({"input": long}), 400, "context_length_exceeded"),
        (json!({"input": []}), 400, "empty"),
        (json!({"input": vec!["a"; 2049]}), 400, "2048"),
        (
            json!({"input": "a", "dimensions": 99}),
            400,
            r#""param":"dimensions""#,
        ),
        (
            json!({"input": "a", "encoding_format": "hex"}),
            400,
            "`encoding_format`",
        ),
        (json!({"input": "a", "stream": true}), 400, "`stream`"),
        (json!({"input": "a".repeat(9 << 20)}), 413, "8 MiB"),
    ] {
        assert_refused(&server, "embeddings", request, status, &[words]);
    }
}

#[test]
fn a_ranking_has_the_form_of_llama_cpp_and_vllm() {
    let server = start();
    let mut request = json!({"query": "x", "documents": ["b", {"text": "aa"}, "a"], "top_n": 2});
    let reply = server.post("rerank", &request).json(200);
    let best =
        json!({"index": 1, "relevance_score": 197.0, "truncated": 0, "document": {"text": "aa"}});
    assert_eq!(reply["results"][0], best);
    assert_eq!(reply["results"].as_array().unwrap().len(), 2);
    assert!(reply["model"] == "scorer" && reply["usage"]["total_tokens"] == 16);
    request["return_documents"] = false.into();
    let reply = server
        .ask("POST /rerank", "", &request.to_string())
        .json(200);
    assert!(reply["results"][1]["index"] == 2 && reply["results"][1]["document"].is_null());
    assert_refused(
        &server,
        "rerank",
        json!({"documents": ["a"]}),
        400,
        &["`query`"],
    );
    assert_refused(
        &server,
        "rerank",
        json!({"query": "a", "documents": [1]}),
        400,
        &["`documents`"],
    );
}
