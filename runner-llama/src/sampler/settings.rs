//! The sampler's settings, and where their defaults come from.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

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
    /// Ends an answer that keeps repeating itself. This much is added to the stop tokens' logits
    /// for each token that repeats a run of four, and twice as much is taken back for each other.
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

    /// For a model that states no settings. docs/generation.md has the measurements behind them.
    pub(crate) const FALLBACK: Self = Self {
        temperature: 0.3,
        min_p: 0.1,
        presence_penalty: 1.0,
        loop_penalty: 0.15,
        ..Self::GREEDY
    };

    /// The settings in a checkpoint's `generation_config.json`, or `None` if it states none.
    ///
    /// What it leaves out has the default of `transformers`, so top-k is 50. A file that has a
    /// temperature, top-k, top-p or min-p is taken to sample unless `do_sample` is false.
    pub fn from_generation_config(config: &Map<String, Value>) -> Result<Option<Self>, Error> {
        #[derive(Default, PartialEq, Deserialize)]
        struct Stated {
            do_sample: Option<bool>,
            temperature: Option<f32>,
            top_k: Option<i64>,
            top_p: Option<f32>,
            min_p: Option<f32>,
            repetition_penalty: Option<f32>,
            presence_penalty: Option<f32>,
            frequency_penalty: Option<f32>,
        }
        const TRANSFORMERS_TOP_K: i64 = 50;
        let stated = Stated::deserialize(config).map_err(|it| Error::Setting(it.to_string()))?;
        if stated == Stated::default() {
            return Ok(None);
        }
        let mut sampling = Self {
            repetition_penalty: stated.repetition_penalty.unwrap_or(1.0),
            presence_penalty: stated.presence_penalty.unwrap_or(0.0),
            frequency_penalty: stated.frequency_penalty.unwrap_or(0.0),
            ..Self::GREEDY
        };
        let shapes_draws = stated.temperature.or(stated.top_p).or(stated.min_p);
        let shapes_draws = shapes_draws.is_some() || stated.top_k.is_some();
        if stated.do_sample.unwrap_or(shapes_draws) {
            sampling.temperature = stated.temperature.unwrap_or(1.0);
            sampling.top_k =
                usize::try_from(stated.top_k.unwrap_or(TRANSFORMERS_TOP_K)).unwrap_or(0);
            sampling.top_p = stated.top_p.unwrap_or(1.0);
            sampling.min_p = stated.min_p.unwrap_or(0.0);
        }
        sampling.check()?;
        Ok(Some(sampling))
    }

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
