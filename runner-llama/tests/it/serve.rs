//! `serve`, from the client's side. `tests/` runs OpenAI's own client against a real model.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::server::{Reply, Server};
use crate::support::toy::{ANSWER, Toy};

const CHAT: &str = "chat/completions";

fn start(flags: &str) -> Server {
    Server::start(Sandbox::with_toy(Toy::default()), flags)
}

fn chat(mut fields: Value) -> Value {
    fields["messages"] = json!([{"role": "user", "content": "Hi"}]);
    fields
}

/// Starts an answer that would take minutes, and waits for its first bytes.
fn occupy(server: &Server) -> TcpStream {
    let request = chat(json!({"stream": true, "temperature": 0, "ignore_eos": true}));
    let mut socket = server.send("POST /v1/chat/completions", "", &request.to_string());
    socket.read_exact(&mut [0; 12]).unwrap();
    socket
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks
        .iter()
        .filter_map(|chunk| chunk.pointer(pointer)?.as_str())
        .collect()
}

#[test]
fn answers_come_whole_or_streamed_and_reuse_the_cache() {
    let mut server = start("");
    assert_eq!(server.ask("GET /health", "", "").json(200)["status"], "ok");
    assert_eq!(
        server.ask("GET /v1/models", "", "").json(200)["data"][0]["id"],
        "toy"
    );

    let request = json!({"model": "any", "n": 1, "user": "u", "seed": null, "logprobs": true, "top_logprobs": 2});
    let whole = server.post(CHAT, &chat(request)).json(200);
    let choice = &whole["choices"][0];
    assert_eq!(
        choice["message"],
        json!({"role": "assistant", "content": ANSWER})
    );
    assert_eq!(choice["finish_reason"], "stop");
    assert_eq!(
        choice["logprobs"]["content"][8]["top_logprobs"][0]["bytes"],
        json!([0xA9])
    );
    assert_eq!(whole["usage"]["total_tokens"], 30);

    let request = json!({"stream": true, "stream_options": {"include_usage": true}, "stop": " ca", "user": "u"});
    let chunks = server.post(CHAT, &chat(request)).chunks();
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), "Ok,");
    assert_eq!(joined(&chunks, "/choices/0/delta/role"), "assistant");
    assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "stop");
    assert_eq!(
        chunks.last().unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"],
        20
    );

    let text = server
        .post("completions", &json!({"prompt": [[48]], "logprobs": 1}))
        .json(200);
    assert_eq!(text["choices"][0]["text"], "1234567890123456");
    assert_eq!(text["choices"][0]["finish_reason"], "length");
    assert_eq!(text["choices"][0]["logprobs"]["text_offset"][15], 15);
    assert_eq!(server.stop().unwrap().status, 128 + libc::SIGTERM);
}

#[test]
fn errors_have_openais_shape_and_name_their_field() {
    let server = start("");
    for (fields, param) in [
        (json!({"n": 2}), "n"),
        (json!({"audio": {}}), "audio"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"stream": "yes"}), "stream"),
        (
            json!({"response_format": {"type": "yaml"}}),
            "response_format",
        ),
    ] {
        let error = &server.post(CHAT, &chat(fields)).json(400)["error"];
        assert_eq!(
            (&error["param"], &error["type"]),
            (&json!(param), &json!("invalid_request_error"))
        );
    }
    let too_long = json!({"prompt": "a".repeat(300), "stream": true});
    assert_eq!(
        server.post("completions", &too_long).json(400)["error"]["code"],
        "context_length_exceeded"
    );
    let nested = format!(
        r#"{{"prompt": "a", "json_schema": {}{}}}"#,
        "[".repeat(125),
        "]".repeat(125)
    );
    for (route, body, status) in [
        ("POST /v1/completions", "{".to_owned(), 400),
        ("POST /v1/completions", nested, 400),
        ("POST /v1/chat/completions", "{}".into(), 400),
        ("POST /v1/completions", " ".repeat(3 << 20), 413),
        ("GET /v1/completions", String::new(), 405),
        ("POST /v1/images", String::new(), 404),
    ] {
        assert!(server.ask(route, "", &body).json(status)["error"]["message"].is_string());
    }
}

#[test]
fn pages_and_callers_without_the_key_are_kept_out() {
    let server = start("--api-key secret --allow-origin http://app.test --allow-host board.test");
    let ask = |headers: &str| {
        server.ask(
            "GET /v1/models",
            &format!("{headers}Authorization: Bearer secret\r\n"),
            "",
        )
    };
    for (headers, status) in [
        ("", 200),
        ("Host: [::1]:80\r\n", 200),
        ("Host: board.test:80\r\n", 200),
        ("Host: localhost.other.test\r\n", 403),
        ("Origin: http://app.test.other.test\r\n", 403),
        ("Origin: null\r\n", 403),
    ] {
        let reply = ask(headers);
        assert_eq!(reply.status, status, "{headers}");
        assert!(!reply.head.contains("access-control"));
    }
    let asking = "Origin: http://app.test\r\nAccess-Control-Request-Headers: authorization\r\n";
    let preflight = server.ask("OPTIONS /v1/completions", asking, "");
    assert_contains(
        &preflight.head,
        &[
            "204",
            "allow-origin: http://app.test",
            "allow-headers: authorization",
        ],
    );
    for key in [
        "",
        "Authorization: Bearer secre\r\n",
        "Authorization: Bearer secrets\r\n",
    ] {
        assert_eq!(server.ask("GET /v1/models", key, "").status, 401);
    }
    assert_eq!(server.ask("GET /health", "", "").status, 200);
}

#[test]
fn a_full_queue_refuses_and_a_client_that_leaves_frees_the_model() {
    const WAITING: usize = 64;
    let server = Server::start(Sandbox::with_endless_toy(), "");
    let first = occupy(&server);
    let request = json!({"prompt": "0", "max_tokens": 1}).to_string();
    let statuses = std::thread::scope(|scope| {
        let (sender, statuses) = std::sync::mpsc::channel();
        for _ in 0..=WAITING {
            let (socket, sender) = (
                server.send("POST /v1/completions", "", &request),
                sender.clone(),
            );
            scope.spawn(move || sender.send(Reply::of(socket).status));
        }
        drop(sender);
        assert_eq!(statuses.recv(), Ok(429));
        drop(first);
        statuses.iter().collect::<Vec<_>>()
    });
    assert_eq!(statuses, [200; WAITING]);
}

#[test]
fn a_crash_of_the_model_fails_one_request() {
    let mut server = Server::start(Sandbox::with_endless_toy(), "");
    let mut first = occupy(&server);
    let waiting = server.send(
        "POST /v1/completions",
        "",
        r#"{"prompt": "0", "max_tokens": 3}"#,
    );
    let worker = server.processes()[3];
    let killed = Command::new("sh")
        .args(["-c", &format!("kill -ABRT {worker}")])
        .status();
    assert!(killed.unwrap().success());
    let mut rest = String::new();
    first.read_to_string(&mut rest).unwrap();
    assert_contains(&rest, &["model_crashed", "SIGABRT"]);
    assert_eq!(Reply::of(waiting).json(200)["choices"][0]["text"], "123");
    assert_contains(&server.stop().unwrap().stderr, &["Loading the model again"]);
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox
        .run("serve absent.pte --port 0")
        .fails(1, &["absent.pte"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    (sandbox.run(&format!("serve toy.pte --port {port}"))).fails(1, &["cannot listen", "--port"]);
}

#[test]
fn many_unruly_clients_get_their_own_answers_in_flat_memory() {
    const CLIENTS: usize = 32;
    const REQUESTS_IN_A_ROUND: usize = 32;
    let mut server = start("");
    let client = |client: usize| {
        for turn in 0..REQUESTS_IN_A_ROUND {
            // The constraint makes an answer that no other request can have.
            let own = format!("c{client}t{turn}");
            let request = chat(json!({"regex": own, "stream": turn % 2 == 0}));
            match (client + turn) % 8 {
                0 => drop(server.send("POST /v1/chat/completions", "", &request.to_string())),
                1 => drop(occupy(&server)),
                2 => server
                    .connect()
                    .write_all(b"\x16\x03\x01 rubbish\r\n\r\n")
                    .unwrap(),
                3 => assert_eq!(server.ask("POST /v1/completions", "", &own).status, 400),
                _ if turn % 2 == 0 => {
                    let chunks = server.post(CHAT, &request).chunks();
                    assert_eq!(joined(&chunks, "/choices/0/delta/content"), own);
                }
                _ => assert_eq!(
                    server.post(CHAT, &request).json(200)["choices"][0]["message"]["content"],
                    own
                ),
            }
        }
    };
    let processes = server.processes();
    let resident_kib = |pid: &u32| -> usize {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|&word| word != "RssAnon:");
        words.nth(1).unwrap().parse().unwrap()
    };
    let [first, second] = [(); 2].map(|()| {
        std::thread::scope(|scope| {
            (0..CLIENTS).for_each(|it| drop(scope.spawn(move || client(it))))
        });
        processes.iter().map(resident_kib).sum::<usize>()
    });
    println!("{first} KiB after 1,024 requests, and {second} KiB after 2,048");
    assert!(second < first + 1024, "{first} KiB, then {second} KiB");
    assert_eq!(server.processes(), processes);
    assert!(!server.stop().unwrap().stderr.contains("warning"));
}
