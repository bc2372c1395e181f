//! A model's file that is damaged or changes, and files that a command must not replace.

use std::fs::{self, Permissions};
use std::ops::ControlFlow;
use std::os::unix::fs::PermissionsExt;

use ptero_runner_llama::{Chat, Error, Generation, Model, Prompt, StateError};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::toy::{ANSWER, Toy};

fn ask(model: &mut Model) -> Result<String, Error> {
    let go_on = |_: ptero_runner_llama::Token<'_>| ControlFlow::Continue(());
    Ok(model
        .generate(Prompt::User("Hi"), &Generation::default(), go_on)?
        .text)
}

#[test]
fn a_damaged_file_gives_no_answer_and_writes_no_state() {
    let sandbox = Sandbox::new();
    let mut bytes = Toy::default().builder().to_vec().unwrap();
    bytes[8192..12288].fill(0x41);
    sandbox.write("m.pte", bytes);
    for command in [
        "run m.pte -p Hi --state s",
        "chat m.pte --state s",
        "bench m.pte",
    ] {
        sandbox
            .run(command)
            .fails(1, &["m.pte", "damaged", "checksum"]);
    }
    assert_eq!(sandbox.files(), ["m.pte"]);
    sandbox.run("inspect m.pte").succeeds();
}

#[test]
fn a_file_that_changes_under_a_model_is_an_error_until_it_is_back() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut model = Model::open(sandbox.path().join("toy.pte")).unwrap();
    let other = Toy {
        endless: true,
        ..Toy::default()
    };
    for bytes in [other.builder().to_vec().unwrap(), Vec::new()] {
        sandbox.write("toy.pte", bytes);
        assert_contains(
            &ask(&mut model).unwrap_err().to_string(),
            &["toy.pte", "in use"],
        );
        Toy::default().write(sandbox.path());
        assert_eq!(ask(&mut model).unwrap(), ANSWER);
    }
}

#[test]
fn no_output_replaces_an_input_or_a_file_of_another_kind() {
    let sandbox = Sandbox::with_toy(Toy::default());
    fs::copy(sandbox.path().join("toy.pte"), sandbox.path().join("copy")).unwrap();
    sandbox.write("prompt.txt", "Hi");
    sandbox.write("tokenizer.json", Toy::tokenizer());
    sandbox.run("run toy.pte -p Hi --state state").succeeds();
    let contents = || {
        Vec::from_iter(
            sandbox
                .files()
                .iter()
                .map(|it| fs::read(sandbox.path().join(it)).unwrap()),
        )
    };
    let before = contents();

    let run = "run toy.pte --prompt-file prompt.txt";
    let upstream = "--model_path toy.pte --prompt_file prompt.txt";
    for (command, flag) in [
        (run, "--profile"),
        (upstream, "--output_path"),
        (upstream, "--performance_output_path"),
        (upstream, "--dump_logits_path"),
    ] {
        for target in ["./toy.pte", "copy", "prompt.txt", "tokenizer.json", "state"] {
            sandbox
                .run(&format!("{command} {flag} {target}"))
                .fails(2, &[flag, target]);
        }
    }
    sandbox
        .run(&format!("{run} --state new --profile ./new"))
        .fails(2, &["also uses"]);
    sandbox
        .run(&format!("{upstream} --output_path x --dump_logits_path x"))
        .fails(2, &["also uses"]);
    assert!(contents() == before);

    sandbox.write("outputs.txt", "my notes");
    sandbox
        .run(&format!("{upstream} --eval_mode 0"))
        .fails(2, &["outputs.txt", "--output_path"]);
    assert_eq!(sandbox.read("outputs.txt"), "my notes");
}

#[test]
fn an_earlier_output_is_replaced_and_keeps_its_permissions() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let names = [
        "trace",
        "state",
        "outputs.txt",
        "inference_speed.txt",
        "logits",
    ];
    let paths = names.map(|name| sandbox.path().join(name));
    let write_all = || {
        sandbox
            .run("run toy.pte -p Hi --profile trace --state state")
            .succeeds();
        sandbox
            .run("--model_path toy.pte --prompt Hi --dump_logits_path logits")
            .succeeds();
    };
    write_all();
    for path in &paths {
        fs::set_permissions(path, Permissions::from_mode(0o640)).unwrap();
    }
    write_all();
    for path in &paths {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn a_conversation_is_not_saved_over_another_kind_of_file() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut model = Model::open(sandbox.path().join("toy.pte")).unwrap();
    let mut save = |name| {
        Chat::new(None).save(
            &mut model,
            &Generation::default(),
            sandbox.path().join(name),
        )
    };
    sandbox.write("notes", "mine");
    for name in ["notes", "toy.pte"] {
        assert!(matches!(
            save(name),
            Err(Error::State {
                cause: StateError::Foreign,
                ..
            })
        ));
    }
    assert_eq!(sandbox.read("notes"), "mine");
    sandbox.write("empty", "");
    save("empty").unwrap();
}
