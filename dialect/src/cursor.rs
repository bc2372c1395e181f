//! A position in what a model wrote, with a bound on the work spent reading it.

/// Several forms are tried at each marker, and each may read on to the end before it fails. This
/// allowance keeps the total linear, and no well-formed answer comes near it.
const WORK_PER_BYTE: usize = 64;
const LEAST_WORK: usize = 4096;

pub(crate) struct Cursor<'t> {
    text: &'t str,
    /// Setting it to an earlier value backtracks.
    pub at: usize,
    /// Whether a match failed only because the text ended.
    pub ran_out: bool,
    work_left: usize,
}

impl<'t> Cursor<'t> {
    pub fn new(text: &'t str) -> Self {
        Self {
            text,
            at: 0,
            ran_out: false,
            work_left: text.len().saturating_mul(WORK_PER_BYTE).max(LEAST_WORK),
        }
    }

    /// Nothing can be read once the allowance is spent.
    pub fn rest(&self) -> &'t str {
        match self.is_spent() {
            true => "",
            false => &self.text[self.at..],
        }
    }

    pub fn since(&self, start: usize) -> &'t str {
        &self.text[start..self.at]
    }

    pub fn is_spent(&self) -> bool {
        self.work_left == 0
    }

    pub fn advance(&mut self, len: usize) -> &'t str {
        self.work_left = self.work_left.saturating_sub(len);
        self.at += len;
        self.since(self.at - len)
    }

    pub fn next_char(&mut self) -> Option<char> {
        let next = self.rest().chars().next()?;
        self.advance(next.len_utf8());
        Some(next)
    }

    pub fn take_while(&mut self, mut accepts: impl FnMut(char) -> bool) -> &'t str {
        let rest = self.rest();
        self.advance(rest.find(|it| !accepts(it)).unwrap_or(rest.len()))
    }

    /// The text up to `delimiter`, which is passed too.
    pub fn take_until(&mut self, delimiter: &str) -> Option<&'t str> {
        let rest = self.rest();
        let end = rest.find(delimiter);
        self.advance(end.map_or(rest.len(), |end| end + delimiter.len()));
        Some(&rest[..end?])
    }

    pub fn skip_blank(&mut self) {
        self.take_while(char::is_whitespace);
    }

    /// Whether only white space is left.
    pub fn is_done(&mut self) -> bool {
        self.peek(|cursor| {
            cursor.skip_blank();
            cursor.at == cursor.text.len()
        })
    }

    /// Passes `expected` if it comes next. White space counts on neither side.
    pub fn eat(&mut self, expected: &str) -> bool {
        let matched = self.attempt(|cursor| {
            for wanted in expected.chars().filter(|it| !it.is_whitespace()) {
                cursor.skip_blank();
                cursor.ran_out |= cursor.at == cursor.text.len();
                cursor.next_char().filter(|&found| found == wanted)?;
            }
            Some(())
        });
        matched.is_some()
    }

    pub fn expect(&mut self, expected: &str) -> Option<()> {
        self.eat(expected).then_some(())
    }

    /// Passes `expected` if exactly that comes next.
    pub fn eat_exactly(&mut self, expected: &str) -> bool {
        let is_next = self.rest().starts_with(expected);
        self.advance(if is_next { expected.len() } else { 0 });
        is_next
    }

    /// Runs `read`, and goes back if it fails.
    pub fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.at;
        let outcome = read(self);
        if outcome.is_none() {
            self.at = start;
        }
        outcome
    }

    /// Runs `read`, and goes back.
    pub fn peek<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.at;
        let outcome = read(self);
        self.at = start;
        outcome
    }
}
