//! Reads one line of the text form, token by token.

use std::str::FromStr;

/// What is left of a line. Errors are messages, to which the parser adds the line's number.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a>(&'a str);

pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.+-".contains(c)
}

/// `text` as [`Tokens::string`] reads it.
pub(super) fn quote(text: &str) -> String {
    format!(
        "\"{}\"",
        text.replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n")
    )
}

impl<'a> Tokens<'a> {
    pub fn new(line: &'a str) -> Self {
        Self(line.trim_start())
    }

    /// Whether nothing but a comment is left.
    pub fn is_empty(self) -> bool {
        self.0.is_empty() || self.0.starts_with('#')
    }

    pub fn end(self) -> Result<(), String> {
        if self.is_empty() {
            Ok(())
        } else {
            Err(self.expected("the end of the line"))
        }
    }

    pub fn expected(self, what: &str) -> String {
        match self.0.chars().take(24).collect::<String>().as_str() {
            "" => format!("expected {what}, but the line ends"),
            found => format!(
                "expected {what} at `{}`",
                found.replace(char::is_control, " ")
            ),
        }
    }

    /// Takes `mark` if it is next.
    pub fn take(&mut self, mark: char) -> bool {
        self.0
            .strip_prefix(mark)
            .map(|rest| *self = Self::new(rest))
            .is_some()
    }

    pub fn expect(&mut self, mark: char) -> Result<(), String> {
        if self.take(mark) {
            Ok(())
        } else {
            Err(self.expected(&format!("`{mark}`")))
        }
    }

    /// A name or a number.
    pub fn word(&mut self) -> Result<&'a str, String> {
        let (word, rest) = self
            .0
            .split_at(self.0.find(|c| !is_word_char(c)).unwrap_or(self.0.len()));
        if word.is_empty() {
            return Err(self.expected("a name"));
        }
        *self = Self::new(rest);
        Ok(word)
    }

    pub fn number<T: FromStr>(&mut self) -> Result<T, String> {
        let start = *self;
        let number = self.word().ok().and_then(|word| word.parse().ok());
        number.ok_or_else(|| {
            start.expected(&format!("a number of type {}", std::any::type_name::<T>()))
        })
    }

    /// A word, or any text in double quotes.
    pub fn string(&mut self) -> Result<String, String> {
        let Some(quoted) = self.0.strip_prefix('"') else {
            return self.word().map(str::to_owned);
        };
        let (mut chars, mut text) = (quoted.chars(), String::new());
        loop {
            text.push(match chars.next().ok_or("a quote is not closed")? {
                '"' => break,
                '\\' => match chars.next() {
                    Some('n') => '\n',
                    Some(c @ ('"' | '\\')) => c,
                    _ => return Err("only `n`, a quote or a backslash can follow a backslash".into()),
                },
                c => c,
            });
        }
        *self = Self::new(chars.as_str());
        Ok(text)
    }

    /// Takes `key=` if it is next.
    pub fn take_key(&mut self, key: &str) -> bool {
        let mut ahead = *self;
        let found = ahead.word() == Ok(key) && ahead.take('=');
        if found {
            *self = ahead;
        }
        found
    }

    /// Takes `key=`, and is then ready to read its value.
    pub fn key(&mut self, key: &str) -> Result<&mut Self, String> {
        if self.take_key(key) {
            Ok(self)
        } else {
            Err(self.expected(&format!("`{key}=`")))
        }
    }

    /// One or more items, with commas between them.
    pub fn separated<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        let mut items = vec![item(self)?];
        while self.take(',') {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Any number of items in square brackets.
    pub fn list<T>(
        &mut self,
        item: impl FnMut(&mut Self) -> Result<T, String>,
    ) -> Result<Vec<T>, String> {
        self.expect('[')?;
        if self.take(']') {
            return Ok(Vec::new());
        }
        let items = self.separated(item)?;
        self.expect(']').map(|()| items)
    }

    /// `[1, 2, 3]`
    pub fn numbers<T: FromStr>(&mut self) -> Result<Vec<T>, String> {
        self.list(Self::number)
    }

    /// `[1, 2]`
    pub fn pair(&mut self) -> Result<[usize; 2], String> {
        let start = *self;
        self.numbers()?
            .try_into()
            .map_err(|_| start.expected("two numbers"))
    }
}
