//! The passes that only suit a language model.

pub(crate) mod first_token;
mod head;

pub use first_token::FirstToken;
pub use head::{Head, split_head};
