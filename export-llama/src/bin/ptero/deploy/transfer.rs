//! Copies to the device what it does not have already.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};

use super::adb::{Adb, quote};
use crate::console;

const MAKE_ROOM: &str = "free some space, or remove old models from it with `adb shell rm`";

/// A file of this machine, and its place in the device's folder.
pub struct Item {
    local: PathBuf,
    len: u64,
    pub name: String,
}

impl Item {
    pub fn new(local: &Path, name: String) -> Result<Self> {
        let context = || format!("cannot read {}", local.display());
        let metadata = local.metadata().with_context(context)?;
        ensure!(metadata.is_file(), "{} is not a file", local.display());
        Ok(Self {
            local: local.canonicalize().with_context(context)?,
            len: metadata.len(),
            name,
        })
    }

    /// Under its own name, in a folder of the device's folder.
    pub fn in_folder(local: &Path, folder: &str) -> Result<Self> {
        let name = local.file_name().unwrap_or_default().display();
        Self::new(local, format!("{folder}/{name}"))
    }

    fn sha256(&self) -> Result<String> {
        let mut hasher = Sha256::new();
        (File::open(&self.local).and_then(|mut file| io::copy(&mut file, &mut hasher)))
            .with_context(|| format!("cannot read {}", self.local.display()))?;
        Ok(format!("{:x}", hasher.finalize()))
    }
}

/// Pushes the items whose content differs on the device, if all of them fit.
pub fn transfer(adb: &Adb, folder: &str, items: &[Item]) -> Result<()> {
    let free = free_bytes(adb, folder)?;
    let (mut changed, mut needed, mut replaced) = (Vec::new(), 0, 0);
    for item in items {
        let remote = format!("{folder}/{}", item.name);
        let ask = |tool| adb.shell(&format!("{tool} 2>/dev/null <{} || true", quote(&remote)));
        let len = ask("wc -c")?.trim().parse().unwrap_or(0);
        if len != item.len || !ask("sha256sum")?.starts_with(&item.sha256()?) {
            (needed, replaced) = (needed + item.len, replaced + len);
            changed.push((item, remote));
        }
    }
    if let Some(room) = free.map(|free| free + replaced) {
        let (room_mb, needed_mb) = (megabytes(room), megabytes(needed));
        ensure!(
            needed <= room,
            "the device's disk is full: it has room for {room_mb} of {needed_mb}; {MAKE_ROOM}"
        );
    }
    for (item, remote) in changed {
        console::note(format_args!(
            "pushing {} ({})",
            item.name,
            megabytes(item.len)
        ));
        adb.push(&item.local, &remote).map_err(|error| {
            // Half a file is of no use, and may be what fills the disk.
            let _ = adb.shell(&format!("rm -f {}", quote(&remote)));
            match error.to_string().contains("No space left") {
                true => anyhow!("the device's disk is full; {MAKE_ROOM}"),
                false => error.context(format!("cannot push {}", item.name)),
            }
        })?;
    }
    Ok(())
}

/// Creates the folder. `None` if the device's `df` does not say.
fn free_bytes(adb: &Adb, folder: &str) -> Result<Option<u64>> {
    let quoted = quote(folder);
    let table = adb
        .shell(&format!(
            "mkdir -p {quoted} && {{ df -Pk {quoted} || true; }}"
        ))
        .with_context(|| format!("cannot create {folder} on the device"))?;
    let available = (table.lines().nth(1)).and_then(|row| row.split_whitespace().nth(3));
    Ok(available.and_then(|it| it.parse::<u64>().ok()?.checked_mul(1024)))
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
