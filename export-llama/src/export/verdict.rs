//! Judges the twin against the float model, on text that calibration did not see.

use std::path::Path;

use ptero_backend_cpu::CpuBackend;
use ptero_runner_llama::Decoder;
use ptero_runtime::Program;

use super::Export;
use crate::divergence::{Tally, argmax};
use crate::float_model::Head;
use crate::window::{self, Window};
use crate::{Error, Evaluation, FloatModel, eval, text};

pub(super) const QUESTION: &str = "What is the capital of France?";
const ANSWER_TOKENS: usize = 32;

/// How the quantized model compares with the float one.
pub(super) struct Verdict {
    pub evaluation: Evaluation,
    pub answer: String,
    pub float_answer: String,
}

/// A short text with the logits that the emulator's are held against, one row for each token.
pub(super) struct Probe {
    pub tokens: Vec<u32>,
    pub float: Vec<Vec<f32>>,
    /// Empty if there is no twin.
    pub twin: Vec<Vec<f32>>,
}

impl Export<'_> {
    /// Also gives a probe of up to `probe_tokens`.
    pub(super) fn judge_twin(
        &self,
        twin: &Path,
        probe_tokens: usize,
    ) -> Result<(Verdict, Probe), Error> {
        let backend = CpuBackend::new(Default::default()).map_err(ptero_exir::Error::external)?;
        let mut twin = Decoder::load(&Program::open(twin)?, &[&backend])?;
        let windows = self.held_out_windows(512, self.size.affordable(1e12, 1024, 2048))?;
        let float = FloatModel::new(&self.checkpoint);
        let (states, head) = (float.states(&windows)?, float.head()?);

        let first = &windows[0].texts[0];
        let tokens = first[..first.len().min(probe_tokens)].to_vec();
        let mut probe = Probe {
            float: head.rows(&states[0], 0).take(tokens.len()).collect(),
            twin: Vec::new(),
            tokens,
        };
        let mut tally = Tally::default();
        for (index, (window, states)) in windows.iter().zip(&states).enumerate() {
            self.journal
                .progress(0.4 + 0.4 * index as f64 / windows.len() as f64);
            eval::compare(&mut twin, window, &head, states, &mut tally, |logits| {
                if probe.twin.len() < probe.tokens.len() {
                    probe.twin.push(logits.to_vec());
                }
            })?;
        }

        let (question, room) = self.question()?;
        let answer = self.greedy(&mut twin, &question, room)?;
        let float_answer = self.float_answer(&float, &head, |text, room| {
            self.greedy(&mut twin, text, room)
        })?;
        let verdict = Verdict {
            evaluation: tally.evaluation(),
            answer: self.language.tokenizer.decode(&answer),
            float_answer: self.language.tokenizer.decode(&float_answer),
        };
        Ok((verdict, probe))
    }

    /// For a model with no twin: the question with the float model's answer, for the emulator to
    /// run. Also gives the position of the answer's first token.
    pub(super) fn probe_from_question(&self) -> Result<(Probe, usize), Error> {
        let float = FloatModel::new(&self.checkpoint);
        let head = float.head()?;
        let mut tokens = self.question()?.0;
        let start = tokens.len();
        tokens.extend(self.float_answer(&float, &head, |_, _| Ok(Vec::new()))?);
        let states = float.states(&[Window::of(&tokens)])?.remove(0);
        let float = head.rows(&states, 0).collect();
        Ok((
            Probe {
                tokens,
                float,
                twin: Vec::new(),
            },
            start,
        ))
    }

    /// The verdict from the emulator's logits for [`probe_from_question`](Self::probe_from_question).
    /// Its answer is known up to the first token in which it leaves the float model's.
    pub(super) fn judge_rows(&self, probe: &Probe, start: usize, rows: &[Vec<f32>]) -> Verdict {
        let picks = rows[start - 1..].iter().map(|row| argmax(row) as u32);
        let mut answer = Vec::new();
        self.follow(picks, &probe.tokens[start..], &mut answer);
        Verdict {
            evaluation: compare(&probe.tokens, &probe.float, rows),
            answer: self.language.tokenizer.decode(&answer),
            float_answer: self.language.tokenizer.decode(&probe.tokens[start..]),
        }
    }

    /// Windows of up to `longest` tokens, with about `tokens` in all. There is at least one.
    pub(super) fn held_out_windows(
        &self,
        longest: usize,
        tokens: usize,
    ) -> Result<Vec<Window>, Error> {
        let texts = text::held_out_samples();
        let texts = texts
            .iter()
            .map(|sample| self.language.encode(sample))
            .collect::<Result<Vec<_>, _>>()?;
        let length = longest
            .min(self.lengths.context)
            .min(texts.iter().map(Vec::len).sum());
        if length == 0 {
            return Err(Error::Mismatch(
                "the tokenizer gives no tokens for ordinary text".into(),
            ));
        }
        let texts = texts.iter().map(Vec::as_slice);
        Ok(window::pack(
            texts,
            length,
            tokens.div_ceil(length),
            self.language.bos_id,
        ))
    }

    /// The question's tokens, cut to half the context, and the room for an answer.
    fn question(&self) -> Result<(Vec<u32>, usize), Error> {
        let mut ids = self.language.ask(QUESTION)?;
        ids.drain(..ids.len().saturating_sub(self.lengths.context / 2));
        if ids.is_empty() {
            return Err(ptero_runner_llama::Error::EmptyPrompt.into());
        }
        let room = ANSWER_TOKENS.min(self.lengths.context - ids.len());
        Ok((ids, room))
    }

    fn greedy(&self, twin: &mut Decoder, text: &[u32], room: usize) -> Result<Vec<u32>, Error> {
        twin.reset();
        let (mut answer, mut next) = (Vec::new(), twin.feed(text)?.argmax());
        while answer.len() < room && !self.language.stop_ids.contains(&next) {
            answer.push(next);
            next = twin.feed(&[next])?.argmax();
        }
        Ok(answer)
    }

    /// The float model's greedy answer. A pass over its weights is slow, so each checks a whole
    /// `draft` and keeps it up to the first token that it would not have picked.
    fn float_answer(
        &self,
        float: &FloatModel,
        head: &Head,
        mut draft: impl FnMut(&[u32], usize) -> Result<Vec<u32>, Error>,
    ) -> Result<Vec<u32>, Error> {
        let (mut text, room) = self.question()?;
        let (start, end) = (text.len(), text.len() + room);
        for _ in 0..self.size.affordable(4e9, 3, room) {
            let guess = draft(&text, end - text.len() - 1)?;
            let states = float
                .states(&[Window::of(&[&text[..], &guess].concat())])?
                .remove(0);
            let picks = head
                .rows(&states, text.len() - 1)
                .map(|row| argmax(&row) as u32);
            if self.follow(picks, &guess, &mut text) || text.len() == end {
                break;
            }
        }
        Ok(text.split_off(start))
    }

    /// Appends the picks up to the first that leaves `guess`, and says whether a stop token came.
    fn follow(&self, picks: impl Iterator<Item = u32>, guess: &[u32], text: &mut Vec<u32>) -> bool {
        for (index, pick) in picks.enumerate() {
            if self.language.stop_ids.contains(&pick) {
                return true;
            }
            text.push(pick);
            if guess.get(index) != Some(&pick) {
                break;
            }
        }
        false
    }
}

pub(super) fn compare(
    tokens: &[u32],
    reference: &[Vec<f32>],
    candidate: &[Vec<f32>],
) -> Evaluation {
    let mut tally = Tally::default();
    for (index, (expected, actual)) in reference.iter().zip(candidate).enumerate() {
        tally.add(expected, actual, tokens.get(index + 1).copied());
    }
    tally.evaluation()
}
