//! Runs language models from `.pte` files on Qualcomm's NPU or the CPU.
//!
//! [`Model`] takes a file to a streamed answer, and [`Chat`] holds a conversation with one:
//!
//! ```no_run
//! use std::ops::ControlFlow;
//! use ptero_runner_llama::{Generation, Model, Prompt};
//!
//! let mut model = Model::open("model.cpu.pte")?;
//! let question = Prompt::User("What is the capital of France?");
//! model.generate(question, &Generation::default(), |token| {
//!     print!("{}", token.text);
//!     ControlFlow::Continue(())
//! })?;
//! # Ok::<(), ptero_runner_llama::Error>(())
//! ```
//!
//! Below it, a [`Decoder`] turns token ids into [`Logits`] on backends of your choice, and a
//! [`Sampler`] picks the next token:
//!
//! ```
//! use ptero_runner_llama::{Logits, Sampler, Sampling};
//!
//! let mut sampling = Sampling::default();
//! (sampling.temperature, sampling.top_p) = (0.7, 0.9);
//! let token = Sampler::new(sampling)?.sample(Logits::Float(&[0.5, 9.0, -2.0]));
//! assert_eq!(token, 1);
//! # Ok::<(), ptero_runner_llama::Error>(())
//! ```
//!
//! An [`Embedder`] turns texts into vectors, or reranks them.
//! A [`Module`] calls the methods of any file on tensors.
//! [`inspect()`] says what is in a file, and [`doctor()`] whether it can run. The default feature
//! `cli` adds the `ptero-run` binary and the module `cli`; a library user can turn it off.

mod cancel;
mod catalog;
#[cfg(feature = "cli")]
pub mod cli;
mod decoder;
mod doctor;
mod embedder;
mod error;
mod image_encoder;
mod inspect;
mod logits;
mod manifest;
mod model;
mod module;
pub mod npy;
mod pixels;
mod role;
mod sampler;
mod selftest;

pub use cancel::Cancel;
pub use catalog::{Catalog, CatalogError, CatalogFile};
pub use decoder::Decoder;
pub use doctor::{Diagnosis, DoctorOptions, Finding, Severity, doctor};
pub use embedder::{
    DenseActivation, EmbedInput, EmbedOptions, EmbedRequest, Embedder, Embeddings, EncoderBatch,
    EncoderConfig, EncoderHead, EncoderInput, EncoderStep, EncoderTask, Pooling, Progress, Ranked,
    Ranking, Reading, RerankRequest,
};
pub use error::{Error, ErrorKind};
pub use image_encoder::ImageEncoder;
pub use inspect::{
    DelegateInfo, Inspection, LanguageModelInfo, MethodInfo, QnnInfo, XnnpackInfo, inspect,
};
pub use logits::Logits;
pub use manifest::{EstimatedSpeed, LengthSpeed, Manifest, ManifestError, Quality};
pub use model::{
    Answer, BackendKind, Chat, Constraint, Generation, GenerationConfig, LoadOptions, Model,
    Prompt, Request, Speculation, StateError, Stats, Stop, Token, ToolCall, ToolChoice,
    messages_from_json,
};
pub use module::{Module, tensor_from_bytes};
pub use pixels::picture_from_pixels;
pub use ptero_backend_qnn::{Performance, Soc};
pub use ptero_dialect::{Origin as DialectOrigin, Summary as DialectSummary};
pub use ptero_picture::{Error as PictureError, Picture, PixelFormat};
pub use ptero_problem::{Explain, Problem, Text};
pub use ptero_runtime::{OwnedTensor, Profiler};
pub use ptero_tokenizer::{Attachment, ChatConfig, ChatOptions, Message};
pub use role::{MethodRoles, Role, ShortRope, StateKind};
pub use sampler::{Logprobs, Sampler, Sampling, TokenRules};
pub use selftest::{
    Figures, MethodResult, Probe, ProbeCall, Selftest, cosine, has_probe, selftest,
};
