//! Judges the twin against the float model, on text that calibration did not see.

use ptero_backend_cpu::CpuBackend;
use ptero_backend_qnn::Arch;
use ptero_runner_llama::Decoder;
use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;

use super::journal::Journal;
use super::size::Budget;
use super::{ExportOptions, Model, Target, emulator};
use crate::divergence::{Tally, argmax};
use crate::float_model::Head;
use crate::language::Language;
use crate::scratch::Scratch;
use crate::window::{self, Window};
use crate::{Error, Evaluation, FloatModel, Report, eval, text};

pub(super) const QUESTION: &str = "What is the capital of France?";
const ANSWER_TOKENS: usize = 32;
const WINDOW_TOKENS: usize = 512;
const MOST_JUDGED_TOKENS: usize = 2048;
const JUDGED_TOKENS: Budget = Budget {
    weight_reads: 1e12,
    least: 1024,
};
const FLOAT_ANSWER_PASSES: Budget = Budget {
    weight_reads: 4e9,
    least: 3,
};
/// The most that the twin and the emulator may be apart, in nats.
const MAX_EMULATOR_KL: f64 = 0.03;

/// A short text with the logits that the emulator's are held against, one row for each token.
#[derive(Default)]
pub(super) struct Probe {
    pub tokens: Vec<u32>,
    float: Vec<Vec<f32>>,
    /// Empty if there is no twin.
    twin: Vec<Vec<f32>>,
    /// If there is no twin, the position of the first token of the float model's answer.
    answer_start: usize,
}

pub(super) fn judge_twin(
    model: &Model,
    target: &Target,
    twin: &ProgramBuilder,
    scratch: &Scratch,
    report: &mut Report,
    journal: &Journal,
) -> Result<Probe, Error> {
    let (language, path) = (&model.language, scratch.path().join("twin.pte"));
    twin.write_to_path(&path)?;
    let backend = CpuBackend::new(Default::default()).map_err(ptero_exir::Error::external)?;
    let mut twin = Decoder::load(&Program::open(&path)?, &[&backend])?;
    let tokens = target.size.affordable(JUDGED_TOKENS, MOST_JUDGED_TOKENS);
    let windows = held_out_windows(language, WINDOW_TOKENS.min(target.lengths.context), tokens)?;
    let float = FloatModel::new(&model.checkpoint);
    let (states, head) = (float.states(&windows)?, float.head()?);

    let (first, mut probe) = (&windows[0].texts[0], Probe::default());
    probe.tokens = first[..first.len().min(emulator::tokens(target))].to_vec();
    probe.float = head.rows(&states[0], 0).take(probe.tokens.len()).collect();
    let mut tally = Tally::default();
    for (index, (window, states)) in windows.iter().zip(&states).enumerate() {
        journal.progress(0.4 + 0.4 * index as f64 / windows.len() as f64);
        eval::compare(&mut twin, window, &head, states, &mut tally, |logits| {
            if probe.twin.len() < probe.tokens.len() {
                probe.twin.push(logits.to_vec());
            }
        })?;
    }
    record(tally.evaluation(), target.options.max_kl, report);

    let (question, room) = question(language, target.lengths.context)?;
    let mut draft = |text: &[u32], room| greedy(&mut twin, &language.stop_ids, text, room);
    report.sample = language.tokenizer.decode(&draft(&question, room)?);
    report.float_sample = language
        .tokenizer
        .decode(&float_answer(model, target, &head, draft)?);
    std::fs::remove_file(&path).map_err(Error::io("remove", &path))?;
    Ok(probe)
}

/// For a model with no twin: the question with the float model's answer, for the emulator to run.
pub(super) fn probe_from_question(model: &Model, target: &Target) -> Result<Probe, Error> {
    let (float, mut probe) = (FloatModel::new(&model.checkpoint), Probe::default());
    let head = float.head()?;
    probe.tokens = question(&model.language, target.lengths.context)?.0;
    probe.answer_start = probe.tokens.len();
    let answer = float_answer(model, target, &head, |_, _| Ok(Vec::new()))?;
    probe.tokens.extend(answer);
    let states = float.states(&[Window::of(&probe.tokens)])?.remove(0);
    probe.float = head.rows(&states, 0).collect();
    Ok(probe)
}

/// Holds the emulator's `rows` for `probe` against the twin's, or with fp16 the float model's.
pub(super) fn judge_emulator(
    model: &Model,
    target: &Target,
    probe: &Probe,
    rows: &[Vec<f32>],
    report: &mut Report,
    journal: &Journal,
) {
    let (language, max_kl) = (&model.language, target.options.max_kl);
    let from_float = compare(&probe.tokens, &probe.float, rows);
    (report.emulator_float_kl, report.emulator_tokens) = (Some(from_float.kl), from_float.tokens);
    if probe.twin.is_empty() {
        // The answer is known up to the first token in which it leaves the float model's.
        let (expected, mut answer) = (&probe.tokens[probe.answer_start..], Vec::new());
        follow(
            &rows[probe.answer_start - 1..],
            expected,
            &language.stop_ids,
            &mut answer,
        );
        report.sample = language.tokenizer.decode(&answer);
        report.float_sample = language.tokenizer.decode(expected);
        report.emulator_top1 = Some(from_float.top1);
        return record(from_float, max_kl, report);
    }
    let Evaluation { kl, top1, .. } = compare(&probe.tokens, &probe.twin, rows);
    (report.emulator_kl, report.emulator_top1) = (Some(kl), Some(top1));
    let finding = format!(
        "the twin and Qualcomm's emulator are KL {kl:.3} apart, above {MAX_EMULATOR_KL}, so the twin \
         does not show what the phone will say"
    );
    let is_v68 = target.options.soc.is_some_and(|soc| soc.arch == Arch::V68);
    match is_v68 || (max_kl > ExportOptions::DEFAULT_MAX_KL && kl <= max_kl) {
        _ if kl <= MAX_EMULATOR_KL => {}
        true => journal.warn(finding),
        false => report.failures.push(finding),
    }
}

fn record(found: Evaluation, max_kl: f64, report: &mut Report) {
    (report.kl, report.top1, report.tokens) = (found.kl, found.top1, found.tokens);
    (report.perplexity, report.float_perplexity) = (found.perplexity, found.float_perplexity);
    if found.kl > max_kl {
        report.failures.push(format!(
            "its KL from the float model is {:.3}, above the limit of {max_kl}",
            found.kl
        ));
    }
}

/// Windows of up to `longest` tokens, with about `tokens` in all. There is at least one.
pub(super) fn held_out_windows(
    language: &Language,
    longest: usize,
    tokens: usize,
) -> Result<Vec<Window>, Error> {
    let samples = text::held_out_samples();
    let texts = samples.iter().map(|sample| language.encode(sample));
    let texts = texts.collect::<Result<Vec<_>, _>>()?;
    let length = longest.min(texts.iter().map(Vec::len).sum());
    if length == 0 {
        let problem = "the tokenizer gives no tokens for ordinary text";
        return Err(Error::Mismatch(problem.into()));
    }
    let (texts, count) = (texts.iter().map(Vec::as_slice), tokens.div_ceil(length));
    Ok(window::pack(texts, length, count, language.bos_id))
}

/// The question's tokens, cut to half the context, and the room for an answer.
fn question(language: &Language, context: usize) -> Result<(Vec<u32>, usize), Error> {
    let mut ids = language.ask(QUESTION)?;
    ids.drain(..ids.len().saturating_sub(context / 2));
    if ids.is_empty() {
        return Err(ptero_runner_llama::Error::EmptyPrompt.into());
    }
    let room = ANSWER_TOKENS.min(context - ids.len());
    Ok((ids, room))
}

fn greedy(twin: &mut Decoder, stops: &[u32], text: &[u32], room: usize) -> Result<Vec<u32>, Error> {
    twin.reset();
    let (mut answer, mut next) = (Vec::new(), twin.feed(text)?.argmax());
    while answer.len() < room && !stops.contains(&next) {
        answer.push(next);
        next = twin.feed(&[next])?.argmax();
    }
    Ok(answer)
}

/// The float model's greedy answer. A pass over its weights is slow, so each checks a whole
/// `draft` and keeps it up to the first token that it would not have picked.
fn float_answer(
    model: &Model,
    target: &Target,
    head: &Head,
    mut draft: impl FnMut(&[u32], usize) -> Result<Vec<u32>, Error>,
) -> Result<Vec<u32>, Error> {
    let (mut text, room) = question(&model.language, target.lengths.context)?;
    let (start, end) = (text.len(), text.len() + room);
    let float = FloatModel::new(&model.checkpoint);
    for _ in 0..target.size.affordable(FLOAT_ANSWER_PASSES, room) {
        let guess = draft(&text, end - text.len() - 1)?;
        let states = float.states(&[Window::of(&[&text[..], &guess].concat())])?;
        let rows: Vec<_> = head.rows(&states[0], text.len() - 1).collect();
        if follow(&rows, &guess, &model.language.stop_ids, &mut text) || text.len() == end {
            break;
        }
    }
    Ok(text.split_off(start))
}

/// Appends each row's pick up to the first that leaves `guess`, and says whether a stop token came.
fn follow(rows: &[Vec<f32>], guess: &[u32], stops: &[u32], text: &mut Vec<u32>) -> bool {
    for (index, pick) in rows.iter().map(|row| argmax(row) as u32).enumerate() {
        if stops.contains(&pick) {
            return true;
        }
        text.push(pick);
        if guess.get(index) != Some(&pick) {
            break;
        }
    }
    false
}

fn compare(tokens: &[u32], reference: &[Vec<f32>], candidate: &[Vec<f32>]) -> Evaluation {
    let mut tally = Tally::default();
    for (index, (expected, actual)) in reference.iter().zip(candidate).enumerate() {
        tally.add(expected, actual, tokens.get(index + 1).copied());
    }
    tally.evaluation()
}
