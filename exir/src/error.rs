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
    /// A graph was run with too few or too many inputs.
    #[error("`{graph}` takes {expected} inputs, and got {given}")]
    InputCount {
        /// The graph.
        graph: String,
        /// How many it takes.
        expected: usize,
        /// How many it got.
        given: usize,
    },
    /// A graph was run with an input of the wrong type.
    #[error("input `{name}` must be {expected}, and is {given}")]
    InputType {
        /// The input.
        name: String,
        /// Its declared type.
        expected: TensorType,
        /// The type of the value.
        given: TensorType,
    },
    /// A gather was given an index outside its table.
    #[error("node `{name}`: index {index} is outside a table of {rows} rows")]
    IndexOutOfRange {
        /// The node.
        name: String,
        /// The index.
        index: i32,
        /// The table's length.
        rows: usize,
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
