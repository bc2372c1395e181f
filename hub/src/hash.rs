//! Checks a file against its tag on the hub.

use std::fs::File;
use std::io;
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::cache::is_hex;

/// The hash that a tag names. A mirror may give tags of its own, which cannot be checked.
pub(crate) enum Hasher {
    /// A large file's tag is the SHA-256 of its content.
    Sha256(Sha256),
    /// A small file's is its id as a git blob.
    Git(Sha1),
    Unknown,
}

impl Hasher {
    pub fn new(etag: &str, size: u64) -> Self {
        if is_hex(etag, 64) {
            Self::Sha256(Sha256::new())
        } else if is_hex(etag, 40) {
            Self::Git(Sha1::new_with_prefix(format!("blob {size}\0")))
        } else {
            Self::Unknown
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
            Self::Unknown => {}
        }
    }

    /// The name of the hash, if it is not `etag`.
    pub fn mismatch(&self, etag: &str) -> Option<&'static str> {
        let (name, found) = match self {
            Self::Sha256(hasher) => ("SHA-256", format!("{:x}", hasher.clone().finalize())),
            Self::Git(hasher) => ("git hash", format!("{:x}", hasher.clone().finalize())),
            Self::Unknown => return None,
        };
        (found != etag).then_some(name)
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

/// Whether a blob in the cache is a small file that no longer has the git hash that it is named
/// after. Large files take too long to hash at each use.
pub(crate) fn is_altered(blob: &Path) -> bool {
    let name = blob.file_name().and_then(|name| name.to_str());
    let differs = |etag: &str| {
        let mut file = File::open(blob)?;
        let mut hasher = Hasher::new(etag, file.metadata()?.len());
        io::copy(&mut file, &mut hasher).map(|_| hasher.mismatch(etag).is_some())
    };
    name.is_some_and(|etag| is_hex(etag, 40) && differs(etag).unwrap_or(false))
}
