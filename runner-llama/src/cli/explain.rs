//! `inspect` and `doctor`.

use std::fmt::Write;
use std::path::PathBuf;

use clap::Args;
use ptero_backend_qnn::Soc;
use serde_json::json;

use super::advice::with_flags;
use super::{Failure, console, supervisor};
use crate::DoctorOptions;

/// The arguments of `inspect`.
#[derive(Args, Clone, Debug)]
pub struct Inspect {
    /// A .pte file or a catalog
    file: PathBuf,
    /// Print one JSON object, with the metadata methods too
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub(super) fn run(mut self) -> Result<(), Failure> {
        super::catalog::pick_here(&mut self.file)?;
        supervisor::step(format!("reading {}", self.file.display()));
        let inspection = crate::inspect(&self.file)?;
        if self.json {
            console::print_json(&inspection)
        } else {
            console::print(inspection)
        }
    }
}

/// The arguments of `doctor`.
#[derive(Args, Clone, Debug)]
pub struct Doctor {
    /// A .pte file or a catalog; without one, only the chip and the libraries are checked
    file: Option<PathBuf>,
    /// Ask about devices with these chips, not about this machine
    #[arg(long, value_name = "NAME,...")]
    soc: Option<String>,
    /// Qualcomm's SDK, or a folder with its libraries
    #[arg(long, value_name = "DIR")]
    qnn_sdk: Option<PathBuf>,
    /// A tokenizer file to check against the model
    #[arg(long, value_name = "FILE", requires = "file")]
    tokenizer: Option<PathBuf>,
    /// A .ptd file with the weights; repeat it for more
    #[arg(long, value_name = "FILE", requires = "file")]
    data: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub(super) fn run(self) -> Result<(), Failure> {
        let chips = self.soc.as_deref().map_or(Ok(Vec::new()), Soc::list);
        let mut chips = chips.map_err(Failure::usage)?.into_iter();
        let options = DoctorOptions {
            soc: chips.next(),
            other_socs: chips.collect(),
            qnn_sdk: self.qnn_sdk,
            data: self.data,
            tokenizer: self.tokenizer,
        };
        supervisor::step("checking the file and the libraries");
        let mut diagnosis = crate::doctor(self.file.as_deref(), &options);
        for finding in &mut diagnosis.findings {
            finding.cause = with_flags(&finding.cause).into();
            finding.mend = with_flags(&finding.mend).into();
        }
        let ok = diagnosis.is_ok();
        let printed = if self.json {
            let (findings, passed) = (&diagnosis.findings, &diagnosis.passed);
            console::print_json(&json!({"ok": ok, "findings": findings, "passed": passed}))
        } else {
            let mut text = String::new();
            for fact in &diagnosis.passed {
                let _ = writeln!(text, "ok       {fact}");
            }
            for finding in &diagnosis.findings {
                let _ = writeln!(text, "{:<9}{}", finding.severity, finding.cause);
                let _ = writeln!(text, "         fix: {}", finding.mend);
            }
            console::print(text)
        };
        // The status stands even if the reader has left.
        match printed {
            Ok(()) | Err(Failure::Quiet(_)) if !ok => Err(Failure::Quiet(1)),
            printed => printed,
        }
    }
}
