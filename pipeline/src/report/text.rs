//! The parts of a report that only a network which writes text has.

use serde::{Deserialize, Serialize};

use super::Report;

/// The keys that other networks' reports leave out.
pub(super) const KEYS: [&str; 21] = [
    "mode",
    "context",
    "contexts",
    "prefill",
    "kl",
    "top1",
    "perplexity",
    "float_perplexity",
    "tokens",
    "kl_by_position",
    "max_kl",
    "emulator_kl",
    "emulator_top1",
    "emulator_float_kl",
    "emulator_tokens",
    "max_emulator_kl",
    "samples",
    "sample_prompt",
    "sample",
    "float_sample",
    "estimated_speed",
];

/// The greedy answers to one prompt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampleReport {
    /// The user's message.
    pub prompt: String,
    /// The quantized model's answer.
    pub answer: String,
    /// Whether the export stopped it before the model did.
    pub is_cut: bool,
    /// The float model's answer.
    pub float_answer: String,
    /// Whether the export stopped that one.
    pub float_is_cut: bool,
    /// Whether the quantized model repeats itself much more than the float model does.
    pub loops: bool,
}

impl Report {
    /// Adds both models' answers to a prompt. The first are also those that the summary shows.
    pub fn add_sample(&mut self, sample: SampleReport) {
        if self.samples.is_empty() {
            self.sample_prompt.clone_from(&sample.prompt);
            self.sample.clone_from(&sample.answer);
            self.float_sample.clone_from(&sample.float_answer);
        }
        self.samples.push(sample);
    }

    /// The kinds of text with their KL, the worst first.
    pub(crate) fn texts_by_kl(&self) -> Vec<(&str, f64)> {
        let kinds = self.kl_by_text.iter();
        let mut kinds = Vec::from_iter(kinds.map(|(name, &kl)| (name.as_str(), kl)));
        kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
        kinds
    }

    /// The KL of the range of positions or kind of text that is furthest from the float model.
    pub(super) fn worst_kl(&self) -> f64 {
        let ranges = self.kl_by_position.values();
        let all = ranges.chain(self.kl_by_text.values()).copied();
        all.reduce(f64::max).unwrap_or(self.kl)
    }

    /// What the twin and the emulator lose, each with its label.
    pub(super) fn kl_facts(&self) -> Vec<(&'static str, String)> {
        let Self { kl, tokens, .. } = self;
        let top1 = 100.0 * self.top1;
        let fact = format!(
            "KL {kl:.4} from the float model, top-1 {top1:.1}%, on {tokens} held-out tokens"
        );
        let mut facts = vec![(self.measured_form(), fact)];
        let ranges = self.kl_by_position.iter();
        let ranges = Vec::from_iter(ranges.map(|(start, kl)| format!("{kl:.4} from {start}")));
        if !ranges.is_empty() {
            facts.push(("position", format!("KL {}", ranges.join(", "))));
        }
        if let Some((name, kl)) = self.texts_by_kl().first() {
            let kinds = self.kl_by_text.len();
            let own = self.kl_by_text.get("supplied");
            let own = own.map_or_else(String::new, |kl| format!("; {kl:.4} on yours"));
            let fact = format!("KL {kl:.4} on {name}, the worst of {kinds} kinds{own}");
            facts.push(("text", fact));
        }
        if let (Some(kl), Some(top1), Some(float_kl)) =
            (self.emulator_kl, self.emulator_top1, self.emulator_float_kl)
        {
            let top1 = 100.0 * top1;
            let tokens = self.emulator_tokens;
            let fact = format!(
                "KL {kl:.4} from the twin, top-1 {top1:.1}%, KL {float_kl:.4} from the float model, on {tokens} tokens"
            );
            facts.push(("emulator", fact));
        }
        facts
    }
}
