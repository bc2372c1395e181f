//! Results to stdout and to files, everything else to stderr. Nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::Path;

use anstyle::{AnsiColor, Style};

use super::{Failure, supervisor};
use crate::{Finding, Severity, Token};

/// Writes to stdout, with no line end added. A closed pipe is a quiet failure of status 0.
pub fn print(text: impl Display) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    let written = write!(stdout, "{text}").and_then(|()| stdout.flush());
    written.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::Quiet(0),
        _ => Failure::failed(format!("cannot write to stdout: {error}")),
    })
}

/// Writes one line of JSON to stdout.
pub fn print_json(value: &impl serde::Serialize) -> Result<(), Failure> {
    let json = serde_json::to_string(value).map_err(Failure::failed)?;
    print(format_args!("{json}\n"))
}

/// A line on stderr, which loses its colours unless they are wanted there.
pub fn say(line: impl Display) {
    let _ = writeln!(anstream::stderr().lock(), "{line}");
}

/// A line on stderr that starts with `note:`.
pub fn note(text: impl Display) {
    labelled(Severity::Note, text);
}

/// A line on stderr that starts with `warning:`.
pub fn warn(text: impl Display) {
    labelled(Severity::Warning, text);
}

/// A line on stderr that starts with the finding's severity.
pub fn finding(finding: &Finding) {
    labelled(finding.severity, super::explained(finding));
}

pub(super) fn labelled(severity: Severity, text: impl Display) {
    let colour = match severity {
        Severity::Note => AnsiColor::Cyan,
        Severity::Warning => AnsiColor::Yellow,
        Severity::Error => AnsiColor::Red,
    };
    let style = Style::new().bold().fg_color(Some(colour.into()));
    say(format_args!("{style}{severity}:{style:#} {text}"));
}

/// Writes an answer as it comes: its text, or its ids if there is no tokenizer. Reasoning goes to
/// stderr.
pub(super) struct Stream {
    ids: bool,
    line_is_open: bool,
    is_reasoning: bool,
    failure: Option<Failure>,
}

impl Stream {
    pub fn new(ids: bool) -> Self {
        Self {
            ids,
            line_is_open: false,
            is_reasoning: false,
            failure: None,
        }
    }

    pub fn push(&mut self, token: Token<'_>) -> ControlFlow<()> {
        if !token.reasoning.is_empty() {
            let (dim, reasoning) = (Style::new().dimmed(), token.reasoning);
            let _ = write!(anstream::stderr().lock(), "{dim}{reasoning}{dim:#}");
            self.is_reasoning = true;
        }
        if !token.text.is_empty() && std::mem::take(&mut self.is_reasoning) {
            say("");
        }
        let printed = if self.ids {
            let separator = if self.line_is_open { "," } else { "" };
            print(format_args!("{separator}{}", token.id))
        } else if token.text.is_empty() {
            return ControlFlow::Continue(());
        } else {
            print(token.text)
        };
        self.line_is_open = !token.text.ends_with('\n');
        self.failure = printed.err();
        match self.failure {
            Some(_) => ControlFlow::Break(()),
            None => ControlFlow::Continue(()),
        }
    }

    pub fn finish(self) -> Result<(), Failure> {
        if self.is_reasoning {
            say("");
        }
        match self.failure {
            Some(failure) => Err(failure),
            None if self.line_is_open => print("\n"),
            None => Ok(()),
        }
    }
}

/// Refuses early an output that is a folder or lies in none.
pub fn check_writable(path: &Path) -> Result<(), Failure> {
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

/// Writes a file whole or not at all.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    // Renaming would replace a link, or a device such as /dev/null.
    let written = if path.symlink_metadata().is_ok_and(|it| !it.is_file()) {
        std::fs::write(path, bytes)
    } else {
        let aside = path.with_file_name(format!(".ptero-{}.partial", std::process::id()));
        supervisor::remove_at_exit(&aside);
        std::fs::write(&aside, bytes).and_then(|()| std::fs::rename(&aside, path))
    };
    written.map_err(|error| Failure::failed(format!("cannot write {}: {error}", path.display())))
}
