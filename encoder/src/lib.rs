//! Text encoders as networks for `ptero-pipeline`: embedding models and rerankers.
//!
//! A [`Body`] gives a row for each token, and [`Bert`] is one. [`TextEncoder`] is the kind of network
//! that takes a body through the pipeline. Pooling and whatever follows it are left to the runner.

mod bert;
mod body;
mod check;
mod inputs;
mod kind;
pub mod layers;
mod lengths;
mod model;
mod table;

pub use bert::Bert;
pub use body::Body;
pub use inputs::Texts;
pub use kind::TextEncoder;
pub use lengths::Lengths;
pub use model::{Model, describe};
