//! `cargo xtask wheel`: the Python package with the `ptero` command, for people who have no Rust.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::python;
use crate::workspace::{binaries, root, shell, step, target_dir};

pub fn run() -> Result<()> {
    let sh = &shell()?;
    println!("{}", build(sh, &binaries(sh)?)?.display());
    Ok(())
}

/// Packs the `ptero` in the folder `built` with a module of the same profile, which shares its build.
pub fn build(sh: &Shell, built: &Path) -> Result<PathBuf> {
    let python = python::environment("wheel")?;
    let maturin = python.with_file_name("maturin");
    let profile = if built.ends_with("debug") {
        "dev"
    } else {
        "release"
    };
    // maturin reads what the module needs of glibc, but not what the command does.
    let glibc = cmd!(sh, "getconf GNU_LIBC_VERSION").read();
    let glibc = glibc.context("the wheel is for Linux with glibc")?;
    let platform = glibc.replace("glibc ", "manylinux_").replace('.', "_");

    let data = root().join("python/ptero.data");
    let (command, packed) = (
        built.join("ptero"),
        sh.create_dir(data.join("scripts"))?.join("ptero"),
    );
    cmd!(sh, "strip -o {packed} {command}").run()?;
    let folder = sh.create_dir(target_dir().join("wheels"))?;
    let aside = folder.join("partial");
    sh.remove_path(&aside)?;
    let options = [
        "--locked",
        "--strip",
        "--manifest-path",
        "python/Cargo.toml",
    ];
    let build = cmd!(
        sh,
        "{maturin} build {options...} --profile {profile} --compatibility {platform} --interpreter {python} --out {aside}"
    );
    let outcome = step("build the wheel", || build.run());
    sh.remove_path(data)?;
    outcome?;

    let made = sh
        .read_dir(&aside)?
        .pop()
        .context("maturin wrote no wheel")?;
    let wheel = folder.join(made.file_name().unwrap_or_default());
    std::fs::rename(made, &wheel)?;
    sh.remove_path(aside)?;
    Ok(wheel)
}
