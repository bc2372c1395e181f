//! One repository's part of the cache, in the layout of `huggingface_hub`.
//!
//! `blobs/ETAG` holds a file's bytes, `snapshots/COMMIT/NAME` links to them, `refs/REVISION` holds
//! a commit's hash, and an empty `.no_exist/COMMIT/NAME` says that the commit has no such file.
//! `.info/COMMIT` is ptero's own: the hub's description of a data set.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::repo::Kind;
use crate::{Error, RepoId};

#[derive(Clone, Debug)]
pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// Whether a name from the server or the user is safe as one part of a path.
pub(crate) fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_plain)
}

/// Whether a file's path in a repository stays inside its snapshot.
pub(crate) fn is_inner_path(path: &str) -> bool {
    let is_safe = |part: &str| (1..=200).contains(&part.len()) && !part.starts_with('.');
    path.split('/').all(is_safe) && !path.contains(char::is_control)
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Cache {
    pub fn new(root: &Path, id: &RepoId) -> Self {
        let kind = match id.kind() {
            Kind::Model => "models",
            Kind::DataSet => "datasets",
        };
        let name = format!("{kind}--{}", id.model().replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    /// The commit that `revision` last stood for, if any of its files are here.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let saved = fs::read_to_string(self.folder.join("refs").join(revision));
        let commit = saved.as_deref().map_or(revision, str::trim);
        (is_plain_name(commit) && self.snapshot(commit).is_dir()).then(|| commit.into())
    }

    pub fn save_ref(&self, revision: &str, commit: &str) -> Result<(), Error> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.save(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    pub fn description(&self, commit: &str) -> Option<Vec<u8>> {
        fs::read(self.folder.join(".info").join(commit)).ok()
    }

    /// The copy only serves offline, so a cache that cannot be written is no error.
    pub fn save_description(&self, commit: &str, json: &[u8]) {
        _ = self.save(&self.folder.join(".info").join(commit), json);
    }

    fn save(&self, path: &Path, content: &[u8]) -> Result<(), Error> {
        self.create_parent(path)
            .and_then(|()| ptero_files::write(path, content))
            .map_err(Error::cache(path))
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(commit).join(name)).filter(|path| path.is_file())
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn is_known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_marker(commit, name).exists()
    }

    /// The marker only saves a request, so a cache that cannot be written is no error.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let marker = self.absence_marker(commit, name);
        _ = self
            .create_parent(&marker)
            .and_then(|()| File::create(&marker));
    }

    /// Where the bytes belong. The folder exists afterwards.
    pub fn blob(&self, etag: &str) -> Result<PathBuf, Error> {
        let path = self.folder.join("blobs").join(etag);
        self.create_parent(&path)
            .map_err(Error::cache(&self.folder))?;
        Ok(path)
    }

    /// The file that a client locks while it writes a blob.
    pub fn lock_file(&self, etag: &str) -> Result<File, Error> {
        let path = self.locks.join(format!("{etag}.lock"));
        self.create_parent(&path)
            .and_then(|()| File::create(&path))
            .map_err(Error::cache(&path))
    }

    pub fn link(&self, commit: &str, name: &str, etag: &str) -> Result<PathBuf, Error> {
        let path = self.snapshot(commit).join(name);
        self.create_parent(&path).map_err(Error::cache(&path))?;
        if !path.is_file() {
            // A link whose blob was deleted may be in the way.
            _ = fs::remove_file(&path);
            let up = "../".repeat(1 + name.split('/').count());
            if symlink(format!("{up}blobs/{etag}"), &path).is_err() {
                // Some file systems have no links.
                fs::rename(self.blob(etag)?, &path).map_err(Error::cache(&path))?;
            }
        }
        Ok(path)
    }

    /// Makes the folders above `path`. Stray files in their place, inside this repository's part
    /// of the cache, make way, and so does an empty folder at `path`.
    fn create_parent(&self, path: &Path) -> io::Result<()> {
        let is_ours = |it: &&Path| it.starts_with(&self.folder) || it.starts_with(&self.locks);
        for folder in path.ancestors().skip(1).take_while(is_ours) {
            if folder.is_file() {
                fs::remove_file(folder)?;
            }
        }
        _ = fs::remove_dir(path);
        path.parent().map_or(Ok(()), fs::create_dir_all)
    }
}
