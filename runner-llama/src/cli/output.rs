//! The files that a command writes. Each replaces nothing but an earlier one of its kind.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use ptero_files::PendingFile;

use super::{Failure, supervisor};

/// How much of a file is read to tell its kind.
const HEAD_BYTES: u64 = 4096;

/// What an output holds.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Trace,
    Transcript,
    Speed,
    Logits,
    Array,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Trace => "trace",
            Self::Transcript => "text",
            Self::Speed => "speed",
            Self::Logits => "logits",
            Self::Array => "array",
        }
    }

    /// Whether `path` is a file that could be an earlier output of this kind.
    pub fn describes(self, path: &Path) -> bool {
        let Some(head) = head(path) else {
            return false;
        };
        // The head may end in the middle of a character.
        let is_text = str::from_utf8(&head).map_or_else(|it| it.error_len().is_none(), |_| true);
        match self {
            Self::Trace => head.starts_with(br#"{"displayTimeUnit":"ms","traceEvents":"#),
            Self::Array => head.starts_with(crate::npy::MAGIC),
            Self::Speed => str::from_utf8(&head).is_ok_and(|it| it.trim().parse::<f64>().is_ok()),
            Self::Transcript => is_text && !belongs_to_a_model(path, &head),
            Self::Logits => (!is_text || head.contains(&0)) && !belongs_to_a_model(path, &head),
        }
    }
}

fn head(path: &Path) -> Option<Vec<u8>> {
    let mut head = Vec::new();
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    file.take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    Some(head)
}

/// A transcript and raw logits have no mark of their own, so other kinds are ruled out instead.
fn belongs_to_a_model(path: &Path, head: &[u8]) -> bool {
    // A program, a saved state, safetensors, a zip archive, GGUF and an ELF library.
    const MARKS: [(usize, &[u8]); 7] = [
        (4, b"ET12"),
        (4, b"FT01"),
        (0, b"pterokv\n"),
        (4, b"\0\0\0\0{\""),
        (0, b"PK\x03\x04"),
        (0, b"GGUF"),
        (0, b"\x7FELF"),
    ];
    let has_mark = |&(at, mark): &(usize, &[u8])| head.get(at..at + mark.len()) == Some(mark);
    MARKS.iter().any(has_mark)
        || match path.extension().and_then(|it| it.to_str()) {
            Some("json") => head.trim_ascii_start().starts_with(b"{"),
            Some("jinja" | "model") => true,
            _ => false,
        }
}

/// Refuses early an output that is a folder or lies in none.
pub(super) fn check_folder(path: &Path) -> Result<(), Failure> {
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    let problem = if path.is_dir() {
        "it is a folder"
    } else if folder.is_some_and(|folder| !folder.is_dir()) {
        "its folder does not exist"
    } else {
        return Ok(());
    };
    let path = path.display();
    Err(Failure::failed(format!("cannot write {path}: {problem}")))
}

/// Refuses early an output that would replace a file of another kind, or one of `others`, which
/// are the command's inputs and its other outputs.
pub(super) fn check<'a>(
    flag: &str,
    path: &Path,
    kind: Kind,
    others: impl IntoIterator<Item = &'a Path>,
) -> Result<(), Failure> {
    check_folder(path)?;
    let problem = match path.metadata() {
        // A device such as /dev/null is written to, and not replaced.
        Ok(existing) if !existing.is_file() => return Ok(()),
        _ if others.into_iter().any(|other| is_same(path, other)) => "this command also uses",
        Ok(existing) if existing.len() > 0 && !kind.describes(path) => "holds something else",
        _ => return Ok(()),
    };
    Err(Failure::usage(format!(
        "{flag} would write its {} over {}, which {problem}; name another file",
        kind.name(),
        path.display()
    )))
}

/// Also holds for two names of a file that does not exist yet.
fn is_same(a: &Path, b: &Path) -> bool {
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    ptero_files::is_same_file(a, b) || place(a).is_some_and(|a| place(b) == Some(a))
}

/// Writes a file whole or not at all.
pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    let written = PendingFile::create(path).and_then(|mut file| {
        if let Some(temporary) = file.temporary_path() {
            supervisor::remove_at_exit(temporary);
        }
        file.write_all(bytes)?;
        file.commit()
    });
    written.map_err(|error| Failure::failed(format!("cannot write {}: {error}", path.display())))
}
