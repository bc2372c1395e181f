//! The files that hold weights, told apart by content.

use std::path::Path;

use ptero_problem::{Problem, problem};

use crate::stored::WeightFile;
use crate::{Error, Tensors, safetensors, torch};

/// Reads where a file's tensors are, and none of their values.
pub(crate) fn list_tensors(path: &Path) -> Result<Tensors, Error> {
    let file = WeightFile::open(path)?;
    let start = file.read_bytes(0, file.length.min(256) as usize)?;
    let wrong_kind = |found: Problem| Err(Error::wrong_kind(path, found));
    match start.as_slice() {
        // A safetensors file starts with a length, whose low bytes can look like anything.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::list_tensors(&file),
        [b'P', b'K', 3, 4, ..] => torch::list_tensors(&file),
        [] => wrong_kind(problem!("empty"; "download it again")),
        [b'G', b'G', b'U', b'F', ..] => wrong_kind(
            problem!("a GGUF file, which ptero does not read"; "use the model's safetensors weights"),
        ),
        [_, _, _, _, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => {
            wrong_kind("an exported .pte program, not a checkpoint".into())
        }
        [0x80, 2..=5, ..] => wrong_kind(
            problem!("a bare pickle, as PyTorch wrote before 1.6"; "load it and save it again with a newer PyTorch"),
        ),
        _ => {
            refuse_placeholder(path, &start)?;
            wrong_kind("neither a safetensors file nor a PyTorch checkpoint".into())
        }
    }
}

/// Refuses what a failed download leaves in place of a file: a Git LFS pointer or an error page.
pub fn refuse_placeholder(path: &Path, content: &[u8]) -> Result<(), Error> {
    let content = content
        .strip_prefix(b"\xEF\xBB\xBF")
        .unwrap_or(content)
        .trim_ascii_start();
    let found = if content.starts_with(b"version https://git-lfs") {
        problem!("a Git LFS pointer, not the file itself"; "run `git lfs pull` in its repository")
    } else if content.starts_with(b"<?xml") {
        problem!("an XML error page, saved by a download that failed"; "get a fresh link and download it again")
    } else if content.starts_with(b"<") {
        problem!("an HTML page, saved by a download that failed"; "sign in if the model is gated, and download the file itself")
    } else {
        return Ok(());
    };
    Err(Error::wrong_kind(path, found))
}
