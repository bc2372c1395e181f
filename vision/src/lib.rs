//! The image encoder of a vision-language model, as a network for `ptero-pipeline`.
//!
//! [`Siglip`] builds the network. [`Pictures`] are what it is calibrated and checked on: the user's,
//! and [drawn ones](drawn_picture). [`Vision`] hands both to the pipeline, and gives each picture's
//! rows to whoever exports the decoder.

mod drawn;
mod kind;
mod pictures;
mod siglip;
mod sources;

pub use drawn::drawn_picture;
pub use kind::{Encoded, Vision};
pub use pictures::Pictures;
pub use siglip::Siglip;
pub use sources::Sources;
