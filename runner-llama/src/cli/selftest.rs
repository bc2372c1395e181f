//! `selftest`: whether this machine answers as the twin did.

use std::path::PathBuf;

use clap::Args;

use super::args::BackendArgs;
use super::{Failure, console, supervisor};
use crate::{BackendKind, LoadOptions, Speculation};

const QUALITY_NOT_MET: u8 = 3;

/// The arguments of `selftest`.
#[derive(Args, Clone, Debug)]
pub struct Selftest {
    /// The model, a .pte file or a catalog
    file: PathBuf,
    /// Print one JSON object with the chip, the versions and the results, for a bug report
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Selftest {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        let backend = self.backend;
        if backend.profile.is_some() {
            console::warn("--profile has no effect on selftest; give it to `bench`");
        }
        ptero_backend_qnn::diagnostics::set_verbose(backend.verbose);
        if backend.speculate.is_some() || backend.draft.is_some() {
            console::warn("--speculate and --draft have no effect on selftest");
        }
        let options = LoadOptions {
            speculation: Speculation::Off,
            profiler: None,
            ..backend.over(LoadOptions::default())
        };
        supervisor::step(format!("testing {}", self.file.display()));
        let result = crate::selftest(&self.file, &options)?;
        if result.backend == BackendKind::Emulator {
            console::note(
                "this ran on Qualcomm's emulator, whose speed says nothing about a phone",
            );
        }
        let printed = if self.json {
            console::print_json(&result)
        } else {
            console::print(&result)
        };
        match printed {
            Ok(()) | Err(Failure::Quiet(_)) if !result.ok => Err(Failure::Quiet(QUALITY_NOT_MET)),
            printed => printed,
        }
    }
}
