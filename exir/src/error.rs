//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use crate::{Problem, TensorType};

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
    /// The [verifier](crate::verify) found problems.
    #[error("the graph is not valid:{}", lines(problems))]
    Invalid {
        /// All of them.
        problems: Vec<Problem>,
    },
    /// Some nodes were taken by no backend.
    #[error("no backend takes these nodes:{}", lines(problems))]
    Unsupported {
        /// Each node, with every backend's reason.
        problems: Vec<Problem>,
    },
    /// Methods, cuts and compiled shards do not fit together.
    #[error("cannot lower the program: {reason}")]
    Lowering {
        /// What does not fit.
        reason: String,
    },
    /// The text form could not be read.
    #[error("line {line}: {message}")]
    Parse {
        /// The line, counted from 1.
        line: usize,
        /// What is wrong there.
        message: String,
    },
    /// A file could not be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A stored file is not what was written.
    #[error("{} cannot be used ({reason}); delete it and make it again", path.display())]
    Damaged {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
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

    pub(crate) fn lowering(reason: String) -> Self {
        Self::Lowering { reason }
    }

    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.to_owned(),
            cause,
        }
    }
}

/// The first few problems: one that repeats in every layer would fill the screen.
fn lines(problems: &[Problem]) -> String {
    const SHOWN: usize = 10;
    let mut text: String = problems
        .iter()
        .take(SHOWN)
        .map(|problem| format!("\n  {problem}"))
        .collect();
    if problems.len() > SHOWN {
        text += &format!("\n  and {} more", problems.len() - SHOWN);
    }
    text
}

fn list(types: &[TensorType]) -> String {
    types
        .iter()
        .map(TensorType::to_string)
        .collect::<Vec<_>>()
        .join(", ")
}
