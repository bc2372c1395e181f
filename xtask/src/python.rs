//! Python environments in which every package is pinned, so that no new release can break them.
//!
//! `xtask/python/NAME.in` lists what an environment needs. `NAME.txt` adds all of the dependencies,
//! and `cargo xtask pin` writes it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::inputs::once;
use crate::workspace::{root, shell, step, work_dir};

const UV: &str = "uv==0.14.0";
const UV_OPTIONS: [&str; 2] = ["--quiet", "--system-certs"];
const ENVIRONMENTS: [&str; 4] = ["oracles", "wheel", "executorch", "llama-cpp"];

/// The Python of the environment `name`, which is installed on first use.
pub fn environment(name: &str) -> Result<PathBuf> {
    let pins = file(name, "txt");
    let folder = work_dir().join(format!("python-{name}"));
    let python = folder.join("bin/python");
    once(&folder, &fs::read_to_string(&pins)?, |sh| {
        create(sh, &folder)?;
        let install = cmd!(
            sh,
            "{python} -m uv pip install {UV_OPTIONS...} --python {python} --no-deps --build-constraints {pins} -r {pins}"
        );
        Ok(install.run()?)
    })?;
    Ok(python)
}

/// Writes each environment's pins. A version that is pinned already stays if it still fits.
pub fn pin() -> Result<()> {
    let folder = work_dir().join("python-uv");
    once(&folder, UV, |sh| create(sh, &folder))?;
    let python = folder.join("bin/python");
    let sh = shell()?;
    for name in ENVIRONMENTS {
        let needs = file(name, "in");
        let pins = file(name, "txt");
        let compile = cmd!(
            sh,
            "{python} -m uv pip compile {UV_OPTIONS...} --no-header --no-annotate {needs} --output-file {pins}"
        )
        .args(["--python-version", "3.11"])
        .args(["--python-platform", "x86_64-manylinux_2_36"]);
        step(&format!("pin {name}"), || compile.run())?;
    }
    Ok(())
}

fn file(name: &str, extension: &str) -> PathBuf {
    root().join(format!("xtask/python/{name}.{extension}"))
}

fn create(sh: &Shell, folder: &Path) -> Result<()> {
    cmd!(sh, "python3 -m venv {folder}")
        .run()
        .context("this needs Python 3.11 or later with its venv module")?;
    let python = folder.join("bin/python");
    let install = cmd!(
        sh,
        "{python} -m pip install --quiet --disable-pip-version-check {UV}"
    );
    Ok(install.run()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requirements(name: &str, extension: &str) -> Vec<String> {
        let text = fs::read_to_string(file(name, extension)).unwrap();
        let normal = |line: &str| {
            let (package, version) = line.split_once("==").expect("an exact version");
            let package = package.split('[').next().unwrap().replace('_', "-");
            format!("{package}=={version}")
        };
        let lines = text.lines().filter(|line| !line.starts_with(['#', '-']));
        lines.map(normal).collect()
    }

    #[test]
    fn the_pins_hold_what_each_environment_needs() {
        for name in ENVIRONMENTS {
            let pins = requirements(name, "txt");
            for need in requirements(name, "in") {
                assert!(pins.contains(&need), "{need}: run `cargo xtask pin`");
            }
        }
    }
}
