//! Tries what was linked on a real Bionic.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::cmd;

use super::TRIPLE;
use crate::device::cross::Cross;

/// Checks that a program and a library each catch their own panic, and that `libraries` load.
/// `root` holds Android's `system` folder.
pub fn check_under_qemu(cross: &Cross, root: &Path, libraries: &[PathBuf]) -> Result<()> {
    let sh = cross.shell();
    let (folder, linker) = (sh.create_temp_dir()?, cross.linker()?);
    let [program, library] = ["probe", "libprobe.so"].map(|name| folder.path().join(name));
    for (kind, output) in [("bin", &program), ("cdylib", &library)] {
        cmd!(
            sh,
            "rustc xtask/src/device/bionic/probe.rs --edition 2024 -D warnings"
        )
        .args(["--target", TRIPLE, "--crate-type", kind, "-o"])
        .arg(output)
        .arg(format!("-Clinker={}", linker.display()))
        .run()?;
    }
    cmd!(
        sh,
        "qemu-aarch64 -L {root} {program} {library} {libraries...}"
    )
    .run()?;
    Ok(())
}
