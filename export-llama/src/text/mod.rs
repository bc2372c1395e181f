//! The text that is compiled in, and checks on the user's own.

mod builtin;
mod special;

pub use builtin::{
    ScriptText, builtin_prompts, builtin_samples, builtin_scripts, held_out_kinds, held_out_samples,
};
pub use special::special_token_lookalikes;
