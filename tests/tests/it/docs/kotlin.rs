//! The snippets become one program, as Kotlin's compiler is slow to start.

use ptero_tests::Run;

use super::{libraries, sandbox_with_model, snippets};

/// What only Gradle or Android's own classes can run.
const NEEDS_ANDROID: [&str; 3] = ["implementation(", "android.packaging", "Os.setenv"];

#[test]
#[ignore = "needs `cargo xtask test`, which builds the libraries, and kotlinc"]
fn every_kotlin_snippet_runs() {
    let sandbox = sandbox_with_model();
    let mut snippets = snippets::with_released("kotlin");
    snippets.retain(|it| !NEEDS_ANDROID.iter().any(|part| it.code.contains(part)));
    let blocks = snippets.iter().map(|it| {
        format!(
            "// {}\nrun {{\n{}}}\nprintln(\"<done>\")\n",
            it.page, it.code
        )
    });
    let program = include_str!("Context.kt").replace("// SNIPPETS", &blocks.collect::<String>());
    sandbox.write("Snippets.kt", program);

    let classpath = std::env::var("PTERO_TEST_CLASSPATH").unwrap();
    let mut kotlinc = sandbox.command(std::env::var("PTERO_TEST_KOTLINC").unwrap());
    kotlinc.args(["-J-XX:TieredStopAtLevel=1", "-cp", &classpath]);
    kotlinc.args(["Snippets.kt", "-d", "classes"]).succeeds();
    let mut java = sandbox.command("java");
    java.arg(format!("-Djava.library.path={}", libraries().display()));
    java.args(["-cp", &format!("{classpath}:classes"), "docs.SnippetsKt"]);
    assert_eq!(
        java.succeeds().stdout.matches("<done>").count(),
        snippets.len()
    );
}
