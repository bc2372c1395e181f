//! The twin against the float model on each kind of text, as a mean over all would hide a script
//! that the quantized model has lost.

use std::collections::BTreeMap;

use ptero_pipeline::{Budget, Context, Measure, Tally};
use ptero_runner_llama::Decoder;

use super::ShortTexts;
use super::held_out::ranges;
use crate::calibration::Script;
use crate::error::Error;
use crate::float::{Batch, FloatModel, Head, after, pack};
use crate::model::Model;
use crate::text;

/// The name of the first range's text.
pub(super) const ENGLISH: &str = "english";
pub(crate) const SUPPLIED: &str = "supplied";
/// The scripts that the tokenizer only spells in bytes, and those without built-in text.
const OTHER_SCRIPTS: &str = "other_scripts";

/// The tokens of each kind that are measured first.
const FIRST_TOKENS: Budget = Budget {
    weight_reads: 1e11,
    least: 64,
};
const MOST_FIRST_TOKENS: usize = 128;
/// So many of the kinds that seem worst are measured on more, as one of them decides the verdict.
const WORST_KINDS: usize = 2;
const MOST_TOKENS: usize = 512;
/// Of each of the other scripts.
const OPENING_TOKENS: usize = 24;

/// The token ids of several texts.
type Texts = Vec<Vec<u32>>;

struct Kind {
    name: String,
    /// Those that are yet to be measured. All kinds' have one length.
    batches: Vec<Batch>,
    tally: Tally,
}

/// The KL of each kind of text but the first range's. `supplied` is held out from the user's.
pub(super) fn compare(
    model: &Model,
    context: Context,
    twin: &mut Decoder,
    float: (&FloatModel, &Head),
    supplied: &[Vec<u32>],
) -> Result<BTreeMap<String, f64>, Error> {
    let size = context.plan.size();
    let first_tokens = size.affordable(FIRST_TOKENS, MOST_FIRST_TOKENS);
    let length = first_tokens.min(ranges(model.lengths.context)[0].end);
    let opening = model.language.opening()?;
    let kind = |(name, texts): (String, Texts)| Kind {
        name,
        batches: batches(&texts, length, &opening),
        tally: Tally::new(Measure::Kl),
    };
    let mut kinds = Vec::from_iter(texts(model, supplied)?.into_iter().map(kind));

    // A pool of scripts must be seen whole, and the user cares most for their own text.
    let first = |kind: &Kind| match kind.name.as_str() {
        SUPPLIED | OTHER_SCRIPTS => usize::MAX,
        _ => first_tokens.div_ceil(length),
    };
    measure(model, twin, float, &mut kinds, first)?;
    kinds.sort_by(|a, b| b.tally.mean().total_cmp(&a.tally.mean()));
    let worst = WORST_KINDS.min(kinds.len());
    let more = |_: &Kind| (MOST_TOKENS - first_tokens) / length;
    measure(model, twin, float, &mut kinds[..worst], more)?;
    let figure = |kind: Kind| (kind.name, kind.tally.mean());
    Ok(kinds.into_iter().map(figure).collect())
}

fn texts(model: &Model, supplied: &[Vec<u32>]) -> Result<Vec<(String, Texts)>, Error> {
    let language = &model.language;
    let mut kinds = vec![(SUPPLIED.to_owned(), supplied.to_vec())];
    for (name, samples) in text::held_out_kinds() {
        let texts = samples.iter().map(|sample| language.encode(sample));
        kinds.push((name.into(), texts.collect::<Result<_, _>>()?));
    }
    let mut others = Vec::new();
    for mut script in Script::all(language)? {
        if script.is_known() {
            kinds.push((script.name, script.held_out));
        } else {
            script.held_out[0].truncate(OPENING_TOKENS);
            others.push(script.held_out.swap_remove(0));
        }
    }
    kinds.push((OTHER_SCRIPTS.into(), others));
    kinds.retain(|(_, texts)| texts.iter().any(|text| !text.is_empty()));
    Ok(kinds)
}

/// All of `texts`, each after `opening`. The last batch is filled up from their start.
fn batches(texts: &[Vec<u32>], length: usize, opening: &[u32]) -> Vec<Batch> {
    let texts = Vec::from_iter(texts.iter().map(|text| after(opening, text)));
    let tokens: usize = texts.iter().map(Vec::len).sum();
    let endless = texts.iter().map(Vec::as_slice).cycle();
    pack(endless, length, tokens.div_ceil(length), opening)
}

/// Adds up to `count` more batches to each kind's tally. The float model's weights are read once.
fn measure(
    model: &Model,
    twin: &mut Decoder,
    (float, head): (&FloatModel, &Head),
    kinds: &mut [Kind],
    count: impl Fn(&Kind) -> usize,
) -> Result<(), Error> {
    let counts = Vec::from_iter(kinds.iter().map(|it| count(it).min(it.batches.len())));
    let taken =
        (kinds.iter_mut().zip(&counts)).flat_map(|(kind, &count)| kind.batches.drain(..count));
    let batches = Vec::from_iter(taken);
    if batches.is_empty() {
        return Ok(());
    }
    let mut texts = ShortTexts::of(model, float, batches)?;
    for (kind, count) in kinds.iter_mut().zip(counts) {
        kind.tally.merge(&texts.take(count).compare(twin, head)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_text_and_every_rest_of_one_follows_the_opening_once() {
        let found = batches(&[vec![5, 6, 7], vec![1, 3, 8]], 4, &[1, 2]);
        let found = Vec::from_iter(found.into_iter().flat_map(|batch| batch.texts));
        assert_eq!(found[..2], [vec![1, 2, 5, 6], vec![1, 2, 7]]);
        assert_eq!(found[2], [1]);
    }
}
