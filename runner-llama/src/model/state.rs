//! The file that holds a conversation and its cache. docs/conversations.md describes the format.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Duration;

use ptero_files::PendingFile;
use ptero_problem::{Explain, Problem, problem};
use ptero_tokenizer::Message;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::Model;
use super::pictures::SavedPicture;
use crate::Error;

const MAGIC: [u8; 8] = *b"pterokv\n";
/// Only a state with pictures has version 2.
const FORMAT_VERSION: u32 = 2;
const BUFFER_BYTES: usize = 256 << 10;

/// What a state holds besides the cache.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// Seconds from 1970 to its start, which is the date that a template prints.
    pub started: u64,
    /// How many of the oldest turns are left out of the prompt.
    #[serde(default)]
    pub dropped_turns: usize,
}

#[derive(Serialize, Deserialize)]
struct Description {
    #[serde(flatten)]
    conversation: Conversation,
    tokens: Vec<u32>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    cache_owner: String,
    /// What the ids in `tokens` that are rows of pictures stand for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pictures: Vec<SavedPicture>,
}

fn max_description_bytes(version: u32) -> u64 {
    match version {
        1 => 64 << 20,
        _ => 1 << 30,
    }
}

/// What a state's file gave.
pub(crate) struct Restored {
    pub conversation: Conversation,
    /// Whether another model file wrote it, so that its cache was of no use.
    pub is_from_other_model: bool,
}

/// Why a saved state could not be written or restored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum StateError {
    /// The file cannot be read.
    Read(io::Error),
    /// The file cannot be written. An earlier one of its name is as it was.
    Write(io::Error),
    /// The file is of another kind. It is neither read nor replaced.
    Foreign,
    /// A later ptero wrote the file.
    TooNew {
        /// The file's format version.
        found: u32,
    },
    /// The file has gained turns that this conversation cannot follow.
    Replaced,
    /// The file is not as it was written.
    Damaged(String),
}

impl Explain for StateError {
    fn problem(&self) -> Problem {
        match self {
            Self::Read(cause) => problem!("cannot read the saved state: {cause}"),
            Self::Write(cause) => problem!("cannot write the saved state: {cause}"),
            Self::Foreign => problem!("this is no state that ptero saved"; "name another file"),
            Self::TooNew { found } => problem!(
                "the saved state has format version {found} and this ptero reads up to version \
                 {FORMAT_VERSION}";
                "update ptero"
            ),
            Self::Replaced => problem!(
                "another process has saved other turns in this file meanwhile";
                "save this one under another name, or delete the file first"
            ),
            Self::Damaged(how) => problem!(
                "the saved state is damaged ({how})";
                "delete it and start a new one"
            ),
        }
    }
}

impl StateError {
    pub(super) fn at(self, path: &Path) -> Error {
        let path = path.to_owned();
        Error::State { path, cause: self }
    }
}

/// Whether `path` is missing or empty, as a file from `mktemp` is.
pub(crate) fn is_vacant(path: &Path) -> bool {
    match path.metadata() {
        Ok(metadata) => metadata.is_file() && metadata.len() == 0,
        Err(error) => error.kind() == ErrorKind::NotFound,
    }
}

/// The messages that a new state at `path` would replace. It refuses a file that must stay.
pub(super) fn replaced_messages(path: &Path) -> Result<Vec<Message>, Error> {
    if is_vacant(path) {
        return Ok(Vec::new());
    }
    match Reader::open(path) {
        Ok(reader) => Ok(reader.description.conversation.messages),
        Err(StateError::Damaged(_)) => Ok(Vec::new()),
        Err(cause) => Err(cause.at(path)),
    }
}

impl Model {
    /// Writes the cache as it is, with `conversation`, if the file still holds the messages
    /// `replaced`. Returns whether it did.
    pub(crate) fn write_state(
        &self,
        conversation: Conversation,
        path: &Path,
        replaced: &[Message],
    ) -> Result<bool, Error> {
        // A file without checksums is hashed now, so it must still be the one that ran.
        let fingerprint = self.fingerprint()?;
        let failed = |cause| StateError::Write(cause).at(path);
        let mut file = PendingFile::create_private(path).map_err(failed)?;
        (self.write_state_to(file.file(), fingerprint, conversation)).map_err(failed)?;
        let _lock = file.temporary_path().and_then(lock_folder_of);
        if replaced_messages(path)? != replaced {
            return Ok(false);
        }
        file.commit().map_err(failed)?;
        Ok(true)
    }

    fn write_state_to(
        &self,
        file: &File,
        fingerprint: u64,
        conversation: Conversation,
    ) -> io::Result<()> {
        let pictures = conversation.messages.iter().flat_map(Message::pictures);
        let version = if pictures.count() > 0 { 2 } else { 1 };
        let tokens = self.decoder.saved_tokens();
        let description = serde_json::to_vec(&Description {
            conversation,
            tokens: tokens.to_vec(),
            pictures: self.picture_cache.among(tokens),
            cache_owner: self.decoder.owner().into(),
        })?;
        let limit = max_description_bytes(version);
        if description.len() as u64 > limit {
            let cause = format!("the messages take over {} MiB", limit >> 20);
            return Err(io::Error::other(cause));
        }
        let mut out = Hashed::new(BufWriter::with_capacity(BUFFER_BYTES, file));
        out.write_all(&MAGIC)?;
        out.write_all(&u32::to_le_bytes(version))?;
        out.write_all(&fingerprint.to_le_bytes())?;
        out.write_all(&(description.len() as u64).to_le_bytes())?;
        out.write_all(&description)?;
        self.decoder.write_cache(&mut out)?;
        out.write_all(&out.hasher.digest().to_le_bytes())?;
        out.flush()?;
        // Syncing now keeps the folder's lock short.
        file.sync_all()
    }

    /// Reads a state, and takes its cache if this model file wrote it. What the decoder held is set
    /// aside as a cached prefix.
    pub(crate) fn read_state(&mut self, path: &Path) -> Result<Restored, Error> {
        let mut reader = Reader::open(path).map_err(|cause| cause.at(path))?;
        let is_from_other_model = reader.fingerprint != self.fingerprint()?;
        let read = match is_from_other_model || reader.description.tokens.is_empty() {
            true => reader.skip_cache().and_then(|()| reader.check_end()),
            false => self.read_cache(&mut reader),
        };
        read.map_err(|cause| cause.at(path))?;
        Ok(Restored {
            conversation: reader.description.conversation,
            is_from_other_model,
        })
    }

    fn read_cache(&mut self, reader: &mut Reader) -> Result<(), StateError> {
        let Description {
            tokens, pictures, ..
        } = &reader.description;
        let tokens = self
            .picture_cache
            .adopt(tokens, pictures, &mut self.decoder);
        let misfit = || StateError::Damaged("its tokens do not fit the model".into());
        let tokens = &tokens.ok_or_else(misfit)?;
        (self.decoder).resume_up_to(&reader.description.cache_owner, tokens, 0);
        (self.decoder.read_cache(tokens, &mut reader.input)).map_err(damaged)?;
        reader.check_end().inspect_err(|_| {
            self.decoder.rewind(0);
        })
    }

    fn fingerprint(&self) -> Result<u64, Error> {
        if let Some(&known) = self.fingerprint.get() {
            return Ok(known);
        }
        let fingerprint = self.program.fingerprint();
        (self.program.revision()).map_err(ptero_runtime::Error::from)?;
        Ok(*self.fingerprint.get_or_init(|| fingerprint))
    }
}

/// Keeps other processes from replacing a state between our last look at it and our rename. It is
/// on the folder, as the file is about to be replaced and may not exist.
///
/// Some file systems have no locks, and another program may hold this one for its own reasons.
/// The state is then saved without it.
fn lock_folder_of(path: &Path) -> Option<File> {
    const ATTEMPTS: usize = 500;
    let folder = File::open(path.parent()?).ok()?;
    for _ in 0..ATTEMPTS {
        // The standard library's lock is missing on Android.
        match flock(&folder, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => return Some(folder),
            Err(Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(10)),
            Err(_) => break,
        }
    }
    None
}

/// A state's file, read up to its cache.
struct Reader {
    input: Hashed<BufReader<File>>,
    fingerprint: u64,
    description: Description,
}

impl Reader {
    fn open(path: &Path) -> Result<Self, StateError> {
        // Opening a pipe would block.
        if !path.metadata().map_err(StateError::Read)?.is_file() {
            return Err(StateError::Foreign);
        }
        let file = File::open(path).map_err(StateError::Read)?;
        let mut input = Hashed::new(BufReader::with_capacity(BUFFER_BYTES, file));
        if input.array().ok() != Some(MAGIC) {
            return Err(StateError::Foreign);
        }
        let version = u32::from_le_bytes(input.array()?);
        match version {
            0 => return Err(StateError::Damaged("it has no version".into())),
            1..=FORMAT_VERSION => {}
            found => return Err(StateError::TooNew { found }),
        }
        let fingerprint = u64::from_le_bytes(input.array()?);
        let len = u64::from_le_bytes(input.array()?).min(max_description_bytes(version));
        let json = ptero_files::read_from((&mut input).take(len), len).map_err(damaged)?;
        let description = serde_json::from_slice(&json)
            .map_err(|error| StateError::Damaged(error.to_string()))?;
        Ok(Self {
            input,
            fingerprint,
            description,
        })
    }

    /// Hashes everything up to the checksum.
    fn skip_cache(&mut self) -> Result<(), StateError> {
        let file = self.input.inner.get_ref();
        let file_len = file.metadata().map_err(StateError::Read)?.len();
        let cache_len = file_len.saturating_sub(self.input.len + size_of::<u64>() as u64);
        let skipped = io::copy(&mut (&mut self.input).take(cache_len), &mut io::sink());
        skipped.map(drop).map_err(damaged)
    }

    fn check_end(&mut self) -> Result<(), StateError> {
        let hash = self.input.hasher.digest().to_le_bytes();
        if self.input.array().ok() != Some(hash) || self.input.array::<1>().is_ok() {
            return Err(StateError::Damaged("its checksum does not match".into()));
        }
        Ok(())
    }
}

fn damaged(error: io::Error) -> StateError {
    match error.kind() {
        ErrorKind::UnexpectedEof => StateError::Damaged("it is cut short".into()),
        ErrorKind::Other => StateError::Damaged(error.to_string()),
        _ => StateError::Read(error),
    }
}

/// Hashes and counts the bytes that pass through it.
struct Hashed<T> {
    inner: T,
    hasher: Xxh3Default,
    len: u64,
}

impl<T> Hashed<T> {
    fn new(inner: T) -> Self {
        Self {
            inner,
            hasher: Xxh3Default::new(),
            len: 0,
        }
    }

    fn record(&mut self, bytes: &[u8]) -> usize {
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        bytes.len()
    }
}

impl<R: Read> Hashed<R> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], StateError> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map_err(damaged)?;
        Ok(bytes)
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.inner.read(buffer)?;
        Ok(self.record(&buffer[..len]))
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.inner.write(bytes)?;
        Ok(self.record(&bytes[..len]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
