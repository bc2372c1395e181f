//! The request and the load options that every interface shares.

use std::ops::ControlFlow;

use ptero_runner_llama::{
    Answer, Chat, ChatConfig, Error, ErrorKind, Explain, LoadOptions, Manifest, Model, Request,
    Speculation, Stop,
};
use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::toy::{ANSWER, Toy};

const FILES: Toy = Toy {
    script: &["return x", "<|file_sep|>", "notes.txt"],
    ..Toy::DEFAULT
};

fn open(toy: Toy) -> Model {
    Model::open(toy.write(tempfile::tempdir().unwrap().path())).unwrap()
}

fn ask(model: &mut Model, request: Value) -> Result<Answer, Error> {
    Request::parse(model, &request.to_string())?.answer(model, |_| ControlFlow::Continue(()))
}

#[test]
fn a_request_has_one_kind_of_input() {
    let mut model = open(Toy::default());
    let system = json!([{"role": "system", "content": "abc"}]);
    for (request, prompt_tokens) in [
        (json!({"prompt": "Hi"}), 21),
        (json!({"prompt": "Hi", "messages": system}), 34),
        (json!({"raw_prompt": "Hi\n"}), 3),
        (json!({"prompt_ids": [10], "prompt": null}), 1),
    ] {
        let answer = ask(&mut model, request).unwrap();
        assert_eq!(
            (&*answer.text, answer.stats.prompt_tokens),
            (ANSWER, prompt_tokens)
        );
    }
    for (request, name) in [
        (json!({"prompt": "Hi", "raw_prompt": "Hi"}), "`raw_prompt`"),
        (
            json!({"messages": system, "prompt_ids": [1]}),
            "`prompt_ids`",
        ),
        (json!({"prompt": 3}), "`prompt`"),
        (
            json!({"prompt": "Hi", "model_sampling": 1}),
            "`model_sampling`",
        ),
        (
            json!({"prompt": "Hi", "reasoning_effort": "some"}),
            "`reasoning_effort`",
        ),
        (
            json!({"prompt": "Hi", "logprobs": false, "top_logprobs": 2}),
            "`top_logprobs`",
        ),
        (json!({"prompt": "Hi", "stop_token_ids": [999]}), "999"),
        (json!([]), "no JSON object"),
    ] {
        let error = ask(&mut model, request).unwrap_err();
        assert_contains(&error.to_string(), &[name]);
        assert_eq!(error.kind(), ErrorKind::Option);
    }
}

#[test]
fn a_failed_reply_leaves_the_conversation_and_gives_its_fix() {
    let mut model = open(Toy::default());
    let mut chat = Chat::new(None);
    let mut reply = |request: Value| {
        let request = Request::parse(&model, &request.to_string())?;
        request.reply(&mut model, &mut chat, |_| ControlFlow::Continue(()))
    };
    reply(json!({"prompt": "Hi"})).unwrap();
    reply(json!({"raw_prompt": "\n"})).unwrap();
    let error = reply(json!({"prompt": "a".repeat(300)})).unwrap_err();
    assert_eq!(
        (error.kind(), chat.messages().len()),
        (ErrorKind::Context, 2)
    );
    assert!(
        error
            .problem()
            .fix
            .unwrap()
            .starts_with("shorten the prompt")
    );
}

#[test]
fn special_tokens_can_stop_an_answer_or_be_shown() {
    let mut model = open(FILES);
    let sandbox = Sandbox::with_toy(FILES);
    for (name, value, flag, text) in [
        ("seed", json!(null), "--raw", "return xnotes.txt"),
        (
            "stop",
            json!("<|file_sep|>"),
            "--stop <|file_sep|>",
            "return x",
        ),
        (
            "stop_token_ids",
            json!([259]),
            "--stop-token-ids 7,259",
            "return x",
        ),
        (
            "skip_special_tokens",
            json!(false),
            "--skip-special-tokens false",
            "return x<|file_sep|>notes.txt",
        ),
    ] {
        let answer = ask(&mut model, json!({"raw_prompt": "\n", name: value})).unwrap();
        assert_eq!(answer.text, text, "{name}");
        let run = sandbox.run(&format!("run toy.pte --json -p Hi\n {flag}"));
        assert_eq!(run.json()["text"], text, "{flag}");
    }
}

#[test]
fn no_stop_of_the_callers_cuts_json() {
    let mut model = open(Toy::default());
    let schema = json!({"const": "a,b"});
    let request =
        json!({"prompt": "Hi", "json_schema": schema, "stop": ",", "stop_token_ids": [97]});
    let answer = ask(&mut model, request).unwrap();
    assert_eq!((&*answer.text, answer.stop), (r#""a,b""#, Stop::StopToken));
    assert_contains(&answer.notes.join("\n"), &["`stop` has no effect"]);
}

#[test]
fn logprobs_come_only_when_they_are_asked_for() {
    let mut model = open(Toy::default());
    for (logprobs, top, alternatives) in [
        (json!(false), json!(0), None),
        (json!(null), json!(0), None),
        (json!(true), json!(0), Some(0)),
        (json!(0), json!(null), Some(0)),
        (json!(true), json!(2), Some(2)),
    ] {
        let request = json!({"prompt": "Hi", "top_logprobs": top, "logprobs": logprobs});
        let answer = ask(&mut model, request).unwrap();
        assert_eq!(answer.logprobs.first().map(|it| it.top.len()), alternatives);
    }
}

#[test]
fn reasoning_effort_is_honoured_or_noted() {
    let sandbox = Sandbox::new();
    let answer = |template: &str, effort: &str| {
        let mut manifest = Toy::manifest();
        let template = format!("{{{{ messages[0].content }}}}{template}{{{{ '\n' }}}}");
        manifest.chat_template = Some(ChatConfig::new(template));
        let mut program = Toy::default().builder();
        sandbox.write_program(
            "m.pte",
            program.add_named_data(Manifest::KEY, manifest.to_bytes()),
        );
        let mut model = Model::open(sandbox.path().join("m.pte")).unwrap();
        let answer = ask(
            &mut model,
            json!({"prompt": "Hi", "reasoning_effort": effort}),
        )
        .unwrap();
        (answer.stats.prompt_tokens, answer.notes.join("\n"))
    };
    let switch = "{% if enable_thinking is not false %}?{% endif %}";
    assert_eq!(answer("{{ reasoning_effort }}", "high"), (7, String::new()));
    assert_eq!(answer(switch, "none"), (3, String::new()));
    let (tokens, notes) = answer(switch, "high");
    assert_eq!(tokens, 4);
    assert_contains(&notes, &["`reasoning_effort`", "no levels"]);
    assert_contains(&answer("", "high").1, &["`reasoning_effort` has no effect"]);
}

#[test]
fn a_setting_that_can_have_no_effect_is_noted() {
    let mut model = open(Toy::default());
    let used = json!({"prompt": "Hi", "temperature": 0.1, "top_p": 0.5, "thinking": true});
    assert!(ask(&mut model, used).unwrap().notes.is_empty());
    let unused = json!({
        "raw_prompt": "\n", "top_p": 0.5, "thinking": true, "chat_template_kwargs": {"hue": 1},
    });
    let notes = ask(&mut model, unused).unwrap().to_json()["notes"].to_string();
    assert_contains(&notes, &["`top_p` has no", "`thinking` has no", "`hue`"]);
}

#[test]
fn load_options_are_read_by_name() {
    let read = |options: Value| {
        let mut read = LoadOptions::default();
        read.update(options.as_object().unwrap()).map(|()| read)
    };
    let options =
        json!({"draft": "d.pte", "performance": "burst", "cache_bytes": 9, "threads": null});
    let options = read(options).unwrap();
    assert_eq!(options.speculation, Speculation::Draft("d.pte".into()));
    assert_eq!((options.cache_bytes, options.threads), (Some(9), None));
    for (wrong, name) in [
        (json!({"threads": 0}), "`threads`"),
        (json!({"performance": "fast"}), "burst"),
        (json!({"speculate": "yes"}), "lookup"),
        (json!({"speculate": "off", "draft": "d.pte"}), "combined"),
        (json!({"colour": 1}), "`colour`"),
    ] {
        assert_contains(&read(wrong).unwrap_err().to_string(), &[name]);
    }
}
