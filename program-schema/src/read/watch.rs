//! Notices when a mapped file is changed in place.

use std::fs::{File, Metadata};
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::Error;

/// Stays equal for as long as nobody writes to a program's file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    len: u64,
    modified: Option<SystemTime>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    revision: Revision,
    /// A writer can put the time of modification back, but not this. Renaming moves it too.
    status_changed: (i64, i64),
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let status_changed = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let status_changed = (0, 0);
        let revision = Revision {
            len: metadata.len(),
            modified: metadata.modified().ok(),
        };
        Self {
            revision,
            status_changed,
        }
    }
}

pub(super) struct Watch {
    path: PathBuf,
    file: File,
    opened: Revision,
    /// The file's latest stamp, and whether it still held the program then.
    latest: Mutex<(Stamp, bool)>,
}

impl Watch {
    /// `metadata` must be from before the first read of `file`.
    pub fn new(path: PathBuf, file: File, metadata: &Metadata) -> Self {
        let stamp = Stamp::of(metadata);
        Self {
            path,
            file,
            opened: stamp.revision,
            latest: Mutex::new((stamp, true)),
        }
    }

    /// After any change of the stamp, `is_intact` compares the bytes with their checksums. It
    /// gives `None` if there are none, and then any write counts as a change.
    pub fn check(&self, is_intact: impl FnOnce() -> Option<bool>) -> Result<Revision, Error> {
        let metadata = self.file.metadata().map_err(|cause| Error::Read {
            path: self.path.clone(),
            cause,
        })?;
        let stamp = Stamp::of(&metadata);
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.0 != stamp {
            let holds_program = stamp.revision.len == self.opened.len
                && is_intact().unwrap_or(stamp.revision == self.opened);
            *latest = (stamp, holds_program);
        }
        match latest.1 {
            true => Ok(stamp.revision),
            false => Err(self.changed()),
        }
    }

    pub fn changed(&self) -> Error {
        let path = self.path.clone();
        Error::Changed { path }
    }
}
