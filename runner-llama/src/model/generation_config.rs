//! What a model's makers state about its answers.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Generation;
use crate::{Sampling, TokenRules};

/// What `transformers` takes for a model that samples and states no top-k.
const DEFAULT_TOP_K: usize = 50;
/// The keys that apply only with `do_sample`, each with the value that changes nothing.
const SAMPLING: [(&str, f64); 4] = [
    ("temperature", 1.0),
    ("top_k", DEFAULT_TOP_K as f64),
    ("top_p", 1.0),
    ("min_p", 0.0),
];
/// The keys of `transformers` that ptero lacks, each with the value that turns it off.
const LACKING: [(&str, Option<f64>); 26] = [
    ("constraints", None),
    ("diversity_penalty", Some(0.0)),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("epsilon_cutoff", Some(0.0)),
    ("eta_cutoff", Some(0.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_decoder_ids", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("length_penalty", Some(1.0)),
    // Old versions wrote their default of 20 into every file.
    ("max_length", Some(20.0)),
    ("max_time", None),
    ("min_length", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("num_beam_groups", Some(1.0)),
    ("num_beams", Some(1.0)),
    ("num_return_sequences", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("token_healing", None),
    ("top_h", None),
    ("typical_p", Some(1.0)),
    ("watermarking_config", None),
];
/// The keys that change no answer, or that are read with the tokenizer.
const ELSEWHERE: [&str; 13] = [
    "attn_implementation",
    "bos_token_id",
    "cache_implementation",
    "do_sample",
    "eos_token_id",
    "low_memory",
    "output_attentions",
    "output_hidden_states",
    "output_scores",
    "pad_token_id",
    "return_dict_in_generate",
    "transformers_version",
    "use_cache",
];

/// The defaults of a model's answers, as `transformers` reads them from its checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// How to pick tokens. It is greedy unless the checkpoint has `do_sample`.
    #[serde(flatten)]
    pub sampling: Sampling,
    /// The tokens that are banned or biased.
    #[serde(flatten)]
    pub rules: TokenRules,
    /// The longest answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_new_tokens: Option<usize>,
    /// The shortest answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_new_tokens: Option<usize>,
    /// The texts that end an answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stop_strings: Vec<String>,
}

impl GenerationConfig {
    /// Reads a checkpoint's `generation_config.json`, or if it has none, its `config.json`.
    ///
    /// The second result has a note for each key that is not honoured.
    pub fn from_checkpoint(
        generation_config: Option<&Map<String, Value>>,
        config: &Map<String, Value>,
    ) -> (Self, Vec<String>) {
        let text_config = config.get("text_config").and_then(Value::as_object);
        let mut fields = Map::new();
        let (file, sources) = match generation_config {
            Some(own) => ("generation_config.json", [None, Some(own)]),
            None => ("config.json", [text_config, Some(config)]),
        };
        let stated = sources.into_iter().flatten().flatten();
        fields.extend(
            stated
                .filter(|it| !it.1.is_null())
                .map(|(key, value)| (key.clone(), value.clone())),
        );

        let mut notes = Vec::new();
        let mut read = Self::default();
        let samples = fields.get("do_sample").is_some_and(|it| it == true);
        if samples {
            read.sampling.temperature = 1.0;
            read.sampling.top_k = DEFAULT_TOP_K;
        }
        for (key, value) in &fields {
            let is = |off: f64| value.as_f64() == Some(off);
            let sampling = SAMPLING.iter().find(|it| it.0 == key);
            let lacking = LACKING.iter().find(|it| it.0 == key);
            let outcome = match (sampling, lacking) {
                (Some(&(_, off)), _) if !samples && is(off) => Ok(()),
                (Some(_), _) if !samples => Err("`do_sample` is not true".into()),
                (_, Some(&(_, off))) if value == false || off.is_some_and(is) => Ok(()),
                (_, Some(_)) => Err("ptero has no such setting".into()),
                _ => match read.set(key, value) {
                    Some(outcome) => outcome,
                    None if generation_config.is_none() || value == false => Ok(()),
                    None if key.starts_with('_') || ELSEWHERE.contains(&key.as_str()) => Ok(()),
                    None => Err("ptero reads no such key".into()),
                },
            };
            if let Err(why) = outcome {
                notes.push(format!("`{key:.60}` in {file} has no effect: {why}"));
            }
        }
        if generation_config.is_some() && Self::from_checkpoint(None, config).0.differs_from(&read)
        {
            let note = "the generation settings in config.json have no effect: as in \
                        transformers, generation_config.json replaces them";
            notes.push(note.into());
        }
        (read, notes)
    }

    fn differs_from(&self, used: &Self) -> bool {
        *self != Self::default() && self != used
    }

    /// Gives `None` for a key that is no setting. A wrong value changes nothing.
    fn set(&mut self, key: &str, value: &Value) -> Option<Result<(), String>> {
        fn read<T: DeserializeOwned>(field: &mut T, value: &Value) -> Result<(), String> {
            *field = T::deserialize(value).map_err(|error| error.to_string())?;
            Ok(())
        }
        let mut changed = self.clone();
        let outcome = match key {
            "temperature" => read(&mut changed.sampling.temperature, value),
            "top_k" if value == -1 => read(&mut changed.sampling.top_k, &0.into()),
            "top_k" => read(&mut changed.sampling.top_k, value),
            "top_p" => read(&mut changed.sampling.top_p, value),
            "min_p" => read(&mut changed.sampling.min_p, value),
            "repetition_penalty" => read(&mut changed.sampling.repetition_penalty, value),
            "max_new_tokens" => read(&mut changed.max_new_tokens, value),
            "min_new_tokens" => read(&mut changed.min_new_tokens, value),
            "stop_strings" if value.is_string() => {
                read(&mut changed.stop_strings, &vec![value.clone()].into())
            }
            "stop_strings" => read(&mut changed.stop_strings, value),
            "suppress_tokens" => read(&mut changed.rules.suppress_tokens, value),
            "begin_suppress_tokens" => read(&mut changed.rules.begin_suppress_tokens, value),
            "bad_words_ids" => read(&mut changed.rules.bad_words_ids, value),
            "sequence_bias" => read(&mut changed.rules.sequence_bias, value),
            _ => return None,
        };
        let check = |()| changed.generation().check().map_err(|it| it.to_string());
        Some(outcome.and_then(check).map(|()| *self = changed))
    }

    pub(super) fn generation(&self) -> Generation {
        Generation {
            sampling: self.sampling,
            rules: self.rules.clone(),
            max_new_tokens: self.max_new_tokens,
            min_new_tokens: self.min_new_tokens.unwrap_or(0),
            stop_strings: self.stop_strings.clone(),
            ..Generation::default()
        }
    }
}
