//! Pictures in the server's routes.

use std::io::{Read, Write};
use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::sandbox::Sandbox;
use crate::support::server::Server;
use crate::support::toy::{ANSWER, Toy};
use crate::support::{assert_contains, sighted};

const CHAT: &str = "chat/completions";

fn start(context: usize, flags: &str) -> Server {
    let sandbox = Sandbox::new();
    sandbox.write_program("toy.pte", &sighted::builder(context));
    Server::start(sandbox, flags)
}

fn url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

fn question(url: &str) -> Value {
    let parts = json!([
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What?"},
    ]);
    json!({"messages": [{"role": "user", "content": parts}], "logprobs": true})
}

/// A picture whose file is over the limit for text.
fn large_url() -> String {
    let header = b"P6\n1000 700\n255\n";
    url(&[&header[..], &vec![0; 2_100_000]].concat())
}

fn prompt_tokens(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens"].as_u64().unwrap()
}

#[test]
fn a_chat_sees_its_own_picture_within_its_budget_of_tiles() {
    let server = start(256, "");
    let [first, second] = [1, 2].map(|seed| question(&url(sighted::picture(seed).bytes())));
    let [one, other, again] = [&first, &second, &first].map(|it| server.post(CHAT, it).json(200));
    assert_eq!(one["choices"][0]["message"]["content"], ANSWER);
    assert_ne!(one["choices"], other["choices"]);
    assert_eq!(one["choices"], again["choices"]);

    let mut budgeted = first.clone();
    budgeted["max_tiles"] = 1.into();
    let mut low = first.clone();
    low["messages"][0]["content"][0]["image_url"]["detail"] = "low".into();
    let one_tile = prompt_tokens(&server.post(CHAT, &budgeted).json(200));
    assert!(one_tile + 12 * sighted::ROWS as u64 <= prompt_tokens(&one));
    assert_eq!(prompt_tokens(&server.post(CHAT, &low).json(200)), one_tile);
    let by_default = start(256, "--max-tiles 1").post(CHAT, &first).json(200);
    assert_eq!(prompt_tokens(&by_default), one_tile);

    let counted = json!({"messages": first["messages"]}).to_string();
    let counted = server.ask("POST /tokenize", "", &counted).json(200);
    assert_eq!(counted["count"], prompt_tokens(&one));
    let error = start(80, "").post(CHAT, &first).json(400).to_string();
    assert_contains(
        &error,
        &["prompt is too long", "context_length_exceeded", "max_tiles"],
    );
}

#[test]
fn a_response_takes_a_large_picture_and_a_later_one_remembers_it() {
    let server = start(256, "");
    let parts = json!([
        {"type": "input_image", "image_url": large_url(), "detail": "low"},
        {"type": "input_text", "text": "What?"},
    ]);
    let request = json!({"input": [{"role": "user", "content": parts}]});
    let first = server.post("responses", &request).json(200);
    assert_eq!(first["output"][0]["content"][0]["text"], ANSWER);
    let request = json!({"input": "And?", "previous_response_id": first["id"]});
    let second = server.post("responses", &request).json(200);
    let cached = &second["usage"]["input_tokens_details"]["cached_tokens"];
    assert!(
        cached.as_u64() >= first["usage"]["input_tokens"].as_u64(),
        "{second}"
    );
}

#[test]
fn only_pictures_may_make_a_body_large() {
    let server = start(256, "");
    let as_text = json!({"messages": [{"role": "user", "content": large_url()}]});
    let numbers = json!({"stop_token_ids": vec![1_000_000; 300_000]});
    for request in [as_text, numbers] {
        let error = server.post(CHAT, &request).json(413).to_string();
        assert_contains(&error, &["2 MiB without its pictures"]);
    }
    let mut socket = server.connect();
    let head =
        "POST /v1/responses HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n";
    socket.write_all(head.as_bytes()).unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 413");

    let blind = Server::start(Sandbox::with_toy(Toy::default()), "");
    let large = blind.post(CHAT, &question(&large_url())).json(413);
    assert_contains(&large.to_string(), &["no model here takes one"]);
    let small = blind.post(CHAT, &question(&url(sighted::picture(1).bytes())));
    assert_contains(&small.json(400).to_string(), &["cannot see pictures"]);
}

#[test]
fn nothing_is_fetched_and_a_bad_picture_is_named() {
    let server = start(256, "");
    let own_host = TcpListener::bind("127.0.0.1:0").unwrap();
    own_host.set_nonblocking(true).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let own_file = folder.path().join("photo.png");
    std::fs::write(&own_file, sighted::picture(1).bytes()).unwrap();
    for (url, words) in [
        (
            format!("http://{}/photo.png", own_host.local_addr().unwrap()),
            "fetches nothing",
        ),
        (format!("file://{}", own_file.display()), "fetches nothing"),
        ("data:image/png;base64,!".into(), "base64"),
        (url(b"no picture at all"), "picture 1"),
    ] {
        let error = server.post(CHAT, &question(&url)).json(400).to_string();
        assert_contains(&error, &[words]);
        let part = json!({"type": "input_image", "image_url": url});
        let request = json!({"input": [{"role": "user", "content": [part]}]});
        assert_contains(
            &server.post("responses", &request).json(400).to_string(),
            &[words],
        );
    }
    assert!(own_host.accept().is_err());
}
