//! Changes to the logits of single tokens: the bias, and the penalties for repeating.

use super::Sampling;
use super::loops::Loops;

#[derive(Debug, Default)]
pub(super) struct Penalties {
    pub bias: Vec<(u32, f32)>,
    /// Waits here until the first logits tell the vocabulary's size.
    pub prompt: Vec<u32>,
    /// By id: zero for a token that is not in `seen`, or else one more than its count in the answer.
    marks: Vec<u32>,
    seen: Vec<u32>,
    pub stop_ids: Vec<u32>,
    loops: Loops,
}

impl Penalties {
    pub fn apply(&mut self, sampling: &Sampling, logits: &mut [f32]) {
        for &(id, bias) in &self.bias {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit += bias;
            }
        }
        if !sampling.penalizes() {
            return;
        }
        for &id in &self.stop_ids {
            if let Some(logit) = logits.get_mut(id as usize) {
                *logit += self.loops.repeats as f32 * sampling.loop_penalty;
            }
        }
        if self.marks.len() < logits.len() {
            self.marks.resize(logits.len(), 0);
            self.seen.reserve(logits.len());
        }
        for id in std::mem::take(&mut self.prompt) {
            self.see(id);
        }
        for &id in &self.seen {
            let Some(logit) = logits.get_mut(id as usize) else {
                continue;
            };
            if *logit < 0.0 {
                *logit *= sampling.repetition_penalty;
            } else {
                *logit /= sampling.repetition_penalty;
            }
            let count = self.marks[id as usize] - 1;
            if count > 0 {
                *logit -= count as f32 * sampling.frequency_penalty + sampling.presence_penalty;
            }
        }
    }

    /// Records a token of the answer, which was picked from logits that [`Self::apply`] has seen.
    pub fn count(&mut self, id: u32) {
        self.see(id);
        self.marks[id as usize] += 1;
        self.loops.push(id);
    }

    fn see(&mut self, id: u32) {
        if let Some(mark @ 0) = self.marks.get_mut(id as usize) {
            *mark = 1;
            self.seen.push(id);
        }
    }
}
