//! Greedy answers of the twin and of the float model, for a person to compare.

use std::collections::HashSet;

use ptero_pipeline::{Log, Report, SampleReport};
use ptero_runner_llama::{Decoder, Logits};

use super::cases::hold;
use crate::error::Error;
use crate::float::{Draft, DraftChecker, FloatModel};
use crate::language::Language;
use crate::model::Model;

/// Each prompt, with the most tokens of its answer.
const PROMPTS: [(&str, usize); 4] = [
    ("What is the capital of France?", 32),
    (
        "Summarize in one sentence: The ferry to the island will not sail on Monday, because a storm \
         damaged the pier. Repairs should take two days. Tickets stay valid, and a small boat will \
         carry medicine and mail.",
        128,
    ),
    (
        "Write a short Python function that counts the vowels in a string.",
        128,
    ),
    (
        "Responde en español, en dos frases: ¿por qué duermen tanto los gatos?",
        128,
    ),
];
/// A pass over the float weights is slow, so each checks this many of the twin's tokens at once.
const DRAFT_TOKENS: usize = 10;
const MOST_FLOAT_PASSES: usize = 40;
/// A loop repeats runs of this many tokens.
const LOOP_TOKENS: usize = 4;
/// The share of repeated runs by which the twin may exceed the float model without a warning.
const LOOP_MARGIN: f64 = 0.25;

/// A prompt's tokens, followed by an answer.
#[derive(Clone)]
pub(super) struct Answer {
    pub tokens: Vec<u32>,
    pub start: usize,
    end: usize,
    is_stopped: bool,
}

impl Answer {
    /// The prompt is cut to half the context.
    fn begin(
        language: &Language,
        (prompt, room): (&str, usize),
        context: usize,
    ) -> Result<Self, Error> {
        let mut tokens = language.ask(prompt)?;
        tokens.drain(..tokens.len().saturating_sub(context / 2));
        if tokens.is_empty() {
            return Err(ptero_runner_llama::Error::EmptyPrompt.into());
        }
        let start = tokens.len();
        Ok(Self {
            tokens,
            start,
            end: context.min(start + room),
            is_stopped: false,
        })
    }

    fn is_done(&self) -> bool {
        self.is_stopped || self.tokens.len() == self.end
    }

    fn written(&self) -> &[u32] {
        &self.tokens[self.start..]
    }

    fn push(&mut self, token: u32, stops: &[u32]) {
        self.is_stopped = stops.contains(&token);
        self.tokens.extend((!self.is_stopped).then_some(token));
    }

    /// Appends each row's pick, up to the first that leaves `draft`.
    fn follow(
        &mut self,
        rows: impl Iterator<Item = impl AsRef<[f32]>>,
        draft: &[u32],
        stops: &[u32],
    ) {
        for (index, pick) in rows
            .map(|row| Logits::Float(row.as_ref()).argmax())
            .enumerate()
        {
            self.push(pick, stops);
            if self.is_done() || draft.get(index) != Some(&pick) {
                break;
            }
        }
    }

    /// This answer with up to `more` of the twin's tokens. The twin holds a beginning of it.
    fn continued(&self, twin: &mut Decoder, more: usize, stops: &[u32]) -> Result<Self, Error> {
        let mut answer = self.clone();
        while !answer.is_done() && answer.tokens.len() - self.tokens.len() < more {
            let next = twin.feed(&answer.tokens[twin.tokens().len()..])?.argmax();
            answer.push(next, stops);
        }
        Ok(answer)
    }
}

/// The answers share one float cache, so all must stay on one side of LongRoPE's crossing.
fn answer_context(model: &Model) -> usize {
    let positions = model.positions();
    positions.short_tokens().unwrap_or(positions.context)
}

/// Adds both models' answers to the report.
pub(super) fn compare(
    model: &Model,
    twin: &mut Decoder,
    report: &mut Report,
    log: &Log,
) -> Result<(), Error> {
    let language = &model.language;
    let context = answer_context(model);
    let begin = PROMPTS
        .iter()
        .map(|&it| Answer::begin(language, it, context));
    let prompts = begin.collect::<Result<Vec<_>, _>>()?;
    // The twin has one cache, so each answer's is kept while the others have their turn.
    let mut caches = vec![(Vec::new(), Vec::new()); prompts.len()];
    let floats = float_answers(model, prompts.clone(), context, |index, answer| {
        let (held, bytes) = &mut caches[index];
        twin.read_cache(held, &mut &bytes[..])
            .expect("the twin's own cache");
        // Saved before the draft, since not all state can go back from it.
        hold(twin, &answer.tokens, answer.tokens.len() - 1)?;
        (*held, *bytes) = (twin.saved_tokens().to_vec(), Vec::new());
        twin.write_cache(bytes).expect("writing to memory");
        let drafted = answer.continued(twin, DRAFT_TOKENS, &language.stop_ids)?;
        Ok(drafted.tokens[answer.tokens.len()..].to_vec())
    })?;
    for (((text, _), prompt), float) in PROMPTS.iter().zip(&prompts).zip(&floats) {
        twin.reset();
        let sample = describe(
            language,
            text,
            &prompt.continued(twin, usize::MAX, &language.stop_ids)?,
            float,
        );
        if sample.loops {
            log.warn(format!("the answer to {text:.40}... loops more than the float model's; a recipe with more bits may fix it"));
        }
        report.add_sample(sample);
    }
    Ok(())
}

/// For a model with no twin: the first prompt with the float model's answer, for the emulator.
pub(super) fn float_answer(model: &Model) -> Result<Answer, Error> {
    let context = answer_context(model);
    let prompt = Answer::begin(&model.language, PROMPTS[0], context)?;
    Ok(float_answers(model, vec![prompt], context, |_, _| Ok(Vec::new()))?.remove(0))
}

/// The emulator's answer, from its `rows` for the end of [`float_answer`]. It is known up to the
/// first token in which it leaves the float model's.
pub(super) fn from_rows(language: &Language, float: &Answer, rows: &[Vec<f32>]) -> SampleReport {
    let mut answer = Answer {
        is_stopped: false,
        ..float.clone()
    };
    answer.tokens.truncate(float.start);
    let rows = &rows[rows.len() - float.written().len() - 1..];
    answer.follow(rows.iter(), float.written(), &language.stop_ids);
    describe(language, PROMPTS[0].0, &answer, float)
}

/// All answers advance in each pass. It keeps what `draft` gives up to the first token that the
/// float model would not have picked.
fn float_answers(
    model: &Model,
    mut answers: Vec<Answer>,
    context: usize,
    mut draft: impl FnMut(usize, &Answer) -> Result<Vec<u32>, Error>,
) -> Result<Vec<Answer>, Error> {
    let float = FloatModel::new(&model.checkpoint);
    let mut checker = DraftChecker::new(&float, answers.len(), context)?;
    let head = float.head()?;
    for _ in 0..MOST_FLOAT_PASSES {
        let mut drafts = Vec::new();
        for (text, answer) in answers.iter().enumerate().filter(|it| !it.1.is_done()) {
            drafts.push(Draft {
                text,
                certain: &answer.tokens,
                tokens: draft(text, answer)?,
            });
        }
        if drafts.is_empty() {
            break;
        }
        // One product for all answers, as it reads the whole head.
        let states = checker.check(&drafts)?;
        let rows = Vec::from_iter(head.rows(&states, 0..states.len()));
        let mut rows = &rows[..];
        for (text, draft) in Vec::from_iter(drafts.into_iter().map(|it| (it.text, it.tokens))) {
            let own = rows.split_off(..=draft.len()).expect("a row a token");
            answers[text].follow(own.iter(), &draft, &model.language.stop_ids);
        }
    }
    Ok(answers)
}

fn describe(language: &Language, prompt: &str, answer: &Answer, float: &Answer) -> SampleReport {
    let own = answer.written();
    let expected = float.written();
    // What the float model had no time to write cannot be held against the twin.
    let comparable = if float.is_done() {
        own
    } else {
        &own[..own.len().min(expected.len())]
    };
    SampleReport {
        prompt: prompt.into(),
        answer: language.tokenizer.decode(own),
        float_answer: language.tokenizer.decode(expected),
        is_cut: !answer.is_stopped,
        float_is_cut: !float.is_stopped,
        loops: loops_more(comparable, expected),
    }
}

fn loops_more(answer: &[u32], float: &[u32]) -> bool {
    let repeated_share = |tokens: &[u32]| {
        let runs = tokens.windows(LOOP_TOKENS);
        let (count, distinct) = (runs.len(), runs.collect::<HashSet<_>>().len());
        (count - distinct) as f64 / count.max(1) as f64
    };
    repeated_share(answer) > repeated_share(float) + LOOP_MARGIN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loop_that_the_float_model_lacks_counts() {
        let (varied, looping): (Vec<u32>, Vec<u32>) = (0..60).map(|it| (it, it % 9)).unzip();
        let refrain = [&varied[..], &varied[..8]].concat();
        assert!(loops_more(&looping, &varied) && loops_more(&looping, &[]));
        assert!(!loops_more(&looping, &looping) && !loops_more(&varied, &looping));
        assert!(!loops_more(&refrain, &varied));
    }
}
