//! Writes files whole or not at all, and reads them within a limit.
//!
//! ```
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("note.txt");
//! ptero_files::write(&path, b"whole")?;
//! assert_eq!(ptero_files::read(&path, 5)?, b"whole");
//! let error = ptero_files::read(&path, 4).unwrap_err();
//! assert_eq!(error.kind(), std::io::ErrorKind::FileTooLarge);
//! # Ok::<(), std::io::Error>(())
//! ```

mod read;
mod text;
mod write;

use std::path::Path;

pub use read::{read, read_from};
pub use text::{NotText, decode_text, read_text};
pub use write::{PendingFile, move_into_place, write};

/// Whether both paths lead to one existing file, through any kind of link.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        path.metadata().ok().map(|it| (it.dev(), it.ino()))
    };
    #[cfg(not(unix))]
    let identity = |path: &Path| path.canonicalize().ok();
    identity(a).is_some_and(|a| identity(b) == Some(a))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_the_same_file_and_a_copy_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let [file, link, copy, missing] = ["a", "b", "c", "d"].map(|it| folder.path().join(it));
        write(&file, b"one").unwrap();
        write(&copy, b"one").unwrap();
        std::fs::hard_link(&file, &link).unwrap();
        assert!(is_same_file(&file, &link));
        assert!(!is_same_file(&file, &copy));
        assert!(!is_same_file(&missing, &missing));
    }
}
