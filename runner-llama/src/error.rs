//! The crate's error type.

use std::path::PathBuf;

use crate::{Finding, ManifestError, StateError};

/// Why a model could not be loaded or run. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file is not a readable program.
    #[error("{}", in_file(path, cause))]
    Program {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: ptero_runtime::schema::Error,
    },
    /// The file's manifest cannot be read.
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    /// The program has none of the methods of a language model.
    #[error(
        "this program is no language model: it has no `kv_forward`, `prefill_forward` or \
         `forward`, only [{}]; `inspect` shows what it holds",
        methods.join(", ")
    )]
    NoLanguageModel {
        /// The first few methods that it has.
        methods: Vec<String>,
    },
    /// A method is not called in any known way.
    #[error(
        "method `{method}` is not called like a language model that ptero knows: {problem}; \
         export the model with `ptero export`"
    )]
    Contract {
        /// The method's name.
        method: String,
        /// What does not fit.
        problem: String,
    },
    /// The checks before loading found that the file cannot run here.
    #[error("{}", findings.iter().map(Finding::to_string).collect::<Vec<_>>().join("\n"))]
    CannotRun {
        /// Each reason, with its mend.
        findings: Vec<Finding>,
    },
    /// An NPU file could not be loaded, and it names a twin for the CPU.
    #[error("{cause}\nThe same model runs on the CPU from {}", twin_hint(twin))]
    TryTwin {
        /// Why it could not.
        cause: Box<Error>,
        /// Where the twin should be: beside the file.
        twin: PathBuf,
    },
    /// A method could not be loaded or run.
    #[error(transparent)]
    Runtime(#[from] ptero_runtime::Error),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Tokenizer(#[from] ptero_tokenizer::Error),
    /// There is no memory for the cache or the logits.
    #[error("cannot allocate {bytes} bytes for the model's inputs and outputs: {cause}")]
    Allocation {
        /// The size asked for.
        bytes: u64,
        /// Why not.
        cause: String,
    },
    /// Text was given, and nothing can encode it.
    #[error(
        "the file holds no tokenizer; name the model's with the option `tokenizer`, or give the \
         prompt as token ids"
    )]
    NoTokenizer,
    /// A conversation was given, and nothing can lay it out.
    #[error(
        "the model has no chat template, so it takes no system prompt and holds no conversation; \
         give it a plain prompt to continue, or use the model's instruction-tuned variant"
    )]
    NoChatTemplate,
    /// There is no token to run.
    #[error("the prompt is empty; give it at least one token")]
    EmptyPrompt,
    /// The tokens do not fit the context.
    #[error(
        "the prompt has {tokens} tokens and the file's context holds {context}; shorten the \
         prompt, or export the model with a longer context"
    )]
    ContextExceeded {
        /// The tokens, earlier ones included.
        tokens: usize,
        /// The most that fit.
        context: usize,
    },
    /// A token id is outside the vocabulary.
    #[error("token id {id} is outside the model's vocabulary; ids must be below {vocab}")]
    UnknownToken {
        /// The id.
        id: u32,
        /// The vocabulary's size.
        vocab: usize,
    },
    /// A setting is out of its range.
    #[error("{0}")]
    Setting(String),
    /// A field of some JSON is unknown, or has a value that cannot be used.
    #[error("cannot use `{name}`: {problem}")]
    Field {
        /// The field's name.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A schema or a regular expression is wrong, or asks for what cannot be enforced.
    #[error("cannot hold the answer to this schema or regular expression: {0}")]
    Constraint(String),
    /// A saved state cannot be written or restored.
    #[error("{}: {cause}", path.display())]
    State {
        /// The state's file.
        path: PathBuf,
        /// Why not.
        cause: StateError,
    },
}

fn twin_hint(twin: &std::path::Path) -> String {
    if twin.is_file() {
        twin.display().to_string()
    } else {
        format!("{}, which the export wrote; copy it here", twin.display())
    }
}

fn in_file(path: &std::path::Path, cause: &ptero_runtime::schema::Error) -> String {
    match cause {
        ptero_runtime::schema::Error::Read { .. } => cause.to_string(),
        _ => format!("{}: {cause}", path.display()),
    }
}
