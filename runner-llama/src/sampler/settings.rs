//! The sampler's settings.

use serde::{Deserialize, Serialize};

use crate::Error;

/// How to pick tokens. The default is greedy.
///
/// The steps apply in the order of `transformers`: the penalties, temperature, top-k, top-p, min-p.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits. Zero always takes the best token.
    pub temperature: f32,
    /// Keeps only this many of the best tokens. Zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens that hold this share of the probability. One keeps all.
    pub top_p: f32,
    /// Keeps the tokens that have at least this share of the best one's probability. Zero keeps all.
    pub min_p: f32,
    /// Divides the positive logit, and multiplies the negative one, of each token that is in the
    /// prompt or the answer, as in `transformers`. One changes nothing.
    pub repetition_penalty: f32,
    /// Is taken once from the logit of each token that is in the answer, as in OpenAI's interface.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each time that it is in the answer.
    pub frequency_penalty: f32,
    /// Makes an answer that repeats itself more likely to end. The stop tokens' logits rise by this
    /// much for each token that repeats an earlier run of four, and fall by twice as much, down to
    /// their own value, for each token that does not. It also cuts tables and lists short.
    pub loop_penalty: f32,
    /// Makes the draws repeatable. Without it, each sampler draws differently.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::GREEDY
    }
}

impl Sampling {
    const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        loop_penalty: 0.0,
        seed: None,
    };

    pub(crate) fn check(&self) -> Result<(), Error> {
        let require = |name: &str, value: f32, holds: bool, range: &str| {
            let refusal = || Error::Setting(format!("{name} must be {range}, not {value}"));
            (holds && value.is_finite())
                .then_some(())
                .ok_or_else(refusal)
        };
        let Self {
            temperature,
            top_p,
            min_p,
            repetition_penalty: repetition,
            ..
        } = *self;
        require(
            "the temperature",
            temperature,
            temperature >= 0.0,
            "0 or more",
        )?;
        require(
            "top-p",
            top_p,
            top_p > 0.0 && top_p <= 1.0,
            "above 0 and at most 1",
        )?;
        require("min-p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
        require(
            "the repetition penalty",
            repetition,
            repetition > 0.0,
            "above 0",
        )?;
        let loops = self.loop_penalty;
        require(
            "the loop penalty",
            loops,
            (0.0..=2.0).contains(&loops),
            "from 0 to 2",
        )?;
        for (name, penalty) in [
            ("the presence penalty", self.presence_penalty),
            ("the frequency penalty", self.frequency_penalty),
        ] {
            require(name, penalty, penalty.abs() <= 2.0, "from -2 to 2")?;
        }
        Ok(())
    }

    pub(super) fn penalizes(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
            || self.loop_penalty != 0.0
    }
}
