//! How a command ends.

use std::fmt::{self, Display};
use std::process::ExitCode;

use super::{console, explained};
use crate::{Error, Severity};

/// Why a command ends early, with its exit status.
#[derive(Debug)]
#[non_exhaustive]
pub enum Failure {
    /// The status, and what to tell the user.
    Message(u8, String),
    /// There is nothing to add, or nobody left to read it.
    Quiet(u8),
}

impl Failure {
    /// The work failed: status 1.
    pub fn failed(message: impl Display) -> Self {
        Self::Message(1, message.to_string())
    }

    /// The command line is wrong: status 2.
    pub fn usage(message: impl Display) -> Self {
        Self::Message(2, message.to_string())
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Message(_, message) => f.write_str(message),
            Self::Quiet(status) => write!(f, "ended with status {status}"),
        }
    }
}

impl std::error::Error for Failure {}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Setting(message) => Self::usage(message),
            other => Self::failed(explained(&other)),
        }
    }
}

/// Prints a command's failure, if it has one to tell, and gives the status to exit with.
pub fn conclude(outcome: Result<(), Failure>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Quiet(status)) => status.into(),
        Err(Failure::Message(status, message)) => {
            console::labelled(Severity::Error, message);
            status.into()
        }
    }
}
