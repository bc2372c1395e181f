//! The memory and the disk space of the machine that exports.

use std::path::Path;

use ptero_problem::Text;

use crate::error::Error;

/// Refuses a folder whose disk has less than `needed` bytes free.
pub(crate) fn check_disk(folder: &Path, needed: u64, fix: Text) -> Result<(), Error> {
    // Some file systems report no blocks at all; a write then finds out.
    let disk = rustix::fs::statvfs(folder).ok();
    let disk = disk.filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Some(free) if free < needed => Err(Error::DiskSpace {
            folder: folder.to_owned(),
            needed,
            free,
            fix,
        }),
        _ => Ok(()),
    }
}

/// The memory that the system can give without swapping, where it says so.
pub(crate) fn available_memory() -> Option<u64> {
    kilobytes_in("/proc/meminfo", "MemAvailable:")
}

/// The most memory that this process has held, where the system says so.
pub(crate) fn peak_memory() -> Option<u64> {
    kilobytes_in("/proc/self/status", "VmHWM:")
}

fn kilobytes_in(file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    let kilobytes: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
    kilobytes.checked_mul(1024)
}
