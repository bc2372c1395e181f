//! The texts of `embed` and `rerank`: arguments, or the lines of a file or of stdin.

use std::io::{self, ErrorKind, IsTerminal};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::Value;

use super::{Failure, console, explained};
use crate::Error;

const MAX_BYTES: u64 = 256 << 20;
const STDIN: &str = "-";

#[derive(Args, Clone, Debug)]
pub(super) struct TextArgs {
    /// The texts [default: the lines of stdin]
    #[arg(long, value_name = "TEXT", num_args = 1..)]
    text: Vec<String>,
    /// A file with a text on each line, or - for stdin; in a .jsonl file, each line is a string or
    /// an object with a "text"
    #[arg(
        long,
        value_name = "FILE",
        visible_alias = "file",
        conflicts_with = "text"
    )]
    pub text_file: Option<PathBuf>,
}

/// Where each text came from, so that an error can point at it.
pub(super) struct Origins {
    name: String,
    /// Empty for arguments.
    lines: Vec<usize>,
}

impl TextArgs {
    pub fn read(&self) -> Result<(Vec<String>, Origins), Failure> {
        if !self.text.is_empty() {
            let origins = Origins {
                name: "--text".into(),
                lines: Vec::new(),
            };
            return Ok((self.text.clone(), origins));
        }
        match &self.text_file {
            Some(path) => read_lines(path),
            None if io::stdin().is_terminal() => Err(Failure::usage(
                "there is no text; give --text or --text-file, or pipe in a text on each line",
            )),
            None => read_lines(Path::new(STDIN)),
        }
    }
}

impl Origins {
    pub fn explain(&self, error: Error) -> Failure {
        match &error {
            Error::TextTooLong { index, .. } if !self.lines.is_empty() => {
                let line = self.lines[*index];
                Failure::failed(format!("{}, line {line}: {}", self.name, explained(&error)))
            }
            _ => error.into(),
        }
    }
}

fn read_lines(path: &Path) -> Result<(Vec<String>, Origins), Failure> {
    let (name, bytes) = match path == Path::new(STDIN) {
        true => (
            "stdin".into(),
            ptero_files::read_from(io::stdin(), MAX_BYTES),
        ),
        false => (
            path.display().to_string(),
            ptero_files::read(path, MAX_BYTES),
        ),
    };
    let unreadable = |why: String| Failure::failed(format!("cannot read texts from {name}: {why}"));
    let bytes = bytes.map_err(|error| match error.kind() {
        ErrorKind::FileTooLarge => unreadable("it is over 256 MiB; split it".into()),
        _ => unreadable(error.to_string()),
    })?;
    let content = ptero_files::decode_text(&bytes).map_err(|it| unreadable(it.to_string()))?;
    let is_json = (path.extension()).is_some_and(|it| it.eq_ignore_ascii_case("jsonl"));
    let mut texts = Vec::new();
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(content.replace("\r\n", "\n").split(['\n', '\r'])) {
        if line.trim().is_empty() {
            continue;
        }
        let no_text = || unreadable(format!("line {number} is no string and has no \"text\""));
        texts.push(match is_json {
            true => json_text(line).ok_or_else(no_text)?,
            false => line.to_owned(),
        });
        lines.push(number);
    }
    let Some(last_line) = lines.last() else {
        return Err(unreadable("it is empty".into()));
    };
    let skipped = last_line - lines.len();
    if skipped > 0 {
        console::note(format_args!(
            "blank lines get no result, and {name} has {skipped} before its last text"
        ));
    }
    Ok((texts, Origins { name, lines }))
}

fn json_text(line: &str) -> Option<String> {
    let value: Value = serde_json::from_str(line).ok()?;
    Some(value.get("text").unwrap_or(&value).as_str()?.to_owned())
}
