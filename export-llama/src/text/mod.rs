//! The text that is compiled in, and checks on the user's own.

mod builtin;
mod special;

pub use builtin::{builtin_prompts, builtin_samples, held_out_samples};
pub use special::special_token_lookalikes;
