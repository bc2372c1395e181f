//! The fixed bytes at the start of a file, and what to say when they belong to another format.

use crate::Error;

pub(crate) const IDENTIFIER: &str = "ET12";
const MAGIC: &[u8] = b"eh00";
/// The header follows the flatbuffer's root offset and identifier.
const START: usize = 8;
pub(crate) const LEN: usize = 32;
/// Before ExecuTorch 1.0 the header had no count of segment bytes.
const OLD_LEN: usize = 24;

/// Where the flatbuffer ends and the segments lie.
pub(crate) struct Header {
    pub program_len: u64,
    pub segment_base: u64,
    /// Zero where the file does not say.
    pub segment_bytes: u64,
}

impl Header {
    /// Returns `None` for a program that has no header, and so no segments.
    pub fn parse(file: &[u8]) -> Result<Option<Self>, Error> {
        check_identifier(file)?;
        if file.get(START..START + MAGIC.len()) != Some(MAGIC) {
            return Ok(None);
        }
        let actual = file.len() as u64;
        let Some(fields) = file.get(START..START + LEN) else {
            return Err(Error::Truncated {
                expected: (START + LEN) as u64,
                actual,
            });
        };
        let (words, _) = fields.as_chunks::<8>();
        let word = |index: usize| u64::from_le_bytes(words[index]);
        let len = word(0) >> 32;
        if len < OLD_LEN as u64 {
            return Err(Error::Damaged(format!(
                "its header claims to have {len} bytes"
            )));
        }
        let segment_bytes = if len >= LEN as u64 { word(3) } else { 0 };
        let header = Self {
            program_len: word(1),
            segment_base: word(2),
            segment_bytes,
        };
        let segments_end = match segment_bytes {
            0 => 0,
            bytes => header.segment_base.saturating_add(bytes),
        };
        match header.program_len.max(segments_end) {
            expected if expected > actual => Err(Error::Truncated { expected, actual }),
            _ => Ok(Some(header)),
        }
    }

    /// Splices the header into a finished flatbuffer. Only the root offset spans the splice.
    pub fn insert_into(&self, flatbuffer: &[u8]) -> Vec<u8> {
        let root = u32::from_le_bytes([flatbuffer[0], flatbuffer[1], flatbuffer[2], flatbuffer[3]]);
        [
            &(root + LEN as u32).to_le_bytes()[..],
            IDENTIFIER.as_bytes(),
            MAGIC,
            &(LEN as u32).to_le_bytes(),
            &self.program_len.to_le_bytes(),
            &self.segment_base.to_le_bytes(),
            &self.segment_bytes.to_le_bytes(),
            &flatbuffer[START..],
        ]
        .concat()
    }
}

fn check_identifier(file: &[u8]) -> Result<(), Error> {
    match file.get(4..START) {
        Some(found) if found == IDENTIFIER.as_bytes() => Ok(()),
        Some(found @ [b'E', b'T', b'0'..=b'9', b'0'..=b'9']) => Err(Error::Unsupported(format!(
            "the format {}",
            found.escape_ascii()
        ))),
        _ => {
            let (found, advice) = recognize(file);
            Err(Error::NotAProgram { found, advice })
        }
    }
}

/// Says what a file that is no program looks like, and what to do about it.
fn recognize(file: &[u8]) -> (&'static str, &'static str) {
    const FETCH_AGAIN: &str = "the download or copy did not finish, so fetch it again";
    const EXPORT: &str = "make a .pte from the model with `ptero export`";
    let start = &file[..file.len().min(512)];
    let text = start
        .strip_prefix(b"\xEF\xBB\xBF")
        .unwrap_or(start)
        .trim_ascii_start();
    let text = text.to_ascii_lowercase();
    if file.is_empty() {
        ("empty", FETCH_AGAIN)
    } else if text.starts_with(b"version https://git-lfs") {
        (
            "a Git LFS pointer",
            "run `git lfs pull`, or download the file itself",
        )
    } else if [&b"<!doctype"[..], b"<html", b"<head", b"<?xml"]
        .iter()
        .any(|tag| text.starts_with(tag))
    {
        (
            "an HTML page",
            "download the file itself and not the page about it (on huggingface.co, /resolve/ in place of /blob/), signed in if the model is gated",
        )
    } else if file.len() < START {
        ("only a few bytes long", FETCH_AGAIN)
    } else if start.iter().all(|&byte| byte == 0) {
        ("blank at the start", FETCH_AGAIN)
    } else if file.starts_with(b"GGUF") {
        (
            "a GGUF model for llama.cpp",
            "run `ptero export` on the original checkpoint",
        )
    } else if file.starts_with(b"PK\x03\x04") {
        ("a zip archive, such as a PyTorch checkpoint", EXPORT)
    } else if file[4..].starts_with(b"FT01") {
        ("a .ptd file of weights", "open the .pte that came with it")
    } else if file[START..].starts_with(b"{\"") {
        ("a safetensors checkpoint", EXPORT)
    } else if text.starts_with(b"{") {
        (
            "JSON text",
            "check the path, and whether a server sent an error in place of the file",
        )
    } else {
        ("a file without the identifier ET12", "check the path")
    }
}
