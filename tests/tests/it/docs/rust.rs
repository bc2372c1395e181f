//! Rust snippets are excerpts of code that the tests compile, and the examples run as the README says.

use ptero_tests::Run;

use super::{libraries, sandbox_with_model, snippets};

/// Without indentation, and without the marks of a doc comment.
fn lines(text: &str) -> String {
    let bare = |line| {
        str::trim(line)
            .trim_start_matches("///")
            .trim_start_matches("//!")
            .trim()
    };
    text.lines().map(bare).collect::<Vec<_>>().join("\n")
}

#[test]
#[ignore = "needs the repository"]
fn every_rust_snippet_is_in_a_source_file() {
    let sources: Vec<_> = snippets::files(&["*.rs"])
        .iter()
        .map(|it| lines(&it.text))
        .collect();
    let mut missing = String::new();
    for snippet in snippets::of(&snippets::pages(), "rust") {
        let code = lines(&snippet.code);
        if !sources.iter().any(|source| source.contains(&code)) {
            missing += &format!("{}:\n{}\n", snippet.page, snippet.code);
        }
    }
    assert!(missing.is_empty(), "no source file has these:\n{missing}");
}

#[test]
#[ignore = "needs `cargo xtask test`, which builds the examples"]
fn every_linked_rust_example_runs_as_the_readme_says() {
    let sandbox = sandbox_with_model();
    sandbox.write("tokenizer.json", sandbox.read("m/tokenizer.json"));
    sandbox.write(
        "tokenizer_config.json",
        sandbox.read("m/tokenizer_config.json"),
    );
    let readme = &snippets::files(&["README.md"])[0].text;
    let mut names = Vec::new();
    for command in readme.split("--example ").skip(1) {
        let words = shlex::split(command.split('`').next().unwrap()).unwrap();
        let mut example = sandbox.command(libraries().join("../examples").join(&words[0]));
        let outcome = example.args(words.iter().skip(2)).succeeds();
        assert!(!outcome.stdout.is_empty(), "{words:?} printed nothing");
        names.push(format!("{}.rs", words[0]));
    }
    for page in snippets::pages() {
        let links = page
            .text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for (_, file) in links.filter_map(|link| link.split_once("examples/")) {
            let is_run = !file.ends_with(".rs") || names.iter().any(|name| name == file);
            assert!(
                is_run,
                "{} links {file}, which the README's table lacks",
                page.name
            );
        }
    }
}
