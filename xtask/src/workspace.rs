//! Where things are, and how a step is run.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask lies in the workspace")
}

/// A variable that names a path, made absolute because commands run in other folders.
pub fn path_variable(name: &str) -> Option<PathBuf> {
    std::path::absolute(env::var_os(name)?).ok()
}

pub fn target_dir() -> PathBuf {
    path_variable("CARGO_TARGET_DIR").unwrap_or_else(|| root().join("target"))
}

/// Where downloads are kept. Builds in different target folders share them.
pub fn work_dir() -> PathBuf {
    root().join("target/xtask")
}

/// Starts this program again without the variables that `cargo run` gave it. Build scripts watch
/// them, so a build from here and one from the user's shell would each make the other stale.
pub fn drop_cargo_variables() -> Result<()> {
    let is_cargos =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    let mut again = Command::new(env::current_exe()?);
    for (name, _) in env::vars_os().filter(|(name, _)| is_cargos(&name.to_string_lossy())) {
        again.env_remove(name);
    }
    match again.get_envs().len() {
        0 => Ok(()),
        _ => Err(again.args(env::args_os().skip(1)).exec().into()),
    }
}

/// A shell at the workspace's root.
pub fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(root());
    sh.set_var("CARGO_TARGET_DIR", target_dir());
    Ok(sh)
}

/// Whether `program --version` starts.
pub fn is_installed(program: &str) -> bool {
    let started = Command::new(program).arg("--version").output();
    started.is_ok()
}

/// Runs one step, and prints how long it took.
pub fn step<T, E: Into<anyhow::Error>>(
    name: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let start = Instant::now();
    let result = work().map_err(Into::into);
    let outcome = if result.is_ok() { "done" } else { "FAILED" };
    eprintln!("==> {name}: {outcome} in {} s", start.elapsed().as_secs());
    result.with_context(|| name.to_owned())
}

/// Fails with every failure among `results`, so that one does not hide the next.
pub fn all_of(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let failures = results.into_iter().filter_map(Result::err);
    let failures: Vec<_> = failures.map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), failures.join("\nerror: "));
    Ok(())
}

/// Builds optimized `ptero` and `ptero-run`, and returns their folder.
pub fn build_binaries(sh: &Shell) -> Result<PathBuf> {
    // With no package named, the features are those of `cargo run --release`, so both share a build.
    step("build ptero and ptero-run", || {
        cmd!(
            sh,
            "cargo build --locked --release --bin ptero --bin ptero-run"
        )
        .run()
    })?;
    Ok(target_dir().join("release"))
}

/// The folder `PTERO_TEST_BIN_DIR`, or else that of a fresh build.
pub fn binaries(sh: &Shell) -> Result<PathBuf> {
    path_variable("PTERO_TEST_BIN_DIR").map_or_else(|| build_binaries(sh), Ok)
}
