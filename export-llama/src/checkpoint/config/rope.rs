//! The frequencies of the rotary position embedding.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

/// The rotary position embedding, over the whole of each head.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rope {
    /// The base of the frequencies.
    pub theta: f32,
    /// How the frequencies are stretched for long contexts.
    pub scaling: RopeScaling,
}

/// How RoPE's frequencies are stretched for long contexts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[non_exhaustive]
pub enum RopeScaling {
    /// They are not.
    None,
    /// All are divided alike.
    Linear {
        /// The divisor.
        factor: f32,
    },
    /// Slow ones are divided, fast ones are kept, and those between are blended.
    Llama3 {
        /// The divisor.
        factor: f32,
        /// A frequency with fewer turns than this in the original context is slow.
        low_freq_factor: f32,
        /// A frequency with more turns than this in the original context is fast.
        high_freq_factor: f32,
        /// The context length before it was extended.
        original_positions: usize,
    },
}

impl Rope {
    /// The `head_dim / 2` angles for each step in position.
    ///
    /// The arithmetic is in `f32` and in the order of `transformers`: at far positions, more
    /// precise frequencies would give other angles than the model's own.
    pub fn inverse_frequencies(&self, head_dim: usize) -> Vec<f32> {
        (0..head_dim / 2)
            .map(|pair| 1.0 / self.theta.powf((2 * pair) as f32 / head_dim as f32))
            .map(|frequency| self.scaling.apply(frequency))
            .collect()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let in_range = |what: &str, value: f32| match value {
            1e-3..=1e12 => Ok(()),
            _ => Err(format!(
                "RoPE's {what} is {value}, but must be from 0.001 to 1e12"
            )),
        };
        in_range("theta", self.theta)?;
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::Linear { factor } => in_range("factor", factor),
            RopeScaling::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                ..
            } => {
                in_range("factor", factor)?;
                in_range("low_freq_factor", low_freq_factor)?;
                in_range("high_freq_factor", high_freq_factor)?;
                if high_freq_factor <= low_freq_factor {
                    return Err("RoPE's high_freq_factor must exceed its low_freq_factor".into());
                }
                Ok(())
            }
        }
    }
}

impl RopeScaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions,
            } => {
                // Torch divides a number by a tensor through the tensor's reciprocal.
                let context = original_positions as f32;
                let wavelength = frequency.recip() * TAU;
                if wavelength < context / high_freq_factor {
                    frequency
                } else if wavelength > context / low_freq_factor {
                    frequency / factor
                } else {
                    let turns = wavelength.recip() * context;
                    let kept = (turns - low_freq_factor) / (high_freq_factor - low_freq_factor);
                    (1.0 - kept) * frequency / factor + kept * frequency
                }
            }
        }
    }
}
