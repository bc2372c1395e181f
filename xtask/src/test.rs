//! `cargo xtask test`: the tests that plain `cargo test` ignores, with all the others.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use xshell::{Cmd, Shell, cmd};

use crate::inputs::{self, GRANITE, License, SMALL_MODEL};
use crate::kotlin::Kotlin;
use crate::workspace::{all_of, binaries, shell, step};

/// The tests that `cargo xtask test-device` runs.
pub const QEMU_TESTS: &str = "qemu::";
const KOTLIN_TESTS: &str = "kotlin::";
const SHARED_DATA_TESTS: &str = "shared_data::";
/// They read what ExecuTorch takes minutes to export.
const EXPORT_TESTS: &str = "_exports::";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    license: License,
    /// For the test programs, such as the name of a test
    #[arg(last = true)]
    harness_args: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    args.license.check()?;
    let sh = &shell()?;
    let downloads = std::thread::spawn(|| {
        let python = inputs::python()?;
        anyhow::Ok((python, inputs::model(SMALL_MODEL)?, inputs::model(GRANITE)?))
    });
    let built = binaries(sh).and_then(|folder| {
        step("build the tests", || {
            cargo_test(sh).args(["--no-run"]).run()
        })
        .map(|()| folder)
    });
    let (python, model, tool_model) =
        (downloads.join()).map_err(|_| anyhow!("a download panicked"))??;
    let folder = built?;
    use_binaries(sh, &folder, args.license)?;
    sh.set_var("PTERO_TEST_PYTHON", python);
    sh.set_var("PTERO_TEST_MODEL", model);
    sh.set_var("PTERO_TEST_TOOL_MODEL", tool_model);
    sh.set_var("PTERO_TEST_WHEEL", crate::wheel::build(sh, &folder)?);

    let mut skipped = vec!["--skip", QEMU_TESTS];
    let shared_data = inputs::shared_data();
    match &shared_data {
        Some(folder) => sh.set_var("PTERO_TEST_DATA", folder),
        None => skipped.extend(["--skip", SHARED_DATA_TESTS]),
    }
    if sh.var_os("PTERO_TEST_EXPORTS").is_none() {
        skipped.extend(["--skip", EXPORT_TESTS]);
    }
    let kotlin = Kotlin::find();
    match &kotlin {
        Ok(kotlin) => {
            sh.set_var("PTERO_TEST_CLASSPATH", kotlin.test_classpath()?);
            sh.set_var("PTERO_TEST_KOTLINC", kotlin.compiler());
        }
        Err(_) => skipped.extend(["--skip", KOTLIN_TESTS]),
    }
    let run = |command: Cmd, ignored: &[&str]| {
        let command = command.args(["--no-fail-fast", "--"]).args(ignored);
        command.args(&args.harness_args).run()
    };
    let all = [&["--include-ignored"], &skipped[..]].concat();
    let outcome = all_of([
        step("run the tests", || run(cargo_test(sh).arg("--tests"), &all)),
        // To rustdoc, an ignored example is one that is not meant to compile.
        step("run the doctests", || run(cargo_test(sh).arg("--doc"), &[])),
        step("test xtask", || {
            run(cmd!(sh, "cargo test --locked -p ptero-xtask"), &[])
        }),
    ]);
    if let Err(reason) = kotlin {
        eprintln!("note: the Kotlin tests were left out, as {reason}");
    }
    if shared_data.is_none() {
        eprintln!(
            "note: the shared-data suite was left out, as there is no ../shared/data and PTERO_TEST_DATA is not set"
        );
    }
    outcome
}

/// Always the same packages and features, so that each is compiled once. xtask is apart because
/// it has been compiled already, with other features.
pub fn cargo_test(sh: &Shell) -> Cmd<'_> {
    cmd!(
        sh,
        "cargo test --locked --workspace --exclude ptero-xtask --all-features"
    )
}

/// Points the tests at the binaries in `folder`, and at the SDK.
pub fn use_binaries(sh: &Shell, folder: &Path, license: License) -> Result<()> {
    let sdk = license.sdk(sh, &folder.join("ptero"));
    sh.set_var("QNN_SDK_ROOT", sdk.context("there is no SDK")?);
    sh.set_var("PTERO_TEST_BIN_DIR", folder);
    Ok(())
}
