//! `cargo xtask lint`: every check that runs no test.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::workspace::{all_of, shell, step};
use crate::{codegen, inputs};

pub fn run() -> Result<()> {
    let sh = &shell()?;
    let all = ["--locked", "--workspace", "--all-features"];
    all_of([
        step("rustfmt", || cmd!(sh, "cargo fmt --all --check").run()),
        step("generated code", || codegen::check(sh)),
        step("clippy", || {
            cmd!(sh, "cargo clippy {all...} --all-targets -- -D warnings").run()
        }),
        step("rustdoc", || {
            let rustdoc = cmd!(sh, "cargo doc {all...} --lib --no-deps");
            rustdoc.env("RUSTDOCFLAGS", "-D warnings").run()
        }),
        step("packaging", || {
            cmd!(
                sh,
                "cargo package --locked --quiet --workspace --no-verify --allow-dirty"
            )
            .run()
        }),
        step("ktlint", || {
            cmd!(sh, "ktlint android/**/*.kt android/**/*.kts tests/**/*.kt").run()
        }),
        step("ruff and mypy", || python(sh)),
    ])
}

fn python(sh: &Shell) -> Result<()> {
    let python = inputs::python()?;
    let files = cmd!(
        sh,
        "git ls-files --cached --others --exclude-standard *.py *.pyi"
    )
    .read()?;
    let check = |tool: &[&str]| {
        let command = cmd!(sh, "{python} -m {tool...}").args(files.lines());
        Ok(command.run()?)
    };
    all_of(
        [
            &["ruff", "check"][..],
            &["ruff", "format", "--check"],
            &["mypy"],
        ]
        .map(check),
    )
}
