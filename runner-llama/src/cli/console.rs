//! Results to stdout, everything else to stderr. Nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;

use anstyle::{AnsiColor, Style};

use super::Failure;
use crate::{Finding, Severity, Token};

/// `text` with a visible sign for each control character but line feeds and tabs.
///
/// A terminal obeys the others, and with them a model's answer or a name in a file could rewrite
/// the screen or set the clipboard.
pub(super) fn printable(text: &str) -> String {
    const CONTROL_PICTURES: u32 = 0x2400;
    let shown = |character: char| match character {
        '\n' | '\t' => Some(character),
        // Half of a Windows line end is not worth a sign.
        '\r' => None,
        '\0'..' ' => char::from_u32(CONTROL_PICTURES + u32::from(character)),
        _ if character.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(character),
    };
    text.chars().filter_map(shown).collect()
}

/// Writes to stdout, with no line end added. A terminal gets signs in place of control characters.
/// A closed pipe is a quiet failure of status 0.
pub fn print(text: impl Display) -> Result<(), Failure> {
    let mut stdout = io::stdout().lock();
    let written = match stdout.is_terminal() {
        true => write!(stdout, "{}", printable(&text.to_string())),
        false => write!(stdout, "{text}"),
    };
    let written = written.and_then(|()| stdout.flush());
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
    let text = printable(&text.to_string());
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
            let dim = Style::new().dimmed();
            let reasoning = printable(token.reasoning);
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
