//! Reads a prompt as people save it.

use std::io::Read;
use std::path::Path;

use super::Failure;
use super::console::note;

const MAX_BYTES: u64 = 16 << 20;

/// The bytes of a file, or of stdin for `-`.
pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let len = if path == Path::new("-") {
        read(&mut std::io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut file| read(&mut file))
    };
    match len.map_err(|error| unreadable(path, error))? as u64 {
        0..=MAX_BYTES => Ok(bytes),
        _ => Err(unreadable(
            path,
            "it is over 16 MiB, which no context holds",
        )),
    }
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
