//! The defaults of an answer that a model's makers state.

use ptero_runner_llama::GenerationConfig;

use ptero_checkpoint::ModelSource;

/// Gives `None` if they state none. Each key that is not honoured draws a note.
pub(crate) fn stated_by(source: &ModelSource, notes: &mut Vec<String>) -> Option<GenerationConfig> {
    let (stated, unused) =
        GenerationConfig::from_checkpoint(source.generation_config(), source.config_json());
    notes.extend(unused);
    Some(stated).filter(|it| *it != GenerationConfig::default())
}
