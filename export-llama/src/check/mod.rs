//! A decoder's quality check: the twin against the float model, by ranges of positions over the
//! whole context.

mod answers;
mod by_text;
mod cases;
pub(crate) mod held_out;
pub(crate) mod pictures;

use std::ops::Range;

use ptero_pipeline::{Budget, Check, Context, Measure, Report, Stage, Tally, Twin};
use ptero_runner_llama::Decoder;

use crate::decoder::Positions;
use crate::error::Error;
use crate::float::{Batch, FloatModel, Head, Prefixes};
use crate::model::Model;
pub(crate) use by_text::SUPPLIED;
pub(crate) use cases::DecoderCalls;
use cases::{Plan, hold};

/// For the first range, where most prompts lie.
const SHORT_TOKENS: Budget = Budget {
    weight_reads: 1e12,
    least: 1024,
};
const MOST_SHORT_TOKENS: usize = 2048;

pub(crate) fn load(twin: &Twin) -> Result<Decoder, Error> {
    Ok(Decoder::load(twin.program(), &[twin.backend()])?)
}

/// Checks `twin`, adds both models' answers to the report, and plans the emulator's calls.
pub(crate) fn with_twin<'a>(
    model: &'a Model,
    context: Context,
    twin: &Twin,
    supplied: &[Vec<u32>],
    report: &mut Report,
) -> Result<Check<'a>, Error> {
    let log = context.log;
    let twin = &mut load(twin)?;
    let check = log.time(Stage::Check, || {
        compare(model, context, twin, supplied, report)
    })?;
    report.checked.push(format!(
        "The twin (the same model on a CPU) against the original, in {} ranges of positions up to {}",
        check.ranges.len(),
        model.lengths.context
    ));
    let kinds = report.kl_by_text.len();
    (report.checked).push(format!(
        "The same on {kinds} kinds of text, each on its own"
    ));
    log.time(Stage::Samples, || {
        answers::compare(model, twin, report, log)
    })?;
    Ok(check)
}

fn compare<'a>(
    model: &'a Model,
    context: Context,
    twin: &mut Decoder,
    supplied: &[Vec<u32>],
    report: &mut Report,
) -> Result<Check<'a>, Error> {
    let float = FloatModel::for_check(&model.checkpoint, context.plan.size());
    let short = ShortTexts::run(model, &float, context)?;
    let texts = held_out::whole_contexts(&model.language, model.lengths.context)?;
    let states = texts.iter().map(|text| float.prefixes(text));
    let states = states.collect::<Result<Vec<_>, _>>()?;
    context.log.progress(0.5);

    let head = float.head()?;
    let spans = held_out::checked_spans(model.lengths.context);
    let first = short.compare(twin, &head)?;
    report.kl_by_text = by_text::compare(model, context, twin, (&float, &head), supplied)?;
    (report.kl_by_text).insert(by_text::ENGLISH.into(), first.mean());
    let mut later = vec![Tally::new(Measure::Kl); spans.len()];
    // The first text comes last, so that the twin is left with its cache.
    for (text, states) in texts.iter().zip(&states).rev() {
        twin.reset();
        for (span, tally) in spans.iter().zip(&mut later) {
            let mut expected = head.rows_as_written(states, span.clone());
            visit(twin, text, span.clone(), |position, actual| {
                let expected = expected.next().expect("a row a token");
                tally.add(&expected, &actual, text.get(position + 1).copied());
            })?;
        }
    }

    let mut cases = Vec::new();
    for plan in Plan::all(model, context, &texts[0], None)? {
        let states = states[0].of_length(plan.tokens.len());
        let float = head.rows(states, plan.compared()).collect();
        let mut rows = Vec::new();
        twin.assume_len(plan.tokens.len());
        visit(twin, &plan.tokens, plan.compared(), |_, row| rows.push(row))?;
        hold(twin, &plan.tokens, plan.cached)?;
        plan.save_cache(|file| twin.write_cache(file))?;
        cases.push(plan.into_case(float, rows));
    }
    twin.assume_len(0);
    let starts = held_out::ranges(model.lengths.context)
        .into_iter()
        .map(|it| it.start);
    Ok(Check {
        ranges: starts.zip([first].into_iter().chain(later)).collect(),
        cases,
    })
}

/// With no twin, the float model gives each of the emulator's cases its cache and its logits.
pub(crate) fn without_twin<'a>(model: &'a Model, context: Context) -> Result<Check<'a>, Error> {
    let float = FloatModel::new(&model.checkpoint);
    let text = held_out::whole_contexts(&model.language, model.lengths.context)?.remove(0);
    let answer = answers::float_answer(model)?;
    let whole = float.run(&text)?;
    let head = float.head()?;
    let short_tokens = model.positions().short_tokens().unwrap_or(0);
    let mut cases = Vec::new();
    for plan in Plan::all(model, context, &text, Some(answer))? {
        let is_part_of_whole = text.starts_with(&plan.tokens) && plan.tokens.len() > short_tokens;
        let own = (!is_part_of_whole)
            .then(|| float.run(&plan.tokens))
            .transpose()?;
        let (states, cache) = own.as_ref().unwrap_or(&whole);
        let file = model.network(1)?;
        let cache = match model.checkpoint.config.has_fixed_state() && plan.cached > 0 {
            true => float
                .run(&plan.tokens[..plan.cached])?
                .1
                .prefix(&file, plan.cached),
            false => cache.prefix(&file, plan.cached),
        };
        plan.save_cache(|file| std::io::Write::write_all(file, bytemuck::cast_slice(&cache)))?;
        let rows = head.rows(states, plan.compared()).collect();
        cases.push(plan.into_case(rows, Vec::new()));
    }
    let ranges = Vec::new();
    Ok(Check { ranges, cases })
}

/// The first range of positions alone.
pub(crate) fn first_range(model: &Model, context: Context, twin: &Twin) -> Result<Tally, Error> {
    let float = FloatModel::new(&model.checkpoint);
    ShortTexts::run(model, &float, context)?.compare(&mut load(twin)?, &float.head()?)
}

/// Batches of held-out texts that fit the first range, with the float model's states.
struct ShortTexts(Vec<Vec<(Batch, Prefixes)>>);

impl ShortTexts {
    fn run(model: &Model, float: &FloatModel, context: Context) -> Result<Self, Error> {
        let tokens = context
            .plan
            .size()
            .affordable(SHORT_TOKENS, MOST_SHORT_TOKENS);
        let length = held_out::ranges(model.lengths.context)[0].end;
        Self::of(
            model,
            float,
            held_out::batches(&model.language, length, tokens)?,
        )
    }

    /// `batches` have one length, and there is at least one.
    fn of(model: &Model, float: &FloatModel, batches: Vec<Batch>) -> Result<Self, Error> {
        let length = batches[0].len();
        if Positions::up_to(length, &model.checkpoint.config)
            .short
            .is_some()
        {
            // Texts on either side of LongRoPE's crossing cannot share a call.
            let alone = |text: &Vec<u32>| Ok((Batch::of(text), float.prefixes(text)?));
            let each = batches
                .iter()
                .map(|it| it.texts.iter().map(alone).collect());
            return each.collect::<Result<_, _>>().map(Self);
        }
        let states = float.states(&batches)?.into_iter();
        let states = states.map(|whole| Prefixes { whole, short: None });
        Ok(Self(
            batches.into_iter().zip(states).map(|it| vec![it]).collect(),
        ))
    }

    /// Removes the first batches.
    fn take(&mut self, count: usize) -> Self {
        Self(self.0.drain(..count).collect())
    }

    fn compare(&self, twin: &mut Decoder, head: &Head) -> Result<Tally, Error> {
        let mut tally = Tally::new(Measure::Kl);
        for (batch, states) in self.0.iter().flatten() {
            let mut expected = head.rows_as_written(states, 0..batch.len());
            for text in &batch.texts {
                visit(twin, text, 0..text.len(), |position, actual| {
                    let expected = expected.next().expect("a row a token");
                    tally.add(&expected, &actual, text.get(position + 1).copied());
                })?;
            }
        }
        Ok(tally)
    }
}

/// Hands `each` the logits at these `positions` of `text`. Up to the first of them, `decoder` holds
/// a beginning of the text.
pub(crate) fn visit(
    decoder: &mut Decoder,
    text: &[u32],
    positions: Range<usize>,
    mut each: impl FnMut(usize, Vec<f32>),
) -> Result<(), Error> {
    let start = positions.start;
    hold(decoder, text, start)?;
    let each = |index, logits: ptero_runner_llama::Logits| each(start + index, logits.to_vec());
    Ok(decoder.feed_each(&text[positions], each)?)
}
