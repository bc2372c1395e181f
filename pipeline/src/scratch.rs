//! Folders for work in progress.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::error::Error;
use crate::event::{Event, Listener};

/// A hidden folder that is removed when this is dropped. What is renamed out of it appears whole.
#[derive(Debug)]
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub fn inside(parent: &Path, listener: Listener) -> Result<Self, Error> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let parent = parent
            .canonicalize()
            .map_err(Error::io("write to", parent))?;
        loop {
            let count = COUNT.fetch_add(1, Ordering::Relaxed);
            let path = parent.join(format!(".ptero-{}-{count}.partial", std::process::id()));
            // Containers that share a folder may share a process id too.
            if path.symlink_metadata().is_err() {
                listener(Event::Temporary(&path));
                std::fs::create_dir(&path).map_err(Error::io("write to", &parent))?;
                return Ok(Self(path));
            }
        }
    }

    /// A folder on the same file system as `file`.
    pub fn beside(file: &Path, listener: Listener) -> Result<Self, Error> {
        let parent = file.parent().filter(|it| !it.as_os_str().is_empty());
        Self::inside(parent.unwrap_or(Path::new(".")), listener)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// A new folder inside.
    pub fn folder(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.0.join(name);
        std::fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        Ok(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // Nothing more can be done about a folder that will not go.
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
