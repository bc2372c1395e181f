//! The frequencies of the rotary position embedding.

use std::f32::consts::TAU;

/// The rotary position embedding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// The base of the frequencies.
    pub theta: f32,
    /// How the frequencies are stretched for long contexts.
    pub scaling: RopeScaling,
}

/// How RoPE's frequencies are stretched for long contexts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum RopeScaling {
    /// They are not.
    None,
    /// All are divided alike.
    Linear {
        /// The divisor.
        factor: f32,
    },
    /// The fastest are divided alike, and the other pairs do not turn.
    Proportional {
        /// The share of the pairs that turn.
        share: f64,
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
    /// As in Llama 3, but blended by the index of the frequency, and with larger scores.
    #[non_exhaustive]
    Yarn {
        /// The divisor.
        factor: f32,
        /// A frequency with fewer turns than this in the original context is slow.
        beta_slow: f32,
        /// A frequency with more turns than this in the original context is fast.
        beta_fast: f32,
        /// Whether the blend starts and ends at whole indices.
        truncate: bool,
        /// The context length before it was extended.
        original_positions: usize,
        /// The factor on the cosines and sines.
        attention_factor: f32,
    },
    /// Each has a divisor of its own, from one of two sets.
    #[non_exhaustive]
    LongRope {
        /// The divisors for a text within the original context.
        short_factors: Vec<f32>,
        /// The divisors for a longer text.
        long_factors: Vec<f32>,
        /// The context length before it was extended.
        original_positions: usize,
        /// The factor on the cosines and sines.
        attention_factor: f32,
    },
}

impl Rope {
    /// The `rotary_dim / 2` angles for each step in position, in a text of `length` tokens.
    ///
    /// The arithmetic is in `f32` and in the order of `transformers`: at far positions, more
    /// precise frequencies would give other angles than the model's own.
    pub(super) fn frequencies(&self, rotary_dim: usize, length: usize) -> Vec<f32> {
        let frequency = |pair| self.frequency(pair, rotary_dim, length);
        (0..rotary_dim / 2).map(frequency).collect()
    }

    /// The positions for each radian that a pair turns, before any scaling.
    fn period(&self, pair: usize, rotary_dim: usize) -> f32 {
        self.theta.powf((2 * pair) as f32 / rotary_dim as f32)
    }

    /// The factor on the cosines and sines.
    pub fn attention_factor(&self) -> f32 {
        match self.scaling {
            RopeScaling::None
            | RopeScaling::Linear { .. }
            | RopeScaling::Proportional { .. }
            | RopeScaling::Llama3 { .. } => 1.0,
            RopeScaling::Yarn {
                attention_factor, ..
            }
            | RopeScaling::LongRope {
                attention_factor, ..
            } => attention_factor,
        }
    }

    pub(super) fn check(&self, rotary_dim: usize) -> Result<(), String> {
        let in_range = |what: &str, value: f32| match value {
            1e-3..=1e12 => Ok(()),
            _ => Err(format!(
                "RoPE's {what} is {value}, but must be from 0.001 to 1e12"
            )),
        };
        in_range("theta", self.theta)?;
        in_range("attention_factor", self.attention_factor())?;
        match self.scaling {
            RopeScaling::None => Ok(()),
            RopeScaling::LongRope {
                ref short_factors,
                ref long_factors,
                ..
            } => {
                let pairs = rotary_dim / 2;
                let fit = |factors: &[f32]| {
                    factors.len() == pairs && factors.iter().all(|it| (1e-3..=1e6).contains(it))
                };
                if !(fit(short_factors) && fit(long_factors)) {
                    return Err(format!(
                        "LongRoPE needs {pairs} short factors and as many long ones, each from 0.001 to 1e6"
                    ));
                }
                Ok(())
            }
            RopeScaling::Yarn {
                factor,
                beta_slow,
                beta_fast,
                ..
            } => {
                in_range("factor", factor)?;
                in_range("beta_slow", beta_slow)?;
                in_range("beta_fast", beta_fast)?;
                in_range("theta less one", self.theta - 1.0)
            }
            RopeScaling::Linear { factor } => in_range("factor", factor),
            RopeScaling::Proportional { share, factor } => match share {
                0.0..=1.0 => in_range("factor", factor),
                _ => Err(format!(
                    "`partial_rotary_factor` is {share}, but must be from 0 to 1"
                )),
            },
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

    fn frequency(&self, pair: usize, rotary_dim: usize, length: usize) -> f32 {
        let period = self.period(pair, rotary_dim);
        let frequency = 1.0 / period;
        match self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::LongRope {
                ref short_factors,
                ref long_factors,
                original_positions,
                ..
            } => {
                let factors = match length > original_positions {
                    true => long_factors,
                    false => short_factors,
                };
                (factors[pair] * period).recip()
            }
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::Proportional { share, factor } => {
                let turning = (share * rotary_dim as f64 / 2.0) as usize;
                if pair < turning {
                    frequency / factor
                } else {
                    0.0
                }
            }
            RopeScaling::Yarn {
                factor,
                beta_slow,
                beta_fast,
                truncate,
                original_positions,
                ..
            } => {
                let pair_with = |turns: f32| {
                    let period = original_positions as f64 / f64::from(turns * TAU);
                    rotary_dim as f64 / 2.0 * period.log(self.theta.into())
                };
                let (mut first, mut last) = (pair_with(beta_fast), pair_with(beta_slow));
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(rotary_dim as f64 - 1.0));
                let width = if first == last { 1e-3 } else { last - first };
                let kept = 1.0 - ((pair as f32 - first as f32) / width as f32).clamp(0.0, 1.0);
                (factor * period).recip() * (1.0 - kept) + frequency * kept
            }
            RopeScaling::Llama3 {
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
