//! Each snippet becomes a function's body, after the `static` functions that the snippets define.

use ptero_tests::Run;

use super::snippets::{self, ROOT};
use super::{libraries, sandbox_with_model};

/// Splits a snippet into its `static` functions and its statements.
fn split(code: &str) -> (Vec<&str>, &str) {
    let mut functions = Vec::new();
    let mut rest = code;
    while rest.starts_with("static ") {
        let (function, after) = rest.split_at(rest.find("\n}\n").unwrap() + 3);
        functions.push(function);
        rest = after.trim_start();
    }
    (functions, rest)
}

#[test]
#[ignore = "needs `cargo xtask test`, which builds the library"]
fn every_c_snippet_runs() {
    let sandbox = sandbox_with_model();
    let mut functions = Vec::new();
    let snippets = snippets::with_released("c");
    for snippet in &snippets {
        let (own_functions, statements) = split(&snippet.code);
        if !own_functions.is_empty() {
            functions = own_functions;
        }
        let program = include_str!("context.c")
            .replace("// FUNCTIONS", &functions.concat())
            .replace("// STATEMENTS", statements);
        sandbox.write("snippet.c", program);
        let mut cc = sandbox.command("cc");
        cc.args([
            "-Wall",
            "-Werror",
            "-Wno-unused-function",
            "snippet.c",
            "-o",
            "snippet",
        ]);
        cc.arg(format!("-I{ROOT}/runner-c/include"));
        cc.arg(libraries().join("libptero.so")).succeeds();

        let mut run = sandbox.command(sandbox.path("snippet"));
        let output = run.env("LD_LIBRARY_PATH", libraries()).output().unwrap();
        let is_clean = output.status.success() && output.stderr.is_empty();
        assert!(
            is_clean && !output.stdout.is_empty(),
            "{}: {output:?}",
            snippet.page
        );
    }
}
