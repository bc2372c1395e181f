//! `.ptd` files: named data that ExecuTorch keeps outside the program.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use flatbuffers::VerifierOptions;

use super::Program;
use super::watch::Watch;
use crate::limits::{MAX_EXPANSION, MAX_TABLES};
use crate::payload::open_regular_file;
use crate::{Bytes, Error, checksum};

#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod wire {
    include!("../data_file_generated.rs");
}

pub(super) struct DataFile {
    file: Bytes,
    entries: BTreeMap<String, Bytes>,
    watch: Watch,
}

impl DataFile {
    fn open(path: &Path) -> Result<Self, Error> {
        let unreadable = |cause| Error::Read {
            path: path.into(),
            cause,
        };
        let (handle, metadata) = open_regular_file(path).map_err(unreadable)?;
        let file = Bytes::map(&handle).map_err(unreadable)?;
        let entries = entries(&file).map_err(|reason| Error::DataFile {
            path: path.into(),
            reason,
        })?;
        let watch = Watch::new(path.into(), handle, &metadata);
        Ok(Self {
            file,
            entries,
            watch,
        })
    }

    /// The file has no checksums, so any write to it counts as a change.
    pub fn check_unchanged(&self) -> Result<(), Error> {
        self.watch.check(|| None)?;
        match self.file.has_faulted() {
            true => Err(self.watch.changed()),
            false => Ok(()),
        }
    }

    pub fn hash(&self) -> u64 {
        checksum::hash(&self.file)
    }
}

/// After the flatbuffer's root and identifier come `FH01`, the header's length, and four 64-bit
/// words: where the flatbuffer's tables start, their length, and the same of the segments.
fn entries(file: &Bytes) -> Result<BTreeMap<String, Bytes>, String> {
    if file.get(4..12) != Some(b"FT01FH01") {
        return Err("it is no .ptd file".into());
    }
    let cut_short = || "it is cut short".to_owned();
    let part = |start: u64, len: u64| {
        let end = usize::try_from(start.checked_add(len)?).ok()?;
        file.slice(start as usize..end)
    };
    let words = file.get(16..48).ok_or_else(cut_short)?.as_chunks().0;
    let [start, len, segment_base] = [0, 1, 2].map(|index| u64::from_le_bytes(words[index]));
    let flatbuffer = part(0, start.saturating_add(len)).ok_or_else(cut_short)?;
    let options = VerifierOptions {
        max_tables: MAX_TABLES,
        max_apparent_size: flatbuffer.len().saturating_mul(MAX_EXPANSION),
        ..VerifierOptions::default()
    };
    let root = flatbuffers::root_with_opts::<wire::DataFile<'_>>(&options, &flatbuffer);
    let root = root.map_err(|_| "its table of contents is damaged")?;
    if root.version() != 0 {
        return Err(format!("it has version {} of the format", root.version()));
    }
    let mut entries = BTreeMap::new();
    for entry in root.entries().into_iter().flatten() {
        let index = entry.segment() as usize;
        let segments = root.segments().filter(|segments| index < segments.len());
        let segment = segments
            .ok_or("its table of contents is damaged")?
            .get(index);
        let bytes = match segment.size() {
            // An empty segment may lie past the end.
            0 => part(0, 0),
            size => part(segment_base.saturating_add(segment.offset()), size),
        };
        let key = entry.key().unwrap_or_default();
        entries.insert(key.to_owned(), bytes.ok_or_else(cut_short)?);
    }
    Ok(entries)
}

impl Program {
    /// Maps a `.ptd` file, whose entries [`Self::required_data`] then finds.
    pub fn with_data_file(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let added = DataFile::open(path)?;
        for (key, bytes) in &added.entries {
            if self.required_data(key).is_ok_and(|known| *known != **bytes) {
                let reason = format!("its `{key}` differs from one that the program has already");
                return Err(Error::DataFile {
                    path: path.into(),
                    reason,
                });
            }
        }
        self.1.push(Arc::new(added));
        Ok(self)
    }

    /// The named data under `key`, from the program or from one of its `.ptd` files.
    pub fn required_data(&self, key: &str) -> Result<Bytes, Error> {
        let external = || {
            self.1
                .iter()
                .find_map(|file| file.entries.get(key).cloned())
        };
        self.named_data(key)
            .or_else(external)
            .ok_or_else(|| Error::MissingData {
                key: key.into(),
                data_files: self.1.len(),
            })
    }
}
