//! ExecuTorch's own exporter, as a peer.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::measure::{Cost, measure};
use crate::workspace::{root, work_dir};

pub const NAME: &str = "ExecuTorch 1.6.0";

#[derive(Clone, Copy)]
pub struct Export {
    pub cost: Cost,
    /// The compiler's count for the last graph that it finished.
    pub ddr_read_bytes: Option<f64>,
}

/// `mode` is `kv` or `hybrid`.
pub fn export(python: Option<&Path>, sdk: &Path, mode: &str) -> Result<Export> {
    let python = match python {
        Some(python) => std::path::absolute(python)?,
        None => crate::python::environment("executorch")?,
    };
    let folder = work_dir().join(format!("bench/executorch-{mode}"));
    std::fs::create_dir_all(&folder)?;
    let log_path = folder.join("export.log");
    let log = File::create(&log_path)?;
    let mut command = Command::new(python);
    command
        .arg(root().join("xtask/peers/executorch_export.py"))
        .arg(mode)
        .current_dir(&folder)
        .env("QNN_SDK_ROOT", sdk)
        .env("LD_LIBRARY_PATH", sdk.join("lib/x86_64-linux-clang"))
        .stdout(log.try_clone()?)
        .stderr(log);
    let cost = measure(command).with_context(|| format!("see {}", log_path.display()))?;
    Ok(Export {
        cost,
        ddr_read_bytes: ddr_read_bytes(&String::from_utf8_lossy(&std::fs::read(log_path)?)),
    })
}

pub fn ddr_read_bytes(log: &str) -> Option<f64> {
    let (_, rest) = log.rsplit_once("read_total_bytes=")?;
    rest.split(|c: char| !c.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}
