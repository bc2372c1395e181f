//! Decodes a text as it is read, by the rules of [`ptero_files::decode_text`].

use std::io::{self, BufRead, Read};

use encoding_rs::{Decoder, DecoderResult};

const BUFFER_BYTES: usize = 64 << 10;

/// Gives UTF-8 with no byte order mark, whose lines end in `\n`. Bytes that are no text give an
/// error that holds a [`ptero_files::NotText`], once all before them have been read.
pub(crate) struct TextStream<R> {
    input: R,
    decoder: Decoder,
    text: Vec<u8>,
    read: usize,
    line: usize,
    after_return: bool,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Open,
    Ended,
    Faulty,
}

impl<R: BufRead> TextStream<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            decoder: encoding_rs::UTF_8.new_decoder(),
            text: Vec::new(),
            read: 0,
            line: 1,
            after_return: false,
            state: State::Open,
        }
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.input.fill_buf()?;
        let is_last = bytes.is_empty();
        self.text.resize(BUFFER_BYTES, 0);
        let (result, read, written) =
            (self.decoder).decode_to_utf8_without_replacement(bytes, &mut self.text, is_last);
        self.input.consume(read);
        let control = self.text[..written].iter().position(|&byte| byte <= 6);
        self.text.truncate(control.unwrap_or(written));
        if control.is_some() || matches!(result, DecoderResult::Malformed(..)) {
            self.state = State::Faulty;
        } else if is_last {
            self.state = State::Ended;
        }
        self.text.retain_mut(|byte| {
            let ends_pair =
                std::mem::replace(&mut self.after_return, *byte == b'\r') && *byte == b'\n';
            if *byte == b'\r' {
                *byte = b'\n';
            }
            self.line += usize::from(*byte == b'\n' && !ends_pair);
            !ends_pair
        });
        self.read = 0;
        Ok(())
    }
}

impl<R: BufRead> Read for TextStream<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.read == self.text.len() {
            match self.state {
                State::Open => self.decode_more()?,
                State::Ended => return Ok(0),
                State::Faulty => {
                    let line = self.line;
                    return Err(ptero_files::NotText { line }.into());
                }
            }
        }
        let count = (&self.text[self.read..]).read(buffer)?;
        self.read += count;
        Ok(count)
    }
}
