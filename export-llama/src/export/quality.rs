//! Judges the twin against the float model, by ranges of positions over the whole context.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use ptero_exir::Graph;
use ptero_runner_llama::Decoder;

use super::emulator::Check;
use super::journal::{Journal, Stage};
use super::size::Budget;
use super::twin::Twin;
use super::{Model, Target, held_out};
use crate::divergence::Tally;
use crate::float_cache::FloatCache;
use crate::float_model::{Head, States};
use crate::report::Failure;
use crate::scratch::Scratch;
use crate::window::{Place, Window};
use crate::{Error, Evaluation, FloatModel, Report, eval};

/// For the first range, where most prompts lie.
const SHORT_TOKENS: Budget = Budget {
    weight_reads: 1e12,
    least: 1024,
};
const MOST_SHORT_TOKENS: usize = 2048;

/// Fills the report's figures for the twin, and gives each of `checks` its cache and its expected
/// logits. They run on the first of `texts`, which are as long as the context.
pub(super) fn judge_twin(
    model: &Model,
    target: &Target,
    twin: &mut Decoder,
    texts: &[Vec<u32>],
    checks: &mut [Check],
    report: &mut Report,
    journal: &Journal,
) -> Result<(), Error> {
    let (ranges, float) = (
        held_out::ranges(target.lengths.context),
        FloatModel::new(&model.checkpoint),
    );
    let windows = short_windows(model, target)?;
    let short_states = float.states(&windows)?;
    let run = |text: &Vec<u32>| Ok(run_float(model, text)?.0);
    let long_states = texts.iter().map(run).collect::<Result<Vec<_>, Error>>()?;
    journal.progress(0.5);

    let (head, mut tallies) = (float.head()?, vec![Tally::default(); ranges.len()]);
    for (window, states) in windows.iter().zip(&short_states) {
        eval::compare(twin, window, &head, states, &mut tallies[0], |_| {})?;
    }
    // The first text comes last, so that the twin is left with its cache.
    for (text, states) in texts.iter().zip(&long_states).rev() {
        twin.reset();
        for (span, tally) in held_out::judged_spans(text.len())
            .into_iter()
            .zip(&mut tallies[1..])
        {
            let mut expected = head.rows(states, span.start);
            visit(twin, text, span, |position, actual| {
                let expected = expected.next().expect("a row a token");
                tally.add(&expected, &actual, text.get(position + 1).copied());
            })?;
        }
    }
    for check in checks {
        check.float = rows(&head, &long_states[0], check.compared());
        visit(twin, &texts[0], check.compared(), |_, row| {
            check.twin.push(row)
        })?;
        twin.rewind(check.cached);
        let write = |file| {
            let mut file = BufWriter::new(file);
            twin.write_cache(&mut file).and_then(|()| file.flush())
        };
        File::create(&check.cache)
            .and_then(write)
            .map_err(Error::io("write", &check.cache))?;
    }
    report.checked.push(format!(
        "The twin (the same model on a CPU) against the original, in {} ranges of positions up to {}",
        ranges.len(),
        target.lengths.context
    ));
    let starts = ranges.iter().map(|range| range.start);
    record(starts.zip(tallies).collect(), target.options.max_kl, report);
    Ok(())
}

/// The KL of a quantized `graph` on the first range of positions.
pub(super) fn kl_of(
    model: &Model,
    target: &Target,
    graph: &Graph,
    scratch: &Scratch,
    journal: &Journal,
) -> Result<f64, Error> {
    let mut twin = Twin::pack(
        model,
        graph,
        target.lengths.for_cpu(),
        "attempt",
        scratch,
        journal,
    )?;
    journal.run(Stage::Verdict, || {
        let (float, windows) = (
            FloatModel::new(&model.checkpoint),
            short_windows(model, target)?,
        );
        let (states, head, mut tally) = (float.states(&windows)?, float.head()?, Tally::default());
        for (window, states) in windows.iter().zip(&states) {
            eval::compare(&mut twin.decoder, window, &head, states, &mut tally, |_| {})?;
        }
        Ok::<_, Error>(tally.evaluation().kl)
    })
}

fn short_windows(model: &Model, target: &Target) -> Result<Vec<Window>, Error> {
    let tokens = target.size.affordable(SHORT_TOKENS, MOST_SHORT_TOKENS);
    let first = held_out::ranges(target.lengths.context).remove(0);
    held_out::windows(&model.language, first.end, tokens)
}

/// With no twin, the float model gives each of `checks` its cache and its expected logits.
pub(super) fn prepare_float_checks(
    model: &Model,
    text: &[u32],
    checks: &mut [Check],
) -> Result<(), Error> {
    let ((states, cache), head) = (
        run_float(model, text)?,
        FloatModel::new(&model.checkpoint).head()?,
    );
    for check in checks {
        check.float = match text.starts_with(&check.tokens) {
            true => rows(&head, &states, check.compared()),
            false => rows(&head, &run_float(model, &check.tokens)?.0, check.compared()),
        };
        write_floats(&check.cache, &cache.prefix(check.cached))?;
    }
    Ok(())
}

/// Puts the tally of each range into the report. The limit applies to the worst of them.
pub(super) fn record(ranges: Vec<(usize, Tally)>, max_kl: f64, report: &mut Report) {
    let mut all = Tally::default();
    for (start, tally) in &ranges {
        report.kl_by_position.insert(*start, tally.evaluation().kl);
        all.merge(tally);
    }
    let Evaluation {
        kl,
        top1,
        tokens,
        perplexity,
        float_perplexity,
    } = all.evaluation();
    (report.kl, report.top1, report.tokens) = (kl, top1, tokens);
    (report.perplexity, report.float_perplexity) = (perplexity, float_perplexity);
    let (start, kl) = report.worst_range();
    if kl > max_kl {
        let sentence = format!(
            "its KL from the float model is {kl:.3} in the range from position {start}, above the limit of {max_kl}"
        );
        report.fail(Failure {
            option: "max_kl",
            kl,
            sentence,
        });
    }
}

fn run_float(model: &Model, text: &[u32]) -> Result<(States, FloatCache), Error> {
    let mut cache = FloatCache::new(&model.checkpoint, text.len())?;
    let states = cache.extend(text, &Place::of_text(0, 0..text.len()))?;
    Ok((states, cache))
}

fn rows(head: &Head, states: &States, positions: Range<usize>) -> Vec<Vec<f32>> {
    head.rows(states, positions.start)
        .take(positions.len())
        .collect()
}

/// Hands `each` the twin's logits at these positions of `text`, a beginning of which it holds.
fn visit(
    twin: &mut Decoder,
    text: &[u32],
    positions: Range<usize>,
    mut each: impl FnMut(usize, Vec<f32>),
) -> Result<(), Error> {
    let start = positions.start;
    twin.rewind(start);
    if let missing @ [_, ..] = &text[twin.tokens().len()..start] {
        twin.feed(missing)?;
    }
    Ok(twin.feed_each(&text[positions], |index, logits| {
        each(start + index, logits.to_vec())
    })?)
}

fn write_floats(path: &Path, values: &[f32]) -> Result<(), Error> {
    fs::write(path, bytemuck::cast_slice(values)).map_err(Error::io("write", path))
}
