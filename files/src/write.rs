//! Writes that go to a temporary file, which then takes the target's place.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

/// Linux follows no more links than this either.
const MAX_LINKS: usize = 40;

/// A file that appears at its path when it is committed, and leaves nothing behind if it is dropped.
///
/// A file that it replaces keeps its permissions, and a symbolic link keeps pointing at it.
/// A device or a pipe, such as `/dev/stdout`, cannot be replaced and is written directly.
#[derive(Debug)]
pub struct PendingFile {
    file: File,
    temporary: Option<TempPath>,
    target: PathBuf,
}

impl PendingFile {
    /// Starts a file. If it is new, it gets the permissions of any new file.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_mode(path.as_ref(), 0o666)
    }

    /// Starts a file. If it is new, only its owner can read it.
    pub fn create_private(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::with_mode(path.as_ref(), 0o600)
    }

    fn with_mode(path: &Path, mode: u32) -> io::Result<Self> {
        let existing = path.metadata().ok();
        if existing.as_ref().is_some_and(|it| !it.is_file()) {
            return Ok(Self {
                file: OpenOptions::new().write(true).open(path)?,
                temporary: None,
                target: path.to_owned(),
            });
        }
        let target = follow_links(path)?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true);
        // The old file may be private, so its successor is private until it is complete.
        let mode = if existing.is_some() { 0o600 } else { mode };
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
        #[cfg(not(unix))]
        let _ = mode;
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".ptero-")
            .suffix(".partial")
            .make_in(target.parent().unwrap_or(&target), |it| options.open(it))?
            .into_parts();
        Ok(Self {
            file,
            temporary: Some(temporary),
            target,
        })
    }

    /// The open file, for those who need to seek in it.
    pub fn file(&mut self) -> &mut File {
        &mut self.file
    }

    /// The temporary file, for a program that must remove it when it is killed.
    pub fn temporary_path(&self) -> Option<&Path> {
        self.temporary.as_deref()
    }

    /// Syncs the file to the disk, and puts it in place.
    pub fn commit(self) -> io::Result<()> {
        if self.temporary.is_some() {
            self.file.sync_all()?;
        }
        self.commit_without_sync()
    }

    /// Puts the file in place without waiting for the disk. A power cut may then damage it, so this
    /// suits only files that are checked when they are read and can be made again.
    pub fn commit_without_sync(self) -> io::Result<()> {
        let Some(temporary) = self.temporary else {
            return Ok(());
        };
        copy_permissions(&self.target, &temporary)?;
        Ok(temporary.persist(&self.target)?)
    }
}

impl Write for PendingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Writes `bytes` as a [`PendingFile`] does.
pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    let mut file = PendingFile::create(path)?;
    file.write_all(bytes.as_ref())?;
    file.commit()
}

/// Moves the finished file `from` to `to`, with the promises of a [`PendingFile`].
pub fn move_into_place(from: &Path, to: &Path) -> io::Result<()> {
    if !to.metadata().is_ok_and(|it| !it.is_file()) {
        let target = follow_links(to)?;
        copy_permissions(&target, from)?;
        match fs::rename(from, target) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {}
            outcome => return outcome,
        }
    }
    let mut copy = PendingFile::create(to)?;
    io::copy(&mut File::open(from)?, copy.file())?;
    copy.commit()?;
    fs::remove_file(from)
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match path.read_link() {
            Ok(next) => path = path.parent().unwrap_or(&path).join(next),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::other("its symbolic links form a loop"))
}

fn copy_permissions(old: &Path, new: &Path) -> io::Result<()> {
    let Ok(old) = old.metadata() else {
        return Ok(());
    };
    // Some file systems, such as Android's shared storage, have one mode and refuse to set any.
    if new.metadata()?.permissions() == old.permissions() {
        return Ok(());
    }
    fs::set_permissions(new, old.permissions())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn mode(path: &Path) -> u32 {
        path.metadata().unwrap().permissions().mode() & 0o777
    }

    #[test]
    fn a_dropped_file_leaves_the_old_one_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write(&path, "old").unwrap();
        let mut pending = PendingFile::create(&path).unwrap();
        pending.write_all(b"new").unwrap();
        drop(pending);
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_replaced_file_keeps_its_permissions_and_its_links() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link, other] = ["file", "link", "other"].map(|it| folder.path().join(it));
        symlink("file", &link).unwrap();
        let pending = PendingFile::create_private(&link).unwrap();
        pending.commit().unwrap();
        assert_eq!(mode(&file), 0o600);

        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        write(&link, "second").unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"second");
        write(&other, "third").unwrap();
        move_into_place(&other, &link).unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"third");
        assert_eq!(mode(&file), 0o640);
        assert!(link.is_symlink() && !other.exists());
    }

    #[test]
    fn a_device_is_written_and_not_replaced() {
        let pending = PendingFile::create("/dev/null").unwrap();
        assert_eq!(pending.temporary_path(), None);
        pending.commit().unwrap();
    }
}
