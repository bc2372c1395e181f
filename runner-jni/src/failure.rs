//! An error as Kotlin gets it.

use std::any::Any;

use ptero_runner_llama::{Error, ErrorKind, Explain, Problem};
use serde_json::{Value, json};

pub enum Failure {
    Error(ErrorKind, Problem),
    /// The object has been freed.
    Closed,
}

impl Failure {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self::Error(kind, Problem::new(message.to_string()))
    }

    pub fn explained(kind: ErrorKind, error: impl Explain) -> Self {
        Self::Error(kind, error.problem())
    }

    pub fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let cause = owned.or(panic.downcast_ref().copied()).unwrap_or("a panic");
        Self::new(
            ErrorKind::Other,
            format!("this is a bug in ptero, so please report it: {cause}"),
        )
    }

    pub fn into_json(self) -> Value {
        match self {
            Self::Error(kind, problem) => {
                json!({"error": kind, "message": problem.to_string(), "fix": problem.fix.as_deref()})
            }
            Self::Closed => json!({"error": "closed", "message": ""}),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            // An app chooses its twin itself.
            Error::TryTwin { cause, .. } => (*cause).into(),
            error => Self::Error(error.kind(), error.problem()),
        }
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(ErrorKind::Option, error)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Self::new(ErrorKind::Other, error)
    }
}
