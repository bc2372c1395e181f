//! The sampling that a model's makers state.

use ptero_runner_llama::Sampling;

use crate::checkpoint::ModelSource;

/// The settings that the runner lacks, each with the value that turns it off.
const LACKING: [(&str, f64); 6] = [
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("typical_p", 1.0),
];

/// Reads `generation_config.json`. The settings that are left out draw a note.
pub(crate) fn stated_by(source: &ModelSource, notes: &mut Vec<String>) -> Option<Sampling> {
    let mut fields = source.generation_config()?.clone();
    fields.retain(|_, value| !value.is_null());
    for (key, off) in LACKING {
        if fields.get(key).is_some_and(|value| *value != off) {
            notes.push(format!("`{key}` in generation_config.json has no effect"));
        }
    }
    Sampling::from_generation_config(&fields).unwrap_or_else(|error| {
        notes.push(format!(
            "the sampling in generation_config.json is left out: {error}"
        ));
        None
    })
}
