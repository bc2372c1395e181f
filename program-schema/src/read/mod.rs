//! Opening a program.

mod data_file;
mod decode;
mod layout;
mod watch;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::payload::open_regular_file;
use crate::{Bytes, Checksums, DamagedPart, DataId, Error, ExecutionPlan, Value, checksum};
use data_file::DataFile;
pub use watch::Revision;
use watch::Watch;

/// A verified `.pte` file. Cloning is cheap, and clones share the mapping.
#[derive(Clone)]
pub struct Program(Arc<Contents>, Vec<Arc<DataFile>>);

/// All ranges are of the file, and lie within it.
struct Contents {
    file: Bytes,
    program_len: usize,
    methods: Vec<ExecutionPlan>,
    segments: Vec<Range<usize>>,
    /// Indexed by [`DataId`].
    data: Vec<Range<usize>>,
    /// Key to index of segment.
    named_data: BTreeMap<String, usize>,
    /// The segment of the record of checksums, and the hash that it had when the file was opened.
    record: Option<(usize, u64)>,
    /// `None` for a program in memory.
    watch: Option<Watch>,
}

impl Program {
    /// Maps a file, and verifies its description and its checksums, which reads all of it.
    ///
    /// Renaming another file over it is safe. Writing to it changes the bytes that the program
    /// gives out, which [`Self::revision`] detects. So that a file which shrinks cannot end the
    /// process, the first call installs a handler for `SIGBUS`. It passes on all other faults.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_unverified(path)?.verified()
    }

    /// Like [`Self::open`], but skips the checksums and reads a segment only when it is used. This
    /// is for describing a file, and not for running it.
    pub fn open_unverified(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let unreadable = |cause| Error::Read {
            path: path.into(),
            cause,
        };
        let (file, metadata) = open_regular_file(path).map_err(unreadable)?;
        let mut contents = decode::decode(Bytes::map(&file).map_err(unreadable)?)?;
        contents.watch = Some(Watch::new(path.into(), file, &metadata));
        Ok(Self(Arc::new(contents), Vec::new()))
    }

    /// Reads and verifies a program in memory, copying it so that its segments are aligned.
    pub fn from_bytes(bytes: impl AsRef<[u8]>) -> Result<Self, Error> {
        Self::from_bytes_unverified(bytes)?.verified()
    }

    /// Like [`Self::from_bytes`], but skips the checksums.
    pub fn from_bytes_unverified(bytes: impl AsRef<[u8]>) -> Result<Self, Error> {
        let file = Bytes::copy_aligned(bytes.as_ref()).map_err(|cause| Error::Read {
            path: "the program in memory".into(),
            cause,
        })?;
        Ok(Self(Arc::new(decode::decode(file)?), Vec::new()))
    }

    fn verified(self) -> Result<Self, Error> {
        match self.verify_checksums() {
            Checksums::Absent | Checksums::Good => Ok(self),
            Checksums::Damaged(parts) => Err(Error::Damaged(format!(
                "the checksum does not match for {}",
                parts[0]
            ))),
        }
    }

    /// Checks that the file still holds this program, or gives [`Error::Changed`].
    ///
    /// This costs one system call, and verifies the checksums again only if the file was touched.
    /// Call it before reading the program's bytes, and [`Self::check_unchanged`] afterwards.
    pub fn revision(&self) -> Result<Revision, Error> {
        self.1.iter().try_for_each(|file| file.check_unchanged())?;
        let Some(watch) = &self.0.watch else {
            return Ok(Revision::default());
        };
        let revision = watch.check(|| {
            let (index, hash) = self.0.record?;
            let record = self.bytes(&self.0.segments[index]);
            Some(checksum::hash(&record) == hash && self.verify_checksums() == Checksums::Good)
        })?;
        match self.0.file.has_faulted() {
            true => Err(watch.changed()),
            false => Ok(revision),
        }
    }

    /// Checks that nobody has written to the file since [`Self::revision`] gave `earlier`.
    pub fn check_unchanged(&self, earlier: Revision) -> Result<(), Error> {
        match &self.0.watch {
            Some(watch) if self.revision()? != earlier => Err(watch.changed()),
            _ => Ok(()),
        }
    }

    /// The file's length in bytes.
    pub fn file_len(&self) -> u64 {
        self.0.file.len() as u64
    }

    /// Every method in the file's order, metadata methods included. Their indices are in range.
    pub fn methods(&self) -> &[ExecutionPlan] {
        &self.0.methods
    }

    /// The method of this name.
    pub fn method(&self, name: &str) -> Option<&ExecutionPlan> {
        self.0.methods.iter().find(|method| method.name == name)
    }

    /// What the metadata method of this name returns.
    pub fn metadata(&self, name: &str) -> Option<Vec<&Value>> {
        let method = self.method(name).filter(|method| method.is_metadata())?;
        Some(
            method
                .outputs
                .iter()
                .map(|&index| &method.values[index])
                .collect(),
        )
    }

    /// The first thing that the metadata method of this name returns.
    pub fn metadata_value(&self, name: &str) -> Option<&Value> {
        self.metadata(name)?.first().copied()
    }

    /// A delegate's blob or a tensor's data.
    ///
    /// # Panics
    ///
    /// May panic if `id` does not come from one of this program's methods.
    pub fn data(&self, id: DataId) -> Bytes {
        self.bytes(&self.0.data[id.0])
    }

    /// The named data under `key`.
    pub fn named_data(&self, key: &str) -> Option<Bytes> {
        Some(self.bytes(&self.0.segments[*self.0.named_data.get(key)?]))
    }

    /// The keys of the named data in sorted order, without the record of checksums.
    pub fn named_data_keys(&self) -> impl Iterator<Item = &str> {
        self.0.named_data.keys().map(String::as_str)
    }

    /// A hash that tells this program from others, and is the same in every release. It comes from
    /// the record of checksums; a file that has none is read whole, as its `.ptd` files are.
    pub fn fingerprint(&self) -> u64 {
        let own = match self.0.record {
            Some((_, hash)) => hash,
            None => checksum::hash(&self.0.file),
        };
        self.1
            .iter()
            .map(|file| file.hash())
            .fold(own, u64::wrapping_add)
    }

    /// Reads the whole file and compares each part with the checksum written with it.
    pub fn verify_checksums(&self) -> Checksums {
        let Some((record_index, _)) = self.0.record else {
            return Checksums::Absent;
        };
        let damaged = |description: String, range: &Range<usize>| DamagedPart {
            description,
            offset: range.start as u64,
            len: range.len() as u64,
        };
        let record = &self.0.segments[record_index];
        let Some(hashes) = checksum::decode(&self.bytes(record), record_index + 1) else {
            return Checksums::Damaged(vec![damaged("the record of checksums".into(), record)]);
        };
        let differs = |range, hash| checksum::hash(&self.bytes(range)) != hash;
        let program = 0..self.0.program_len;
        if differs(&program, hashes[0]) {
            // The table of segments is in there, so nothing can be said of them.
            return Checksums::Damaged(vec![damaged("the program's description".into(), &program)]);
        }
        let owners = self.owners();
        let describe = |range: &Range<usize>| match owners.get(&(range.start, range.end)) {
            Some(Owner::Key(key)) => format!("the named data `{key}`"),
            Some(Owner::Delegate { method, index }) => {
                format!("the blob of delegate {index} in method `{method}`")
            }
            None => "the tensors' data".into(),
        };
        let parts: Vec<_> = (self.0.segments.iter().zip(&hashes[1..]))
            .filter(|(range, hash)| differs(range, **hash))
            .map(|(range, _)| damaged(describe(range), range))
            .collect();
        if parts.is_empty() {
            Checksums::Good
        } else {
            Checksums::Damaged(parts)
        }
    }

    /// The first user of each range of the file that a delegate or a key names.
    fn owners(&self) -> BTreeMap<(usize, usize), Owner<'_>> {
        let blobs = self.0.methods.iter().flat_map(|method| {
            method
                .delegates
                .iter()
                .enumerate()
                .map(|(index, delegate)| {
                    (
                        &self.0.data[delegate.blob.0],
                        Owner::Delegate {
                            method: &method.name,
                            index,
                        },
                    )
                })
        });
        let named = (self.0.named_data.iter())
            .map(|(key, &segment)| (&self.0.segments[segment], Owner::Key(key)));
        blobs
            .chain(named)
            .rev()
            .map(|(range, owner)| ((range.start, range.end), owner))
            .collect()
    }

    pub(crate) fn data_ids(&self) -> impl Iterator<Item = DataId> {
        (0..self.0.data.len()).map(DataId)
    }

    fn bytes(&self, range: &Range<usize>) -> Bytes {
        self.0
            .file
            .slice(range.clone())
            .expect("ranges are checked when the program is opened")
    }
}

enum Owner<'a> {
    Key(&'a str),
    Delegate { method: &'a str, index: usize },
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let methods: Vec<_> = self.0.methods.iter().map(|method| &method.name).collect();
        (f.debug_struct("Program")
            .field("file_len", &self.file_len())
            .field("methods", &methods))
        .finish_non_exhaustive()
    }
}
