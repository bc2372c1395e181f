//! What an answer is like when the caller sets nothing.

use std::ops::ControlFlow;

use ptero_runner_llama::{Answer, GenerationConfig, Manifest, Model, Request, Sampling, Stop};
use serde_json::{Value, json};

use crate::support::sandbox::Sandbox;
use crate::support::server::Server;
use crate::support::toy::{END, Toy};
use crate::support::{assert_contains, oracle};

const LONG: Toy = Toy {
    context: 1024,
    ..Toy::DEFAULT
};

fn read(generation_config: Value, config: Value) -> (GenerationConfig, String) {
    let (read, notes) = GenerationConfig::from_checkpoint(
        generation_config.as_object(),
        config.as_object().unwrap(),
    );
    (read, notes.join("\n"))
}

fn ask(manifest: Vec<u8>, request: Value) -> Answer {
    let sandbox = Sandbox::new();
    let mut program = LONG.builder();
    sandbox.write_program("m.pte", program.add_named_data(Manifest::KEY, manifest));
    let mut model = Model::open(sandbox.path().join("m.pte")).unwrap();
    let request = Request::parse(&model, &request.to_string()).unwrap();
    let answer = request.answer(&mut model, |_| ControlFlow::Continue(()));
    answer.unwrap()
}

fn stating(generation_config: Value) -> Vec<u8> {
    let (stated, notes) = read(generation_config, json!({}));
    assert_eq!(notes, "");
    let mut manifest = Toy::manifest();
    manifest.generation_config = Some(stated);
    manifest.to_bytes()
}

#[test]
fn the_servers_default_answer_is_the_one_with_every_penalty_off() {
    let server = Server::start(Sandbox::with_toy(LONG), "");
    let complete =
        |request: Value| server.post("completions", &request).json(200)["choices"][0].take();
    let off = |temperature| {
        json!({
            "prompt": "0", "max_tokens": 900, "temperature": temperature, "seed": 1,
            "loop_penalty": 0, "presence_penalty": 0, "frequency_penalty": 0,
            "repetition_penalty": 1, "min_p": 0, "top_p": 1, "top_k": 0,
        })
    };
    let greedy = complete(json!({"prompt": "0", "max_tokens": 900, "temperature": 0}));
    assert_eq!(greedy["text"], "1234567890".repeat(40));
    assert_eq!(greedy["finish_reason"], "length");
    assert_eq!(greedy, complete(off(0)));
    assert_eq!(greedy, complete(json!({"prompt": "0", "max_tokens": 900})));
    let drawn = complete(json!({"prompt": "0", "max_tokens": 900, "temperature": 1, "seed": 1}));
    assert_eq!(drawn, complete(off(1)));
    assert_ne!(drawn, greedy);
}

#[test]
fn a_stuck_answer_ends_and_says_so() {
    let sandbox = Sandbox::with_toy(LONG);
    let answer = sandbox.run("run toy.pte --raw -p 0 --json").json();
    assert_eq!(answer["stop"], "repetition");
    let shown = sandbox.run("run toy.pte --raw -p 0").succeeds();
    assert_contains(&shown.stderr, &["stuck repeating itself"]);
    let endless = sandbox.run("run toy.pte --raw -p 0 --json --ignore-eos");
    assert_eq!(endless.json()["stop"], "context_full");
}

#[test]
fn an_earlier_releases_manifest_gets_no_penalty() {
    let manifest = |sampling: Value| {
        let mut manifest = json!(Toy::manifest());
        manifest["sampling"] = sampling;
        manifest.to_string().into_bytes()
    };
    let stated = json!({
        "temperature": 0.1, "top_k": 50, "top_p": 0.9, "min_p": 0.0, "repetition_penalty": 1.0,
        "presence_penalty": 0.0, "frequency_penalty": 0.0, "loop_penalty": 0.0,
    });
    let read = Manifest::from_bytes(&manifest(stated.clone())).unwrap();
    assert_eq!(read.generation_config.unwrap().sampling.top_p, 0.9);
    for sampling in [Value::Null, stated] {
        let answer = ask(
            manifest(sampling),
            json!({"raw_prompt": "0", "max_tokens": 300}),
        );
        assert_eq!(answer.text, "1234567890".repeat(30));
    }
}

#[test]
fn a_checkpoint_samples_only_with_do_sample() {
    let (stated, notes) = read(json!({"do_sample": true, "temperature": 0.6}), json!({}));
    assert_eq!(
        (stated.sampling.temperature, stated.sampling.top_k),
        (0.6, 50)
    );
    assert_eq!(notes, "");
    let (stated, notes) = read(json!({"temperature": 0.6, "top_p": 1.0}), json!({}));
    assert_eq!(stated.sampling, Sampling::default());
    assert_contains(&notes, &["`temperature`", "`do_sample`"]);
    assert!(!notes.contains("top_p"), "{notes}");
}

#[test]
fn config_json_counts_unless_there_is_a_generation_config() {
    let config = json!({"hidden_size": 8, "do_sample": true, "top_p": 0.5, "num_beams": 4});
    let (stated, notes) = read(Value::Null, config.clone());
    assert_eq!(
        (stated.sampling.temperature, stated.sampling.top_p),
        (1.0, 0.5)
    );
    assert_eq!(
        notes,
        "`num_beams` in config.json has no effect: ptero has no such setting"
    );
    let (stated, notes) = read(
        json!({"eos_token_id": 2, "_from_model_config": true}),
        config,
    );
    assert_eq!(stated, GenerationConfig::default());
    assert_contains(&notes, &["generation_config.json replaces them"]);
}

#[test]
fn each_key_that_is_not_honoured_is_noted_and_costs_no_other() {
    let unused = json!({
        "top_p": 7, "suppress_tokens": "all", "stop_strings": [""], "typical_p": 0.5,
        "no_repeat_ngram_size": 3, "max_length": 4096, "presence_penalty": 1.5, "novel": 1,
    });
    let mut all = unused.clone();
    all["do_sample"] = true.into();
    all["temperature"] = 0.5.into();
    let (stated, notes) = read(all, json!({}));
    assert_eq!(
        (stated.sampling.temperature, stated.sampling.top_p),
        (0.5, 1.0)
    );
    assert_eq!(notes.lines().count(), 8, "{notes}");
    for key in unused.as_object().unwrap().keys() {
        assert_contains(&notes, &[&format!("`{key}` in generation_config.json")]);
    }
}

#[test]
fn the_makers_stops_and_limits_apply_under_the_callers() {
    let manifest = stating(json!({"stop_strings": "ca", "max_new_tokens": 7}));
    let answer = ask(
        manifest.clone(),
        json!({"prompt": "Hi", "model_sampling": false}),
    );
    assert_eq!((&*answer.text, answer.stop), ("Ok, ", Stop::StopString));
    let answer = ask(manifest.clone(), json!({"prompt": "Hi", "stop": []}));
    assert_eq!(
        (&*answer.text, answer.stop),
        ("Ok, caf", Stop::MaxNewTokens)
    );
    let answer = ask(
        manifest,
        json!({"prompt": "Hi", "stop": [], "max_tokens": 20}),
    );
    assert_eq!(answer.text, "Ok, café");
}

#[test]
fn the_command_line_tells_of_a_cut_at_the_makers_limit() {
    let sandbox = Sandbox::new();
    let manifest = stating(json!({"max_new_tokens": 2}));
    let mut program = LONG.builder();
    sandbox.write_program("m.pte", program.add_named_data(Manifest::KEY, manifest));
    let outcome = sandbox.run("run m.pte -p Hi").succeeds();
    assert_eq!(outcome.stdout, "Ok\n");
    assert_contains(&outcome.stderr, &["the model's own limit"]);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn a_generation_config_gives_the_tokens_of_transformers() {
    let prompt = [b'x', b'\n'].map(u32::from);
    let configs = [
        json!({}),
        json!({"suppress_tokens": [44, 0], "sequence_bias": [[[52], 1.0]]}),
        json!({"begin_suppress_tokens": [79, 53], "sequence_bias": [[[52], 1.0]]}),
        json!({"bad_words_ids": [[107, 44], [END], [99, 44]]}),
        json!({"bad_words_ids": [[10, 79]], "sequence_bias": [[[120, 10, 48], 1.0]]}),
        json!({"sequence_bias": [[[79, 107, 55], 9.0], [[56], -4.0], [[55, 56], -5.0]]}),
        json!({"min_new_tokens": 11}),
        json!({"repetition_penalty": 3.0, "sequence_bias": [[[10, 48], 9.0], [[END], 5.0]]}),
    ]
    .map(|mut config| {
        config["eos_token_id"] = END.into();
        config["max_new_tokens"] = 16.into();
        config
    });
    let job = json!({"successors": LONG.successors(), "prompt": prompt, "configs": configs});
    let expected = oracle("generation_config.py", &job);
    for (index, config) in configs.into_iter().enumerate() {
        let answer = ask(stating(config.clone()), json!({"prompt_ids": prompt}));
        assert_eq!(json!(answer.token_ids), expected[index], "{config}");
    }
}
