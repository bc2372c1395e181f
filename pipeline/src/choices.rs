//! The enums among the options, which reports hold too.

use serde::{Deserialize, Serialize};

/// What runs the exported file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Backend {
    /// Qualcomm's NPU, with a twin for the CPU beside it
    #[default]
    Qnn,
    /// The CPU alone, which needs no SDK
    Cpu,
}

/// Which methods a decoder has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mode {
    /// One method for the prompt and one for each new token
    #[default]
    Hybrid,
    /// One method, which reads the prompt token by token too
    Kv,
}

/// How much time quantizing may take for a better result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Effort {
    /// A quarter of the text, for a first look
    Quick,
    /// The recipe's amount of text
    #[default]
    Normal,
    /// Nearly three times the text, some of it the model's own
    High,
}

impl Effort {
    /// The calibration data, over the normal amount.
    pub fn factor(self) -> f64 {
        match self {
            Self::Quick => 0.25,
            Self::Normal => 1.0,
            Self::High => 2.75,
        }
    }
}

/// What to aim for, in place of a recipe's bits a weight.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Goal {
    /// The least KL in a program of at most this size.
    FileBytes(u64),
    /// The least KL with at most so many bytes of weights read for each token.
    ReadBytes(u64),
    /// The smallest file with at most this KL on the held-out text. It may quantize three times.
    Kl(f64),
}

impl Goal {
    pub(crate) fn option(self) -> &'static str {
        match self {
            Self::FileBytes(_) => "target_size",
            Self::ReadBytes(_) => "target_read",
            Self::Kl(_) => "target_kl",
        }
    }
}

/// Which twin goes with a file for the NPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TwinFile {
    /// Its own: `X.pte` has `X.cpu.pte`.
    #[default]
    Own,
    /// The one of several chips' files: `X-CHIP.pte` has `X.cpu.pte`, and this export writes it.
    Shared,
    /// The same, and the export for another chip writes it.
    Borrowed,
}
