//! Error messages that carry their fix, and the options that they name, as data.
//!
//! Every error of ptero's crates gives a [`Problem`]: a cause, and what to do about it. A library
//! does not know how its caller spells an option, so a [`Text`] remembers where it names one.
//!
//! ```
//! use ptero_problem::{Problem, option, text};
//!
//! let tokens = 5000;
//! let problem = Problem::new(text!["the prompt has {tokens} tokens"])
//!     .with_fix(text!["raise ", option("context")]);
//! assert_eq!(problem.to_string(), "the prompt has 5000 tokens; raise the option `context`");
//!
//! let fix = problem.fix.unwrap();
//! assert_eq!(fix.spell(|name, _value| format!("--{name}")), "raise --context");
//! ```

mod text;

use std::fmt;

pub use text::{Text, option, option_set};

/// What went wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// What went wrong.
    pub cause: Text,
    /// What to do, as a command in lower case, if anything is known to help.
    pub fix: Option<Text>,
}

/// An error that tells its cause from its fix. Its `Display` shows both.
pub trait Explain {
    /// The cause and the fix.
    fn problem(&self) -> Problem;
}

impl Problem {
    /// A problem with no known fix.
    pub fn new(cause: impl Into<Text>) -> Self {
        Self {
            cause: cause.into(),
            fix: None,
        }
    }

    /// Sets the fix.
    pub fn with_fix(mut self, fix: impl Into<Text>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// Puts where it happened, such as a file's path, before the cause.
    pub fn within(self, place: impl fmt::Display) -> Self {
        self.after(text!["{place}: "])
    }

    /// Puts `words` before the cause.
    pub fn after(mut self, words: impl Into<Text>) -> Self {
        self.cause = text![words, self.cause];
        self
    }

    /// The whole message: the cause, then the fix.
    pub fn message(&self) -> Text {
        match &self.fix {
            None => self.cause.clone(),
            // A cause of several lines may end in another program's log.
            Some(fix) if self.cause.contains('\n') => text![&self.cause, "\nTo fix it, ", fix],
            Some(fix) => text![&self.cause, "; ", fix],
        }
    }
}

impl Explain for Problem {
    fn problem(&self) -> Problem {
        self.clone()
    }
}

impl<T: Into<Text>> From<T> for Problem {
    fn from(cause: T) -> Self {
        Self::new(cause)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())
    }
}

impl std::error::Error for Problem {}

/// Makes a [`Problem`] from the parts of its cause and, after a semicolon, of its fix. The parts
/// are those of [`text!`].
///
/// ```
/// use ptero_problem::{option, problem};
///
/// let name = "SM1";
/// let problem = problem!("there is no chip {name}"; "give ", option("soc"), " another");
/// assert_eq!(&*problem.cause, "there is no chip SM1");
/// ```
#[macro_export]
macro_rules! problem {
    ($($cause:expr),+ $(,)?) => {
        $crate::Problem::new($crate::text![$($cause),+])
    };
    ($($cause:expr),+; $($fix:expr),+ $(,)?) => {
        $crate::Problem::new($crate::text![$($cause),+]).with_fix($crate::text![$($fix),+])
    };
}
