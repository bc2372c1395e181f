//! Text files as people save them, and the text that calibration runs on.

mod encoding;
mod error;

pub use encoding::read_text;
pub(crate) use encoding::read_text_up_to;
pub use error::Error;
