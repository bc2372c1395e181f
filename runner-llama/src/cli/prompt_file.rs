//! Reads a prompt as people save it.

use std::io::ErrorKind;
use std::path::Path;

use super::Failure;
use super::console::note;

const MAX_BYTES: u64 = 16 << 20;

/// The bytes of a file, or of stdin for `-`.
pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    let bytes = match path == Path::new("-") {
        true => ptero_files::read_from(std::io::stdin(), MAX_BYTES),
        false => ptero_files::read(path, MAX_BYTES),
    };
    bytes.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => unreadable(path, "it is over 16 MiB, which no context holds"),
        _ => unreadable(path, error),
    })
}

/// The text, with Unix line ends and without the one that editors put last.
pub(super) fn read_text(path: &Path) -> Result<String, Failure> {
    let bytes = read_bytes(path)?;
    let text = ptero_files::decode_text(&bytes).map_err(|error| unreadable(path, error))?;
    let mut text = text.replace("\r\n", "\n");
    if text.ends_with('\n') {
        text.pop();
    }
    match text.is_empty() {
        true => Err(unreadable(path, "it is empty")),
        false => Ok(text),
    }
}

/// Says so where a flag's text has `\n` as two characters, which no shell makes a line break.
pub(super) fn note_typed_line_breaks<'a>(flag: &str, texts: impl IntoIterator<Item = &'a String>) {
    if texts.into_iter().any(|text| text.contains(r"\n")) {
        note(format_args!(
            r"\n in {flag} stays a backslash and an n; write $'...\n...' for a line break"
        ));
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    let path = path.display();
    Failure::failed(format!("cannot read the prompt from {path}: {cause}"))
}
