//! The small commands, and the help of all.

use std::fs::File;

use ptero_tests::{Family, Run, Sandbox, TinyModel, inputs};

use crate::support::{joined, tokenize};

#[test]
fn every_command_has_an_example_in_its_help() {
    let sandbox = Sandbox::new();
    let help = sandbox.ptero("--help").succeeds().stdout;
    let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let mut names: Vec<_> = names.filter(|&name| name != "help").collect();
    assert!(names.contains(&"export"), "{help}");
    names.extend([
        "compat export_llama",
        "compat llama.py",
        "sdk install",
        "sdk path",
    ]);
    for name in names {
        let help = sandbox.ptero(&format!("{name} --help")).succeeds().stdout;
        let (_, example) = help.split_once("Example").unwrap_or_default();
        assert!(example.contains(&format!("ptero {name}")), "{name}: {help}");
    }
}

#[test]
fn tokenize_takes_stdin_as_it_is_and_adds_no_bos() {
    let (sandbox, model) = (Sandbox::new(), TinyModel::new(Family::Llama32));
    model.write_meta(&sandbox.path("m"));
    model.write_hugging_face(&sandbox.path("m"));
    let expected = ["th", "e", "\r", "\n", "<|eot_id|>"].map(|it| model.token_id(it));
    for file in ["m/tokenizer.json", "m/tokenizer.model"] {
        assert_eq!(tokenize(&sandbox, file, "the\r\n<|eot_id|>"), expected);
    }

    let run = |input: &[u8], status| {
        sandbox.write("input", input);
        let mut command = sandbox.ptero("tokenize --tokenizer m/tokenizer.json");
        command
            .stdin(File::open(sandbox.path("input")).unwrap())
            .exits_with(status)
    };
    let as_text = ["<", "|", "e", "o", "t", "_", "i", "d", "|", ">"].map(|it| model.token_id(it));
    assert_eq!(run(b"<|eot_id|>", 0).stdout, joined(&as_text) + "\n");
    assert_eq!(run(b"", 0).stdout, "\n");
    run(b"caf\xE9", 1).has_one_error(&["not UTF-8 at byte 3"]);
    let outcome = sandbox
        .ptero("tokenize --tokenizer m/params.json")
        .exits_with(1);
    outcome.has_one_error(&["params.json"]);
}

#[test]
fn nothing_is_installed_without_the_licence() {
    let sandbox = Sandbox::new();
    for command in ["sdk install", "sdk path"] {
        let outcome = sandbox.ptero(command).exits_with(1);
        assert_eq!(outcome.has_one_error(&["--accept-qnn-license"]).stdout, "");
    }
    assert_eq!(sandbox.home().read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn sdk_path_names_the_sdk_in_use() {
    let (sandbox, root) = (
        Sandbox::with_sdk(),
        std::path::absolute(inputs::sdk()).unwrap(),
    );
    assert_eq!(
        sandbox.ptero("sdk path").succeeds().stdout.trim_end(),
        root.to_str().unwrap()
    );
    let json = sandbox.ptero("sdk path --json").succeeds().json();
    assert!(
        json["version"].as_str().unwrap().starts_with("2."),
        "{json}"
    );
}
