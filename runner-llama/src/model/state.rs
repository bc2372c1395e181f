//! The file that holds a conversation and its cache. docs/generation.md describes the format.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use ptero_tokenizer::Message;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3Default;

use super::Model;
use crate::Error;

const MAGIC: [u8; 8] = *b"pterokv\n";
const FORMAT_VERSION: u32 = 1;
const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// What a state holds besides the cache.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Conversation {
    pub messages: Vec<Message>,
    /// Seconds from 1970 to its start, which is the date that a template prints.
    pub started: u64,
}

#[derive(Serialize, Deserialize)]
struct Description {
    #[serde(flatten)]
    conversation: Conversation,
    tokens: Vec<u32>,
}

/// Why a saved state could not be written or restored.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    /// The file cannot be read.
    #[error("cannot read the saved state: {0}")]
    Read(io::Error),
    /// The file cannot be written. An earlier one of its name is as it was.
    #[error("cannot write the saved state: {0}")]
    Write(io::Error),
    /// The file is of another kind.
    #[error("this is no state that ptero saved; name another file")]
    Foreign,
    /// A later ptero wrote the file.
    #[error(
        "the saved state has format version {found} and this ptero reads up to version \
         {FORMAT_VERSION}; update ptero"
    )]
    TooNew {
        /// The file's format version.
        found: u32,
    },
    /// It was saved with another model file.
    #[error(
        "the state was saved with another model file, whose cache means nothing to this one; \
         load that file, or start a new state"
    )]
    OtherModel,
    /// The file is not as it was written.
    #[error("the saved state is damaged ({0}); delete it and start a new one")]
    Damaged(String),
}

impl Model {
    /// Writes the cache as it is, with `conversation`.
    pub(crate) fn write_state(&self, conversation: Conversation, path: &Path) -> Result<(), Error> {
        let written = self.write_aside(conversation, path);
        written.map_err(|cause| in_file(path, StateError::Write(cause)))
    }

    fn write_aside(&self, conversation: Conversation, path: &Path) -> io::Result<()> {
        // Renaming would replace a link, or a device such as /dev/null.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        if path.exists() && !path.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let description = serde_json::to_vec(&Description {
            conversation,
            tokens: self.decoder.saved_tokens().to_vec(),
        })?;
        if description.len() as u64 > MAX_DESCRIPTION_BYTES {
            return Err(io::Error::other("the messages take over 64 MiB"));
        }
        let mut aside = tempfile::Builder::new();
        let aside = aside.prefix(".ptero-").suffix(".partial");
        let aside = aside.tempfile_in(path.parent().unwrap_or(&path))?;
        let mut out = Hashed::new(BufWriter::with_capacity(BUFFER_BYTES, aside.as_file()));
        out.write_all(&MAGIC)?;
        out.write_all(&FORMAT_VERSION.to_le_bytes())?;
        out.write_all(&self.fingerprint().to_le_bytes())?;
        out.write_all(&(description.len() as u64).to_le_bytes())?;
        out.write_all(&description)?;
        self.decoder.write_cache(&mut out)?;
        out.write_all(&out.hasher.digest().to_le_bytes())?;
        out.flush()?;
        drop(out);
        aside.as_file().sync_all()?;
        aside.persist(&path)?;
        Ok(())
    }

    /// Replaces the cache with the file's. A damaged file may leave the cache empty.
    pub(crate) fn read_state(&mut self, path: &Path) -> Result<Conversation, Error> {
        let open = || match path.metadata()?.is_file() {
            true => File::open(path),
            false => Err(io::Error::other("it is not a regular file")),
        };
        let read = (open().map_err(StateError::Read))
            .and_then(|file| self.read_state_from(BufReader::with_capacity(BUFFER_BYTES, file)));
        read.map_err(|cause| in_file(path, cause))
    }

    fn read_state_from(&mut self, input: impl Read) -> Result<Conversation, StateError> {
        let mut input = Hashed::new(input);
        if input.array().ok() != Some(MAGIC) {
            return Err(StateError::Foreign);
        }
        match u32::from_le_bytes(input.array()?) {
            0 => return Err(StateError::Damaged("it has no version".into())),
            1..=FORMAT_VERSION => {}
            found => return Err(StateError::TooNew { found }),
        }
        if u64::from_le_bytes(input.array()?) != self.fingerprint() {
            return Err(StateError::OtherModel);
        }
        let len = u64::from_le_bytes(input.array()?).min(MAX_DESCRIPTION_BYTES);
        let mut description = Vec::new();
        let read = (&mut input).take(len).read_to_end(&mut description);
        read.map_err(damaged)?;
        let description: Description = serde_json::from_slice(&description)
            .map_err(|error| StateError::Damaged(error.to_string()))?;
        (self.decoder.read_cache(&description.tokens, &mut input)).map_err(damaged)?;
        let hash = input.hasher.digest().to_le_bytes();
        if input.array().ok() != Some(hash) || input.array::<1>().is_ok() {
            self.decoder.reset();
            return Err(StateError::Damaged("its checksum does not match".into()));
        }
        Ok(description.conversation)
    }

    fn fingerprint(&self) -> u64 {
        *self.fingerprint.get_or_init(|| self.program.fingerprint())
    }
}

fn in_file(path: &Path, cause: StateError) -> Error {
    let path = path.to_owned();
    Error::State { path, cause }
}

fn damaged(error: io::Error) -> StateError {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => StateError::Damaged("it is cut short".into()),
        io::ErrorKind::Other => StateError::Damaged(error.to_string()),
        _ => StateError::Read(error),
    }
}

/// Hashes the bytes that pass through it.
struct Hashed<T> {
    inner: T,
    hasher: Xxh3Default,
}

impl<T> Hashed<T> {
    fn new(inner: T) -> Self {
        let hasher = Xxh3Default::new();
        Self { inner, hasher }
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
        self.hasher.update(&buffer[..len]);
        Ok(len)
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
