//! The report's estimate of speed.

use std::fmt;

use ptero_runner_llama::LengthSpeed;
use serde::{Deserialize, Serialize};

/// How fast a file may run on its chip. No device was timed for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpeedEstimate {
    /// Tokens a second, in the file's shortest length.
    pub decode_tokens_per_s: f64,
    /// Tokens a second, at the end of its longest.
    pub full_context_tokens_per_s: f64,
    /// The time that a prompt of [`prompt_tokens`](Self::prompt_tokens) takes.
    pub first_token_seconds: f64,
    /// The length of that prompt.
    pub prompt_tokens: usize,
    /// The speeds in each length of the file.
    #[serde(default)]
    pub lengths: Vec<LengthSpeed>,
    /// The chip whose published speeds were used.
    pub based_on: String,
    /// The method's largest relative error on published speeds that it was not given.
    pub published_error: f64,
    /// How the figures were made, for people.
    pub method: String,
}

impl fmt::Display for SpeedEstimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "about {:.0} tokens/s ({:.0} with a full context), and {:.2} s to the first token after {}; {}",
            self.decode_tokens_per_s,
            self.full_context_tokens_per_s,
            self.first_token_seconds,
            self.prompt_tokens,
            self.method
        )
    }
}
