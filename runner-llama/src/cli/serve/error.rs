//! Errors in OpenAI's shape.

use std::fmt::Display;

use hyper::StatusCode;
use ptero_runtime::schema::Error as ProgramError;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, ErrorKind, Explain};

/// The code of an answer from a file that was overwritten after it was loaded.
pub(super) const MODEL_CHANGED: &str = "model_changed";
const TOO_LONG: &str = "context_length_exceeded";

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ApiError {
    status: u16,
    pub message: String,
    pub param: Option<String>,
    pub code: Option<String>,
    /// The part of the message that says what to do.
    fix: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self {
            status: status.as_u16(),
            message: message.to_string(),
            param: None,
            code: None,
            fix: None,
        }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn field(name: &str, problem: impl Display) -> Self {
        Self {
            param: Some(name.into()),
            ..Self::invalid(format!("cannot use `{name}`: {problem}"))
        }
    }

    pub fn overflow(tokens: usize, context: usize, tool_tokens: usize) -> Self {
        let fix = match tool_tokens {
            0 => "Shorten the prompt".into(),
            _ => format!(
                "The tools take {tool_tokens} of the prompt's tokens. Send fewer tools, shorten the messages"
            ),
        };
        let start = too_long(tokens, context);
        let message = format!("{start} {fix}, or export the model with a longer --context");
        Self::invalid(message).code(TOO_LONG)
    }

    /// The same error about a field that the client knows by another name.
    pub fn renamed(mut self, name: &str) -> Self {
        if let Some(old) = self.param.replace(name.into()) {
            self.message = self
                .message
                .replacen(&format!("`{old}`"), &format!("`{name}`"), 1);
        }
        self
    }

    pub fn code(mut self, code: &str) -> Self {
        self.code = Some(code.into());
        self
    }

    pub fn status(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status() {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {
            "message": self.message,
            "type": kind,
            "param": self.param,
            "code": self.code,
            "fix": self.fix,
        }})
    }
}

/// Clients such as LiteLLM and LangChain know an overflow by these words.
fn too_long(tokens: usize, context: usize) -> String {
    format!(
        "prompt is too long: {tokens} tokens > {context} maximum. \
         This model's maximum context length is {context} tokens."
    )
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let fix = error.problem().fix.map(|fix| fix.to_string());
        let converted = match &error {
            Error::Field { name, .. } => Self {
                param: Some(name.clone()),
                ..Self::invalid(&error)
            },
            Error::Option { name, .. } => Self {
                param: Some((*name).into()),
                ..Self::invalid(&error)
            },
            Error::TextTooLong { .. } => Self::invalid(error).code(TOO_LONG),
            Error::PictureDoesNotFit {
                tokens, context, ..
            } => {
                let start = too_long(*tokens, *context);
                Self::invalid(format!("{start} In detail: {error}")).code(TOO_LONG)
            }
            Error::ContextExceeded { tokens, context } => Self::overflow(*tokens, *context, 0),
            Error::Runtime(ptero_runtime::Error::Program(ProgramError::Changed { .. })) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error).code(MODEL_CHANGED)
            }
            Error::Runtime(ptero_runtime::Error::Backend { cause, .. })
                if matches!(
                    cause.downcast_ref(),
                    Some(ptero_backend_qnn::Error::NpuLost(_))
                ) =>
            {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, error).code("npu_restarting")
            }
            _ if error.kind() == ErrorKind::Device => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
            _ => Self::invalid(error),
        };
        Self { fix, ..converted }
    }
}
