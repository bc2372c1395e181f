//! Copies to the device what it does not have already.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};

use super::adb::{Adb, quote};
use crate::console;

/// The file in a folder of the device that lists what was pushed there.
const RECORD: &str = ".ptero-pushed";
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

    /// The size of the device's file at `remote`, unless it has this content.
    fn stale_bytes(&self, adb: &Adb, remote: &str) -> Result<Option<u64>> {
        let ask = |tool| adb.shell(&format!("{tool} 2>/dev/null <{} || true", quote(remote)));
        let len = ask("wc -c")?.trim().parse().unwrap_or(0);
        let is_same = len == self.len && ask("sha256sum")?.starts_with(&self.sha256()?);
        Ok((!is_same).then_some(len))
    }
}

/// Records the items' places in a folder that others may use too, and refuses if one of them holds
/// a different file that no earlier deploy put there.
pub fn claim<'a>(adb: &Adb, folder: &str, items: impl Iterator<Item = &'a Item>) -> Result<()> {
    let record = quote(&format!("{folder}/{RECORD}"));
    let recorded = adb.shell(&format!("cat {record} 2>/dev/null || true"))?;
    let mut new = Vec::new();
    for item in items {
        let line = item.name.escape_default().to_string();
        if recorded.lines().any(|it| it == line) {
            continue;
        }
        let remote = format!("{folder}/{}", item.name);
        let quoted = quote(&remote);
        let found = adb.shell(&format!(
            "if [ -e {quoted} ] || [ -L {quoted} ]; then echo yes; fi"
        ))?;
        if found.trim().is_empty() {
            new.push(quote(&line));
        } else {
            ensure!(
                item.stale_bytes(adb, &remote)?.is_none(),
                "{remote} on the device is a file that ptero did not put there; remove it, or \
                 choose another folder with --device-dir"
            );
        }
    }
    if !new.is_empty() {
        let script = format!(
            "mkdir -p {} && printf '%s\\n' {} >>{record}",
            quote(folder),
            new.join(" ")
        );
        adb.shell(&script)
            .with_context(|| format!("cannot write in {folder} on the device"))?;
    }
    Ok(())
}

/// Pushes the items whose content differs on the device, if all of them fit.
pub fn transfer(adb: &Adb, folder: &str, items: &[Item]) -> Result<()> {
    let free = free_bytes(adb, folder)?;
    let mut changed = Vec::new();
    let mut needed = 0;
    let mut replaced = 0;
    for item in items {
        let remote = format!("{folder}/{}", item.name);
        if let Some(len) = item.stale_bytes(adb, &remote)? {
            needed += item.len;
            replaced += len;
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
