//! Text files as people save them, and the text that calibration runs on.

mod builtin;
mod encoding;
mod error;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod samples;
mod shapes;
mod source;
mod special;
mod stream;
mod table;

pub use builtin::{builtin_prompts, builtin_samples, held_out_samples};
pub use encoding::read_text;
pub(crate) use encoding::read_text_up_to;
pub use error::Error;
pub use samples::{Sample, read_samples};
pub(crate) use shapes::{Chat, Record};
pub use source::check_source;
pub(crate) use source::{Purpose, Source, bytes_for};
pub use special::special_token_lookalikes;
