//! The shared cases on tools and messages give their answers on the command line and through the
//! server, streamed and not.

use std::io::{Read, Write};
use std::net::TcpStream;

use ptero_tests::{Run, Sandbox, inputs};
use serde_json::{Value, json};

use crate::support::{Server, write_quick_recipe};

const QUESTION: &str = "Tide at Cork?";

/// What an answer holds, however it was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
struct Answer {
    text: String,
    reasoning: String,
    /// Each call's name and arguments.
    calls: Vec<Value>,
}

fn text(text: &str) -> Answer {
    Answer {
        text: text.into(),
        ..Answer::default()
    }
}

fn call_after(before: &str) -> Answer {
    Answer {
        calls: vec![json!(["get_tide", {"port": "Cork"}])],
        ..text(before)
    }
}

/// A case's files, its exported model, and a server of that.
struct Case {
    server: Server,
    sandbox: Sandbox,
}

impl Case {
    fn new(name: &str) -> Self {
        let sandbox = Sandbox::new();
        let folder = inputs::shared_data().join("cases").join(name);
        for entry in std::fs::read_dir(folder).unwrap().map(Result::unwrap) {
            std::os::unix::fs::symlink(entry.path(), sandbox.path(entry.file_name())).unwrap();
        }
        write_quick_recipe(&sandbox, "16a8w");
        let flags = "--backend cpu --recipe 16a8w.toml --effort quick --context 1024";
        sandbox
            .ptero(&format!("export model {flags} -o m.pte"))
            .succeeds();
        let server = Server::start(&sandbox, "m.pte");
        Self { server, sandbox }
    }

    fn run_json(&self, flags: &str) -> Value {
        self.sandbox
            .ptero(&format!("run m.pte --json {flags}"))
            .succeeds()
            .json()
    }

    fn run(&self, flags: &str) -> Answer {
        let answer = self.run_json(flags);
        let calls = answer["tool_calls"].as_array().unwrap().iter();
        Answer {
            text: answer["text"].as_str().unwrap().into(),
            reasoning: answer["reasoning"].as_str().unwrap().into(),
            calls: calls
                .map(|it| json!([it["name"], it["arguments"]]))
                .collect(),
        }
    }

    fn chat(&self, flags: &str, lines: &str) {
        self.sandbox.write("stdin.txt", lines);
        let stdin = std::fs::File::open(self.sandbox.path("stdin.txt")).unwrap();
        self.sandbox
            .ptero(&format!("chat m.pte {flags}"))
            .stdin(stdin)
            .succeeds();
    }

    /// The status and the body. HTTP/1.0 keeps a stream from being sent in chunks.
    fn post(&self, route: &str, body: &Value) -> (u16, String) {
        let mut socket = TcpStream::connect(self.server.url.split('/').nth(2).unwrap()).unwrap();
        let body = body.to_string();
        let head = format!("Host: localhost\r\nContent-Length: {}", body.len());
        write!(socket, "POST /v1/{route} HTTP/1.0\r\n{head}\r\n\r\n{body}").unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), body.into())
    }

    /// The answer, which must be the same when it is streamed, and the message that held it.
    fn serve(&self, mut request: Value) -> (Answer, Value) {
        let route = match request.get("prompt") {
            Some(_) => "completions",
            None => "chat/completions",
        };
        let has_one_token = request["max_tokens"] == 1;
        let mut choices = |stream: bool| -> Vec<Value> {
            request["stream"] = stream.into();
            let (status, body) = self.post(route, &request);
            assert_eq!(status, 200, "{body}");
            let objects = body
                .lines()
                .map(|line| line.strip_prefix("data: ").unwrap_or(line));
            let objects = objects.filter_map(|it| serde_json::from_str::<Value>(it).ok());
            objects.map(|it| it["choices"][0].clone()).collect()
        };
        let gather = |choices: &[Value], part: &str| {
            let mut answer = Answer::default();
            for choice in choices {
                let part = &choice[part];
                answer.text += part["content"]
                    .as_str()
                    .or(choice["text"].as_str())
                    .unwrap_or_default();
                answer.reasoning += part["reasoning_content"].as_str().unwrap_or_default();
                for call in part["tool_calls"].as_array().into_iter().flatten() {
                    let arguments = call["function"]["arguments"].as_str().unwrap();
                    let arguments: Value = serde_json::from_str(arguments).unwrap();
                    answer
                        .calls
                        .push(json!([call["function"]["name"], arguments]));
                }
            }
            // Some of these models write a whole call in one token, and a cut answer says so first.
            let ends_with = |reason| choices.iter().any(|it| it["finish_reason"] == reason);
            let is_cut = has_one_token && ends_with("length");
            let calls_tools = !answer.calls.is_empty() && !is_cut;
            assert_eq!(ends_with("tool_calls"), calls_tools, "{choices:?}");
            answer
        };
        let whole = choices(false);
        let answer = gather(&whole, "message");
        assert_eq!(gather(&choices(true), "delta"), answer);
        (answer, whole[0]["message"].clone())
    }

    fn request(&self, tools: &str) -> Value {
        let messages = json!([{"role": "user", "content": QUESTION}]);
        json!({"messages": messages, "tools": self.sandbox.read_json(tools), "max_tokens": 200})
    }

    /// Asks the question both ways, and then sends the answer back with a result for each call.
    fn assert_answers(&self, tools: &str, choice: &str, expected: &Answer) {
        let flags = format!("--tools {tools} --tool-choice {choice} --prompt '{QUESTION}'");
        assert_eq!(
            &self.run(&format!("{flags} --max-new-tokens 200")),
            expected
        );
        let mut request = self.request(tools);
        request["tool_choice"] = choice.into();
        let (answer, message) = self.serve(request.clone());
        assert_eq!(&answer, expected);
        self.assert_goes_on(request, message);
    }

    fn assert_goes_on(&self, mut request: Value, message: Value) {
        let calls = message["tool_calls"].as_array().unwrap().iter();
        let results =
            calls.map(|it| json!({"role": "tool", "tool_call_id": it["id"], "content": "high"}));
        let messages = request["messages"].as_array_mut().unwrap();
        messages.extend([message.clone()].into_iter().chain(results));
        self.serve(request);
    }
}

mod shared_data {
    use super::*;

    fn assert_calls(name: &str) {
        Case::new(name).assert_answers("tools.json", "auto", &call_after(""));
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn pythonic_calls() {
        assert_calls("pythonic-calls");
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn xml_calls() {
        let case = Case::new("xml-calls");
        case.assert_answers("tools.json", "auto", &call_after(""));
        case.assert_answers("tools.json", "required", &call_after(""));
        let inspection = case.sandbox.ptero("inspect m.pte --json").succeeds().json();
        let form = &inspection["dialect"];
        assert!(
            form["call"].as_str().unwrap().contains("<function=NAME>"),
            "{form}"
        );
        assert_eq!(&case.sandbox.read_json("m.report.json")["dialect"], form);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn phi4_calls() {
        assert_calls("phi4-calls");
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn mistral_calls() {
        assert_calls("mistral-calls");
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn fenced_call() {
        assert_calls("fenced-call");
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn call_inside_think() {
        let expected = Answer {
            reasoning: "I need the tide.".into(),
            ..call_after("")
        };
        Case::new("call-inside-think").assert_answers("tools.json", "auto", &expected);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn strict_after_text() {
        let case = Case::new("strict-after-text");
        for tools in ["tools.json", "strict.json"] {
            case.assert_answers(tools, "auto", &call_after("Let me check."));
        }
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn mistral_call_ids() {
        let case = Case::new("mistral-call-ids");
        case.chat(
            "--tools tools.json --tool-choice required",
            "Tide at Cork?\n/tool high\n",
        );
        let mut request = case.request("tools.json");
        request["tool_choice"] = "required".into();
        let (_, message) = case.serve(request.clone());
        case.assert_goes_on(request, message);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn llama_two_calls() {
        let case = Case::new("llama-two-calls");
        case.chat("--tools tools.json", "Tides?\n/tool high\n/tool low\n");
        let (answer, message) = case.serve(case.request("tools.json"));
        assert_eq!(answer.calls.len(), 2);
        case.assert_goes_on(case.request("tools.json"), message);
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn roles_must_alternate() {
        let case = Case::new("roles-must-alternate");
        for file in ["result-then-user.json", "system-and-developer.json"] {
            assert_eq!(
                case.run(&format!("--tools tools.json --messages {file}")),
                text("Good day.")
            );
            let mut request = case.request("tools.json");
            request["messages"] = case.sandbox.read_json(file);
            assert_eq!(case.serve(request).0, text("Good day."));
        }
        let report = case.sandbox.read_json("m.report.json").to_string();
        assert!(report.contains("shows no tool call"), "{report}");
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn assistant_prefill() {
        let case = Case::new("assistant-prefill");
        let answer = case.run_json("--messages messages.json --continue-final-message");
        assert_eq!(answer["text"], " a time.");
        assert_eq!(answer["prompt_tokens"], 33);
        let messages = case.sandbox.read_json("messages.json");
        let request = json!({"messages": messages, "continue_final_message": true});
        assert_eq!(case.serve(request).0, text(" a time."));
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn stop_special_token() {
        let case = Case::new("stop-special-token");
        assert_eq!(
            case.run("--raw --prompt 'def f(x):' --stop '<|file_sep|>'"),
            text("return x")
        );
        let request = json!({"prompt": "def f(x):", "stop": "<|file_sep|>"});
        assert_eq!(case.serve(request).0, text("return x"));
    }

    #[test]
    #[ignore = "needs PTERO_TEST_DATA"]
    fn schema_patterns() {
        let case = Case::new("schema-patterns");
        let held_to = |file| {
            let messages = json!([{"role": "user", "content": "x"}]);
            json!({"messages": messages, "json_schema": case.sandbox.read_json(file), "max_tokens": 4})
        };
        let named = ["/to", "look-a"];
        let mut refused = case
            .sandbox
            .ptero("run m.pte --prompt x --json-schema lookahead.json");
        let said = refused.output().unwrap();
        let (status, body) = case.post("chat/completions", &held_to("lookahead.json"));
        assert!(!said.status.success() && status == 400);
        for message in [body, String::from_utf8(said.stderr).unwrap()] {
            assert!(named.iter().all(|it| message.contains(it)), "{message}");
        }
        for file in ["record.json", "format.json"] {
            let answer = case.run(&format!(
                "--prompt x --json-schema {file} --max-new-tokens 4"
            ));
            assert!(answer.text.starts_with('{'), "{answer:?}");
            assert_eq!(case.serve(held_to(file)).0, answer);
        }
        case.run("--prompt x --tools mixed-tools.json --max-new-tokens 4");
        case.serve(case.request("mixed-tools.json"));
    }
}
