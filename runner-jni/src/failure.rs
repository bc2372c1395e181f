//! Sorts errors by the exception that Kotlin throws for them.

use std::any::Any;

use ptero_runner_llama::Error;
use serde_json::{Value, json};

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    File,
    Device,
    Context,
    Option,
    Schema,
    State,
    Closed,
    Other,
}

pub struct Failure {
    kind: Kind,
    message: String,
}

impl Failure {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    pub fn of_panic(panic: &(dyn Any + Send)) -> Self {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let cause = owned.or(panic.downcast_ref().copied()).unwrap_or("a panic");
        Self::new(
            Kind::Other,
            format!("this is a bug in ptero, so please report it: {cause}"),
        )
    }

    /// While a file loads, what a backend refuses is a matter of this device.
    pub fn of_loading(error: Error) -> Self {
        let error = match error {
            Error::TryTwin { cause, .. } => *cause,
            error => error,
        };
        match &error {
            Error::Runtime(_) => Self::new(Kind::Device, error),
            _ => error.into(),
        }
    }

    pub fn into_json(self) -> Value {
        json!({"error": self.kind, "message": self.message})
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Program { .. }
            | Error::Manifest(_)
            | Error::NoLanguageModel { .. }
            | Error::Contract { .. }
            | Error::NoTokenizer
            | Error::NoChatTemplate => Kind::File,
            Error::CannotRun { .. } | Error::Allocation { .. } => Kind::Device,
            Error::ContextExceeded { .. } => Kind::Context,
            Error::EmptyPrompt
            | Error::UnknownToken { .. }
            | Error::Setting(_)
            | Error::Field { .. } => Kind::Option,
            Error::Constraint(_) => Kind::Schema,
            Error::State { .. } => Kind::State,
            _ => Kind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        Self::new(Kind::Option, error)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Self::new(Kind::Other, error)
    }
}
