//! Other work that takes a core.

use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A process that is busy until this is dropped.
pub struct Busy(Child);

impl Busy {
    pub fn start() -> Result<Self> {
        let mut hashing = Command::new("sha256sum");
        let child = hashing.arg("/dev/zero").stdin(Stdio::null()).spawn();
        child.map(Self).context("cannot start sha256sum")
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
