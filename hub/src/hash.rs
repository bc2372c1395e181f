//! Checks a file against the hash that was published for it.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Digest, Sha256, Sha512};

use crate::Error;
use crate::cache::is_hex;

const BUFFER_BYTES: usize = 256 << 10;

/// A file's published hash, in hexadecimal digits.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Checksum {
    /// The file's id as a git blob, which is the hub's tag for a small file.
    Git(String),
    /// SHA-1.
    Sha1(String),
    /// SHA-256, which is the hub's tag for a large file.
    Sha256(String),
    /// SHA-512.
    Sha512(String),
}

impl Checksum {
    /// The hash that a tag of the hub is. A mirror may give tags of its own, which say nothing.
    pub(crate) fn of_tag(etag: &str) -> Option<Self> {
        if is_hex(etag, 64) {
            Some(Self::Sha256(etag.into()))
        } else {
            is_hex(etag, 40).then(|| Self::Git(etag.into()))
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Git(_) => "git hash",
            Self::Sha1(_) => "SHA-1",
            Self::Sha256(_) => "SHA-256",
            Self::Sha512(_) => "SHA-512",
        }
    }

    /// Whether the file has another hash. One that cannot be read is for its reader to report.
    pub(crate) fn refutes(&self, path: &Path) -> bool {
        let differs = || {
            let file = File::open(path)?;
            let mut hasher = Hasher::new(Some(self.clone()), file.metadata()?.len());
            io::copy(
                &mut BufReader::with_capacity(BUFFER_BYTES, file),
                &mut hasher,
            )?;
            io::Result::Ok(hasher.mismatch().is_some())
        };
        differs().unwrap_or(false)
    }
}

/// Hashes what is written to it, if there is a checksum to hold it to.
pub(crate) struct Hasher(Option<(Checksum, Box<dyn DynDigest>)>);

impl Hasher {
    pub fn new(expected: Option<Checksum>, size: u64) -> Self {
        Self(expected.map(|expected| {
            let digest: Box<dyn DynDigest> = match expected {
                Checksum::Git(_) => Box::new(Sha1::new_with_prefix(format!("blob {size}\0"))),
                Checksum::Sha1(_) => Box::new(Sha1::new()),
                Checksum::Sha256(_) => Box::new(Sha256::new()),
                Checksum::Sha512(_) => Box::new(Sha512::new()),
            };
            (expected, digest)
        }))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        if let Some((_, digest)) = &mut self.0 {
            digest.update(bytes);
        }
    }

    /// Ends the hash, and gives its name if it is not the expected one.
    pub fn mismatch(&mut self) -> Option<&'static str> {
        let (expected, digest) = self.0.take()?;
        let found: String = digest
            .finalize()
            .iter()
            .map(|it| format!("{it:02x}"))
            .collect();
        let (Checksum::Git(digits)
        | Checksum::Sha1(digits)
        | Checksum::Sha256(digits)
        | Checksum::Sha512(digits)) = &expected;
        (!found.eq_ignore_ascii_case(digits)).then(|| expected.name())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The blob that a file of a snapshot links to, and its hash's name, if it has lost that hash.
pub(crate) fn altered_blob(link: &Path) -> Option<(PathBuf, &'static str)> {
    // One link only: the blob may be a link too, to a shared copy that is named by another hash.
    let target = link.read_link().ok()?;
    let is_blob = target.parent()?.ends_with("blobs");
    let checksum = Checksum::of_tag(target.file_name()?.to_str()?).filter(|_| is_blob)?;
    let folder = link.parent()?.join(target.parent()?).canonicalize().ok()?;
    let blob = folder.join(target.file_name()?);
    checksum.refutes(&blob).then(|| (blob, checksum.name()))
}

/// Refuses a file in a snapshot of the hub's cache that no longer has the hash that the cache
/// records for it. Any other file passes unread. [`Repo::file`](crate::Repo::file) checks by itself.
pub fn verify_cached(path: &Path) -> Result<(), Error> {
    match altered_blob(path) {
        None => Ok(()),
        Some((blob, hash)) => Err(Error::Altered {
            path: path.into(),
            blob,
            hash,
        }),
    }
}
