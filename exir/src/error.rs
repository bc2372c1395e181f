//! The crate's error type.

use crate::TensorType;

/// Why a graph could not be built, run or lowered.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operator cannot take its inputs, or cannot give the stated type.
    #[error("node `{name}`: {op}({}): {reason}", list(inputs))]
    IllTyped {
        /// The node.
        name: String,
        /// Its operator.
        op: &'static str,
        /// The types of its inputs.
        inputs: Vec<TensorType>,
        /// What is wrong.
        reason: &'static str,
    },
    /// A node's name is taken or malformed.
    #[error(
        "`{name}` cannot name a node: a name is unique, and has only letters, digits, `_` and `.`"
    )]
    BadName {
        /// The name.
        name: String,
    },
    /// A node id from another graph was used.
    #[error("`{name}` reads a node of another graph")]
    ForeignNode {
        /// The reader.
        name: String,
    },
    /// A tensor's data is of the wrong kind, length or range for its type.
    #[error("the data does not fit the type {ty}")]
    DataMismatch {
        /// The type.
        ty: TensorType,
    },
    /// A lazy constant, a backend or a callback failed.
    #[error(transparent)]
    External(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps an error from outside this crate.
    pub fn external(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::External(error.into())
    }
}

fn list(types: &[TensorType]) -> String {
    types
        .iter()
        .map(TensorType::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}
