//! Finished quantizations, kept so that a second export only compiles.
//!
//! An entry is a folder named after a hash of all that decides its weights. It is made under
//! another name and renamed, so one that exists is whole.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ptero_exir::{Constant, Graph, store};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::quantize::{Quantized, Summary};
use super::{Journal, Model, Target};
use crate::{Calibration, Error};

/// Part of every key. Raise it with any change to what the quantizer gives.
const REVISION: u32 = 4;
const SUMMARY_FILE: &str = "summary.json";
/// Beyond this size, the entries that were used longest ago go.
const MAX_BYTES: u64 = 10_000_000_000;
/// An entry that was used more recently may belong to an export that is still running.
const IN_USE: Duration = Duration::from_secs(6 * 3600);

pub(super) fn key(
    model: &Model,
    target: &Target,
    calibration: &Calibration,
) -> Result<String, Error> {
    const PIECE_BYTES: usize = 1 << 20;
    const WEIGHTS_AT_ONCE: usize = 8;
    let (options, language) = (&target.options, &model.language);
    let chip = options
        .soc
        .map(|it| (it.supports_lpbq(), it.supports_16x16()));
    let (version, context) = (env!("CARGO_PKG_VERSION"), target.lengths.context);
    // A file's size depends on its methods too.
    let goal = options.goal.map(|it| {
        let shares = target.npu.as_ref().map(|npu| npu.options.share_weights);
        format!("{it:?} {:?} {shares:?}", target.lengths)
    });
    let inputs = (
        (version, REVISION, &model.checkpoint.fingerprint),
        (target.recipe.quantize(), chip, context, options.seed),
        (calibration, language.bos_id, &language.stop_ids),
        (options.effort, goal),
    );
    let json = serde_json::to_vec(&inputs).expect("plain data");
    let mut hasher = Sha256::new_with_prefix(json);
    // The fingerprint misses an edit that keeps a file's size and time.
    let graph = model.graph(1, 1)?;
    let constants: Vec<_> = graph.nodes().filter_map(|(_, it)| it.constant()).collect();
    let digest = |constant: &&Constant| {
        let tensor = constant.load()?;
        let real = tensor.to_real();
        let pieces = bytemuck::cast_slice::<_, u8>(&real).par_chunks(PIECE_BYTES);
        Ok::<Vec<_>, Error>(pieces.map(Sha256::digest).collect())
    };
    for group in constants.chunks(WEIGHTS_AT_ONCE) {
        for digests in group.par_iter().map(digest).collect::<Vec<_>>() {
            digests?.iter().for_each(|it| hasher.update(it));
        }
    }
    Ok(format!("{:.32x}", hasher.finalize()))
}

/// The entry at `folder`. One that is damaged is removed.
pub(super) fn find(folder: &Path, journal: &Journal) -> Option<Quantized> {
    // The passes leave no dumps unless they run.
    let found = (journal.dump_folder.is_none() && folder.exists()).then(|| open(folder).ok())?;
    let is_whole = |it: &Quantized| {
        let mut constants = it.graph.nodes().filter_map(|(_, node)| node.constant());
        constants.all(|constant| constant.load().is_ok())
    };
    let found = found.filter(is_whole);
    // Failing at either only costs room or time later.
    let _ = match found {
        Some(_) => File::open(folder).and_then(|it| it.set_modified(SystemTime::now())),
        None => fs::remove_dir_all(folder).or_else(|_| fs::remove_file(folder)),
    };
    let (mut found, folder) = (found?, folder.display());
    journal.note(format!(
        "the quantized weights come from the cache at {folder}"
    ));
    found.cached = true;
    Some(found)
}

/// The folder in which an entry is made. It is removed after an error, but outlasts an export that
/// is interrupted or killed, so that the next one resumes.
pub(super) struct Partial {
    pub path: PathBuf,
    _lock: File,
}

impl Partial {
    /// The first such folder of `entry` that no other export is using.
    pub fn of(entry: &Path) -> Result<Self, Error> {
        let mut number = 0;
        loop {
            let path = entry.with_extension(format!("{number}.partial"));
            let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
            let lock = lock.map_err(Error::io("create", &path))?;
            // A file system with no locks only loses this protection.
            if !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                // Pruning spares what was used lately.
                let _ = lock.set_modified(SystemTime::now());
                return Ok(Self { path, _lock: lock });
            }
            number += 1;
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        // It is gone already if it has become the entry.
        let _ = fs::remove_dir_all(&self.path);
    }
}

/// Completes the entry whose weights are in `aside`, and moves it to `folder`.
pub(super) fn keep(
    graph: &Graph,
    summary: &Summary,
    aside: &Path,
    folder: &Path,
) -> Result<Quantized, Error> {
    store::save_graphs(aside, std::slice::from_ref(graph))?;
    let (path, summary) = (aside.join(SUMMARY_FILE), serde_json::to_vec(summary));
    fs::write(&path, summary.expect("plain data")).map_err(Error::io("write", &path))?;
    // Another export may have finished the same entry first.
    let renamed = fs::rename(aside, folder)
        .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) });
    renamed.map_err(Error::io("write", folder))?;
    open(folder)
}

fn open(folder: &Path) -> Result<Quantized, Error> {
    let path = folder.join(SUMMARY_FILE);
    let read = fs::read(&path).and_then(|json| Ok(serde_json::from_slice::<Summary>(&json)?));
    let summary = read.map_err(Error::io("read", &path))?;
    let graph = store::load_graphs(folder)?.pop();
    let graph =
        graph.ok_or_else(|| Error::io("read", folder)(std::io::ErrorKind::InvalidData.into()))?;
    Ok(Quantized {
        graph,
        summary,
        cached: false,
    })
}

/// Removes old entries, and what killed exports left behind, until the rest is small enough.
pub(super) fn prune(cache: &Path) {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let describe = |path: PathBuf| {
        let idle = path.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        let files = list(&path).flat_map(|file| file.metadata());
        let bytes: u64 = files.map(|it| it.len()).sum();
        Some((idle, bytes, path))
    };
    let is_partial = |path: &Path| path.extension().is_some_and(|it| it == "partial");
    let folders = list(cache).map(|entry| entry.path());
    let ours = folders.filter(|path| is_partial(path) || path.join(SUMMARY_FILE).is_file());
    let mut entries: Vec<_> = ours.filter_map(describe).collect();
    entries.sort();
    let mut total = 0;
    for (idle, bytes, path) in entries {
        total += bytes;
        if idle > IN_USE && (total > MAX_BYTES || is_partial(&path)) {
            let _ = fs::remove_dir_all(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_spares_recent_entries_and_strangers() {
        let cache = tempfile::tempdir().unwrap();
        let entries = [
            ("new", 0, 6),
            ("busy", 1, 6),
            ("old", 9, 1),
            (".a.partial", 9, 0),
            ("mine", 9, 20),
        ];
        for (name, hours, gigabytes) in entries {
            let folder = cache.path().join(name);
            fs::create_dir(&folder).unwrap();
            let file = if name == "mine" {
                "notes"
            } else {
                SUMMARY_FILE
            };
            File::create(folder.join(file))
                .unwrap()
                .set_len(gigabytes * 1_000_000_000)
                .unwrap();
            let used = SystemTime::now() - Duration::from_secs(hours * 3600 + 1);
            File::open(&folder).unwrap().set_modified(used).unwrap();
        }
        prune(cache.path());
        let left = entries.map(|(name, ..)| cache.path().join(name).exists());
        assert_eq!(left, [true, true, false, false, true]);
    }
}
