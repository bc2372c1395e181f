//! The report's part about an embedding model or a reranker.

use ptero_runner_llama::{EncoderConfig, EncoderTask};
use serde::{Deserialize, Serialize};

/// What a text encoder takes and gives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EncoderReport {
    /// What the file says of it.
    #[serde(flatten)]
    pub config: EncoderConfig,
    /// The tokens that each method takes, ascending.
    pub lengths: Vec<usize>,
    /// The held-out texts on which the twin was compared.
    pub texts: usize,
    /// For a reranker, the most that the twin's score of one differs from the float model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub score_difference: Option<f64>,
}

impl EncoderReport {
    /// With no text compared yet.
    pub fn new(config: EncoderConfig, lengths: Vec<usize>) -> Self {
        Self {
            config,
            lengths,
            texts: 0,
            score_difference: None,
        }
    }

    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let config = &self.config;
        let result = match config.task {
            EncoderTask::Rerank => "a score for a query and a document".into(),
            EncoderTask::Embed => {
                let length = if config.normalizes() {
                    "of length 1"
                } else {
                    "not normalized"
                };
                format!("embeddings of {} numbers, {length}", config.dimensions())
            }
        };
        let takes = format!(
            "up to {} tokens, in calls of {:?}",
            config.max_tokens, self.lengths
        );
        let mut facts = vec![("takes", takes), ("gives", result)];
        if !config.prompts.is_empty() {
            // Quoted, so that a model cannot send control codes to the terminal.
            facts.push((
                "prompts",
                format!("{:?}", Vec::from_iter(config.prompts.keys())),
            ));
        }
        let differ =
            |most| format!("the twin's differ from the float model's by at most {most:.3}");
        facts.extend(self.score_difference.map(|most| ("scores", differ(most))));
        facts
    }
}
