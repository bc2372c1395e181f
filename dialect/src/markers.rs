//! What marks the reasoning and the text in an answer.

use crate::Phase;

/// The markers of an answer's parts other than its calls. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Markers {
    pub(crate) reasoning: Option<Pair>,
    /// What follows the reasoning's closing marker, such as the header of another message.
    pub(crate) joint: String,
    /// What precedes the text.
    pub(crate) text_open: String,
    /// The tags that end a stretch of text.
    pub(crate) closers: Vec<String>,
    /// All that may stand between two parts and belongs to neither. It includes the above.
    pub(crate) fillers: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pair {
    pub open: String,
    pub close: String,
}

impl Markers {
    /// Only `<think>` and `</think>`, for a model that has these tokens and no template.
    pub fn think() -> Self {
        let pair = Pair {
            open: "<think>".into(),
            close: "</think>".into(),
        };
        Self {
            reasoning: Some(pair),
            ..Self::default()
        }
    }

    /// The same, but the reasoning and its markers count as text.
    #[must_use]
    pub fn without_reasoning(mut self) -> Self {
        if let Some(pair) = self.reasoning.take() {
            self.fillers.retain(|it| *it != pair.close);
        }
        self
    }

    /// What the model writes to begin reasoning.
    pub fn reasoning_open(&self) -> Option<&str> {
        self.reasoning.as_ref().map(|it| &*it.open)
    }

    /// Where an answer starts, given the end of its prompt. If the answer `continues` a message,
    /// that end must hold the whole message.
    pub fn phase_after(&self, prompt_end: &str, continues: bool) -> Phase {
        let end = prompt_end.trim_end();
        match &self.reasoning {
            Some(pair) if end.ends_with(&pair.open) => Phase::Reasoning,
            Some(pair) if end.ends_with(&pair.close) && !self.closers.contains(&pair.close) => {
                Phase::Between
            }
            Some(pair) if continues && end.rfind(&pair.open) > end.rfind(&pair.close) => {
                Phase::Reasoning
            }
            _ if continues => Phase::Text,
            _ => Phase::Opening,
        }
    }
}
