//! Installs what tests and benchmarks need from outside the repository, once.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::python;
use crate::workspace::{path_variable, root, shell, step, work_dir};

pub const SMALL_MODEL: &str = "SmolLM2-135M-Instruct";
pub const LARGE_MODEL: &str = "SmolLM2-1.7B-Instruct";
pub const GRANITE: &str = "granite-4.0-350m";

/// The user's word on Qualcomm's licence.
#[derive(clap::Args, Clone, Copy)]
pub struct License {
    /// Accept the licence of Qualcomm's libraries, so that they can be downloaded
    #[arg(long)]
    accept_qnn_license: bool,
}

impl License {
    pub fn flag(self) -> Option<&'static str> {
        self.accept_qnn_license.then_some("--accept-qnn-license")
    }

    /// Fails before any long work if there will be no SDK.
    pub fn check(self) -> Result<()> {
        ensure!(
            self.accept_qnn_license || path_variable("QNN_SDK_ROOT").is_some(),
            "this needs Qualcomm's libraries; pass --accept-qnn-license to have them downloaded, or set QNN_SDK_ROOT"
        );
        Ok(())
    }

    /// `QNN_SDK_ROOT`, or else the SDK that `ptero` installs.
    pub fn sdk(self, sh: &Shell, ptero: &Path) -> Result<PathBuf> {
        if let Some(sdk) = path_variable("QNN_SDK_ROOT") {
            return Ok(sdk);
        }
        let flag = self.flag();
        let install = cmd!(sh, "{ptero} sdk install {flag...}");
        Ok(step("install Qualcomm's libraries", || install.read())?.into())
    }
}

/// `PTERO_TEST_PYTHON`, or else a Python with the packages of `xtask/python/oracles.txt`.
pub fn python() -> Result<PathBuf> {
    path_variable("PTERO_TEST_PYTHON").map_or_else(|| python::environment("oracles"), Ok)
}

/// [`GRANITE`] or a SmolLM model, from the hub. A folder that a test variable names, or one
/// beside `PTERO_TEST_MODEL`, comes first.
pub fn model(name: &str) -> Result<PathBuf> {
    let small = path_variable("PTERO_TEST_MODEL");
    let beside = small.as_ref().map(|model| model.with_file_name(name));
    let given = match name {
        SMALL_MODEL => small,
        GRANITE => path_variable("PTERO_TEST_TOOL_MODEL").or(beside),
        _ => beside,
    };
    if let Some(folder) = given.filter(|folder| folder.is_dir()) {
        return Ok(folder);
    }
    let owner = if name == GRANITE {
        "ibm-granite"
    } else {
        "HuggingFaceTB"
    };
    let files = [
        "config.json",
        "generation_config.json",
        "chat_template.*",
        "*processor_config.json",
        "special_tokens_map.json",
        "tokenizer*.json",
        "model*.safetensors*",
    ];
    download(&format!("{owner}/{name}"), &files)
}

/// A folder with those files of a repository on the hub that match one of `patterns`.
pub fn download(repository: &str, patterns: &[&str]) -> Result<PathBuf> {
    let name = repository.rsplit('/').next().unwrap_or(repository);
    let (python, folder) = (python()?, work_dir().join(name));
    once(&folder, "", |sh| {
        let download = cmd!(
            sh,
            "{python} xtask/python/download.py {repository} {folder} {patterns...}"
        );
        Ok(download.env("HF_HUB_DISABLE_PROGRESS_BARS", "1").run()?)
    })?;
    Ok(folder)
}

/// `PTERO_TEST_DATA`, or else `shared/data` beside the repository, if it is there.
pub fn shared_data() -> Option<PathBuf> {
    let beside = root().with_file_name("shared").join("data");
    path_variable("PTERO_TEST_DATA").or(beside.is_dir().then_some(beside))
}

/// Has `make` fill `folder`, unless it has done so for this `version`. Other processes wait.
pub fn once(folder: &Path, version: &str, make: impl FnOnce(&Shell) -> Result<()>) -> Result<()> {
    fs::create_dir_all(folder)?;
    let lock = File::create(folder.with_added_extension("lock"))?;
    lock.lock()?;
    let stamp = folder.join(".complete");
    if fs::read_to_string(&stamp).is_ok_and(|made| made == version) {
        return Ok(());
    }
    fs::remove_dir_all(folder)?;
    fs::create_dir(folder)?;
    let name = folder.file_name().unwrap_or_default().display();
    step(&format!("set up {name}"), || make(&shell()?))?;
    Ok(fs::write(stamp, version)?)
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn a_folder_is_made_again_only_if_it_is_unfinished_or_stale() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, mut calls) = (parent.path().join("model-1.7B"), 0);
        let mut make = |version, succeeds: bool| {
            let _ = once(&folder, version, |_| {
                calls += 1;
                File::create_new(folder.join("file")).unwrap();
                succeeds.then_some(()).context("interrupted")
            });
            calls
        };
        let counts = [("1", false), ("1", true), ("1", true), ("2", true)].map(|(v, s)| make(v, s));
        assert_eq!(counts, [1, 2, 2, 3]);
    }
}
