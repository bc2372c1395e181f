//! Finished quantizations, kept so that a second export only compiles.
//!
//! An entry is a folder named after a hash of all that decides its weights. It is made under
//! another name and renamed, so one that exists is whole.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ptero_exir::{Constant, Graph, store};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::error::Error;
use crate::kind::{Context, Kind};
use crate::log::Log;
use crate::machine::check_disk;
use crate::report::CalibrationSummary;
use crate::scratch::Scratch;

/// Part of every key. Raise it with any change to what the quantizer gives.
const REVISION: u32 = 7;
const KEY_DIGITS: usize = 32;
const SUMMARY_FILE: &str = "summary.json";
/// Beyond this size, the entries that were used longest ago go.
const MAX_BYTES: u64 = 10_000_000_000;
/// An entry that was used more recently may belong to an export that is still running.
const IN_USE: Duration = Duration::from_secs(6 * 3600);

/// A network that is ready to be checked and compiled.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// Its graph, in the shape that was calibrated. With fp16 it is the float graph. A pass of
    /// your own must keep the order of the inputs and outputs, and the names of the nodes.
    pub graph: Graph,
    /// The ids of the user's texts that calibration left for the check. No file gets them.
    pub held_out: Vec<Vec<u32>>,
    pub(crate) summary: Summary,
    pub(crate) cached: bool,
}

/// What quantizing found out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub calibration: CalibrationSummary,
    /// The relative error that each layer adds by itself.
    pub errors: Vec<Option<f64>>,
    pub matches: BTreeMap<String, usize>,
}

impl Quantized {
    pub(crate) fn float(graph: Graph) -> Self {
        Self {
            graph,
            summary: Summary::default(),
            held_out: Vec::new(),
            cached: false,
        }
    }

    fn open(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(SUMMARY_FILE);
        let read = fs::read(&path).and_then(|json| Ok(serde_json::from_slice::<Summary>(&json)?));
        let summary = read.map_err(Error::io("read", &path))?;
        let missing = || Error::io("read", folder)(std::io::ErrorKind::InvalidData.into());
        Ok(Self {
            graph: store::load_graphs(folder)?.pop().ok_or_else(missing)?,
            summary,
            held_out: Vec::new(),
            cached: false,
        })
    }

    fn is_whole(&self) -> bool {
        let mut constants = self.graph.nodes().filter_map(|(_, node)| node.constant());
        constants.all(|constant| constant.load().is_ok())
    }
}

pub(crate) fn key(kind: &dyn Kind, context: Context) -> Result<String, Error> {
    const PIECE_BYTES: usize = 1 << 20;
    const WEIGHTS_AT_ONCE: usize = 8;
    let Context { options, plan, .. } = context;
    let chip = options
        .soc
        .map(|it| (it.supports_lpbq(), it.supports_16x16()));
    // A file's size depends on its methods too.
    let goal = options.goal.map(|goal| {
        let copies = plan.npu().map(|_| plan.copies());
        format!("{goal:?} {:?} {copies:?}", plan.methods)
    });
    let network = kind.network()?;
    let graph = network.graph();
    let inputs = (
        (env!("CARGO_PKG_VERSION"), REVISION),
        (
            plan.recipe.quantization(),
            chip,
            options.seed,
            options.effort,
            goal,
        ),
        (
            graph.to_string(),
            format!("{:?}", network.blocks()),
            kind.measure(),
        ),
    );
    let mut hasher = Sha256::new_with_prefix(serde_json::to_vec(&inputs).expect("plain data"));
    hasher.update(kind.fingerprint());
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
    Ok(format!("{:.KEY_DIGITS$x}", hasher.finalize()))
}

pub(crate) struct Cache {
    /// The user's cache, or a folder that goes with the export if there is none to write to.
    writable: PathBuf,
    /// The user's cache even if it is read-only, or else the same.
    readable: PathBuf,
}

impl Cache {
    pub fn open(folder: Option<&Path>, scratch: &Scratch, log: &Log) -> Result<Self, Error> {
        let try_writing = |folder: &Path| {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
            Scratch::inside(folder, log.listener())?;
            folder.canonicalize().map_err(Error::io("read", folder))
        };
        let warn =
            |error: &Error| log.warn(format!("the quantized weights will not be cached: {error}"));
        let writable = folder.and_then(|it| try_writing(it).inspect_err(warn).ok());
        let writable = writable.map_or_else(|| scratch.folder("cache"), Ok)?;
        let readable = folder.and_then(|it| it.canonicalize().ok());
        Ok(Self {
            readable: readable.unwrap_or_else(|| writable.clone()),
            writable,
        })
    }

    /// The entry for `key`. One that is damaged is removed.
    pub fn find(&self, key: &str, log: &Log) -> Option<Quantized> {
        let folder = self.readable.join(key);
        // The passes leave no dumps unless they run.
        if log.dumps_passes() || !folder.exists() {
            return None;
        }
        let found = Quantized::open(&folder).ok().filter(Quantized::is_whole);
        // Failing at either only costs room or time later.
        let _ = match found {
            Some(_) => File::open(&folder).and_then(|it| it.set_modified(SystemTime::now())),
            None => fs::remove_dir_all(&folder).or_else(|_| fs::remove_file(&folder)),
        };
        let mut found = found?;
        let folder = folder.display();
        log.note(format!(
            "the quantized weights come from the cache at {folder}"
        ));
        found.cached = true;
        Some(found)
    }

    /// Starts the entry for `key`, which will take so many `bytes`.
    pub fn begin(&self, key: &str, bytes: u64) -> Result<PartialEntry, Error> {
        let entry = PartialEntry::of(self.writable.join(key))?;
        prune(&self.writable);
        let fix = "set PTERO_CACHE to a folder on another disk";
        check_disk(&self.writable, bytes, fix.into())?;
        Ok(entry)
    }
}

/// The folder in which an entry is made. It is removed after an error, but outlasts an export that
/// is interrupted or killed, so that the next one resumes.
pub(crate) struct PartialEntry {
    folder: PathBuf,
    target: PathBuf,
    _lock: File,
}

impl PartialEntry {
    /// The first such folder of `target` that no other export is using.
    fn of(target: PathBuf) -> Result<Self, Error> {
        let mut number = 0;
        loop {
            let folder = target.with_extension(format!("{number}.partial"));
            let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
            let lock = lock.map_err(Error::io("create", &folder))?;
            // A file system with no locks only loses this protection.
            if !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                // Pruning spares what was used lately.
                let _ = lock.set_modified(SystemTime::now());
                return Ok(Self {
                    folder,
                    target,
                    _lock: lock,
                });
            }
            number += 1;
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Completes the entry, whose weights are in its folder already.
    pub fn finish(self, graph: &Graph, summary: &Summary) -> Result<Quantized, Error> {
        store::save_graphs(&self.folder, std::slice::from_ref(graph))?;
        let path = self.folder.join(SUMMARY_FILE);
        let json = serde_json::to_vec(summary).expect("plain data");
        fs::write(&path, json).map_err(Error::io("write", &path))?;
        match fs::rename(&self.folder, &self.target) {
            // Another export may have finished the same entry first.
            Err(error) if !self.target.exists() => Err(Error::io("write", &self.target)(error)),
            _ => Quantized::open(&self.target),
        }
    }
}

impl Drop for PartialEntry {
    fn drop(&mut self) {
        // It is gone already if it has become the entry.
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Removes old entries, and what killed exports left behind, until the rest is small enough.
fn prune(cache: &Path) {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let describe = |path: PathBuf| {
        let idle = path.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        let files = list(&path).flat_map(|file| file.metadata());
        let bytes: u64 = files.map(|it| it.len()).sum();
        Some((idle, bytes, path))
    };
    let is_partial = |path: &Path| path.extension().is_some_and(|it| it == "partial");
    let folders = list(cache).filter(|it| has_our_name(&it.file_name().to_string_lossy()));
    let folders = folders.map(|entry| entry.path());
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

/// The cache may be a folder that holds the user's own things too.
fn has_our_name(name: &str) -> bool {
    let stem = name.split_once('.').map_or(name, |it| it.0);
    let is_key = stem.len() == KEY_DIGITS && stem.bytes().all(|it| it.is_ascii_hexdigit());
    is_key || name.starts_with(".ptero-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pruning_spares_recent_entries_and_strangers() {
        let cache = tempfile::tempdir().unwrap();
        let key = |digit: &str| digit.repeat(KEY_DIGITS);
        let entries = [
            (key("a"), 0, 6, true),
            (key("b"), 1, 6, true),
            (key("c"), 9, 1, false),
            (key("d") + ".0.partial", 9, 0, false),
            (".ptero-1-0.partial".into(), 9, 0, false),
            ("results".into(), 9, 20, true),
            ("download.partial".into(), 9, 0, true),
        ];
        for (name, hours, gigabytes, _) in &entries {
            let folder = cache.path().join(name);
            fs::create_dir(&folder).unwrap();
            let file = File::create(folder.join(SUMMARY_FILE)).unwrap();
            file.set_len(gigabytes * 1_000_000_000).unwrap();
            let used = SystemTime::now() - Duration::from_secs(hours * 3600 + 1);
            File::open(&folder).unwrap().set_modified(used).unwrap();
        }
        prune(cache.path());
        for (name, .., stays) in entries {
            assert_eq!(cache.path().join(&name).exists(), stays, "{name}");
        }
    }
}
