//! Reads JSON and JSON Lines one sample at a time, also from a list that fills the whole file.

use std::io::{self, BufRead, Read};

use serde::Deserialize;
use serde_json::{Deserializer, Value};

use crate::reader::{Fault, MAX_SAMPLE_BYTES, Place, Row, Sink};
use crate::shapes;

/// Files that were joined keep their byte order marks, whose bytes begin no value.
const BLANKS: &[u8] = b" \t\n\xEF\xBB\xBF";

pub(crate) fn read(input: impl BufRead, sink: Sink) -> Result<(), Fault> {
    let mut input = Input {
        input,
        line: 1,
        column: 0,
    };
    while let Some(first) = input.peek()? {
        let flow = match first {
            b'[' => input.list(sink)?,
            _ => sink(input.value()?)?,
        };
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}

/// Whether a text that begins with `head` is samples in JSON. Prose may begin with a quotation or
/// a number, so only an object or a list of them counts.
pub(crate) fn begins_with_sample(head: &[u8]) -> bool {
    let mut is_sample = false;
    _ = read(head, &mut |row| {
        is_sample = !row.value.is_string() && shapes::sample(row.value).is_ok();
        Ok(std::ops::ControlFlow::Break(()))
    });
    is_sample
}

struct Input<R> {
    input: R,
    line: usize,
    /// The bytes read of this line.
    column: usize,
}

impl<R: BufRead> Input<R> {
    /// The next byte that is not blank.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            match self.input.fill_buf()?.first().copied() {
                Some(byte) if BLANKS.contains(&byte) => self.read_exact(&mut [0])?,
                other => return Ok(other),
            }
        }
    }

    fn eat(&mut self, wanted: u8) -> io::Result<bool> {
        let is_there = self.peek()? == Some(wanted);
        self.read_exact(&mut [0][..usize::from(is_there)])?;
        Ok(is_there)
    }

    /// A list is one conversation if it holds messages, and otherwise a list of samples.
    fn list(&mut self, sink: Sink) -> Result<std::ops::ControlFlow<()>, Fault> {
        let place = Place::Line(self.line);
        let (mut messages, mut is_first) = (Vec::new(), true);
        self.eat(b'[')?;
        while !self.eat(b']')? {
            if !is_first && !self.eat(b',')? {
                let reason = "not valid JSON: expected `,` or `]` in the list";
                return Err(Fault::Sample(Place::Line(self.line), reason.into()));
            }
            let item = self.value()?;
            if !messages.is_empty() || (is_first && shapes::is_message(&item.value)) {
                messages.push(item.value);
            } else if sink(item)?.is_break() {
                return Ok(std::ops::ControlFlow::Break(()));
            }
            is_first = false;
        }
        let value = messages.into();
        sink(Row { place, value })
    }

    fn value(&mut self) -> Result<Row, Fault> {
        self.peek()?;
        let (line, column) = (self.line, self.column);
        let mut recorded = Recorded {
            input: self.by_ref().take(MAX_SAMPLE_BYTES),
            first_line: Vec::new(),
        };
        let error = match Value::deserialize(&mut Deserializer::from_reader(&mut recorded)) {
            Ok(value) => {
                let place = Place::Line(line);
                return Ok(Row { place, value });
            }
            Err(error) if error.is_io() => return Err(io::Error::from(error).into()),
            Err(_) if recorded.input.limit() == 0 => return Err(Fault::too_large(line)),
            Err(error) => error,
        };
        // In JSON Lines, a line that is left open is noticed on a later one, which is not to blame.
        let first = recorded.first_line.trim_ascii_end();
        let is_one_line = first.len() > 2 && !matches!(first.last(), Some(b'{' | b'[' | b','));
        let message = error.to_string();
        let (problem, _) = message.rsplit_once(" at line ").unwrap_or((&message, ""));
        let (line, problem) = match error.line() {
            0 | 1 => (
                line,
                format!("{problem} at column {}", column + error.column()),
            ),
            _ if is_one_line => (line, "the line ends before its value does".into()),
            later => (
                line + later - 1,
                format!("{problem} at column {}", error.column()),
            ),
        };
        Err(Fault::Sample(
            Place::Line(line),
            format!("not valid JSON: {problem}").into(),
        ))
    }
}

impl<R: Read> Read for Input<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        for &byte in &buffer[..count] {
            (self.line, self.column) = match byte {
                b'\n' => (self.line + 1, 0),
                _ => (self.line, self.column + 1),
            };
        }
        Ok(count)
    }
}

/// Keeps the first line of what is read through it.
struct Recorded<R> {
    input: R,
    first_line: Vec<u8>,
}

impl<R: Read> Read for Recorded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        if self.first_line.last() != Some(&b'\n') {
            let line = buffer[..count]
                .split_inclusive(|&byte| byte == b'\n')
                .next();
            self.first_line.extend(line.unwrap_or_default());
        }
        Ok(count)
    }
}
