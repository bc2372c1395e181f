//! The text that an export is checked on, and the ranges of positions that it covers.

use std::ops::Range;

use ptero_datasets::Sample;
use ptero_problem::problem;

use crate::error::Error;
use crate::float::{Batch, pack};
use crate::language::Language;
use crate::text;

/// The longest first range, and the most positions that are checked at the end of each later one.
const RANGE_TOKENS: usize = 512;
/// The mean of fewer positions is mostly chance, so a short context is filled several times.
const LEAST_CHECKED_TOKENS: usize = 256;
const MOST_FILLS: usize = 8;

/// Ranges that cover `context`. Each is as long as all before it, and the last takes a short rest.
pub(crate) fn ranges(context: usize) -> Vec<Range<usize>> {
    let first = RANGE_TOKENS.min(context / 2);
    let later = std::iter::successors(Some(first), |start| Some(2 * start));
    let later = later.take_while(|&start| start == first || start + start / 2 <= context);
    let bounds: Vec<usize> = [0].into_iter().chain(later).chain([context]).collect();
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The positions of a whole context that hold held-out text: the end of each range but the first.
pub(crate) fn checked_spans(context: usize) -> Vec<Range<usize>> {
    let end = |range: &Range<usize>| range.end - range.len().min(RANGE_TOKENS)..range.end;
    ranges(context)[1..].iter().map(end).collect()
}

/// Batches of up to `longest` tokens, with about `tokens` in all. There is at least one.
pub(crate) fn batches(
    language: &Language,
    longest: usize,
    tokens: usize,
) -> Result<Vec<Batch>, Error> {
    let texts = encode(language, &text::held_out_samples(), usize::MAX)?;
    let length = longest.min(texts.iter().map(Vec::len).sum());
    let count = tokens.div_ceil(length);
    let texts = texts.iter().map(Vec::as_slice);
    Ok(pack(texts, length, count, language.bos_id.as_slice()))
}

/// Texts as long as `context`, of which there is at least one. There is too little held-out text
/// for a long context, so the built-in calibration text fills what is only attended to.
pub(crate) fn whole_contexts(language: &Language, context: usize) -> Result<Vec<Vec<u32>>, Error> {
    // A prompt has one BOS, and a model may give any further one massive activations.
    let joined = |texts: Vec<Vec<u32>>| {
        let tokens = texts.into_iter().flatten();
        Vec::from_iter(tokens.filter(|&id| Some(id) != language.bos_id))
    };
    let held_out = joined(encode(language, &text::held_out_samples(), usize::MAX)?);
    let filler = joined(encode(language, &text::builtin_samples(), context)?);
    let spans = checked_spans(context);
    let mut held_out = held_out.iter().cycle();
    let fills = LEAST_CHECKED_TOKENS
        .div_ceil(spans[0].len())
        .min(MOST_FILLS);
    let fill = |_| {
        let mut filler = language.bos_id.iter().chain(filler.iter().cycle());
        let is_checked = |position| spans.iter().any(|span| span.contains(&position));
        let token = |position| {
            if is_checked(position) {
                held_out.next()
            } else {
                filler.next()
            }
        };
        (0..context).filter_map(token).copied().collect()
    };
    Ok((0..fills).map(fill).collect())
}

/// The first of `samples`, until they have `enough` tokens.
fn encode(language: &Language, samples: &[Sample], enough: usize) -> Result<Vec<Vec<u32>>, Error> {
    let mut texts = Vec::new();
    let mut tokens = 0;
    for sample in samples {
        let ids = language.encode(sample)?;
        tokens += ids.len();
        texts.push(ids);
        if tokens >= enough {
            break;
        }
    }
    if tokens == 0 {
        return Err(Error::Mismatch(problem!(
            "the tokenizer gives no tokens for ordinary text"
        )));
    }
    Ok(texts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_cover_any_context_and_its_last_position_is_checked() {
        assert_eq!(ranges(64), [0..32, 32..64]);
        assert_eq!(ranges(4096), [0..512, 512..1024, 1024..2048, 2048..4096]);
        assert_eq!(ranges(1100), [0..512, 512..1100]);
        for context in (4..3000).chain([64_000]) {
            let ranges = ranges(context);
            assert!(ranges.iter().cloned().flatten().eq(0..context));
            assert!(ranges.iter().all(|range| !range.is_empty()));
            assert_eq!(checked_spans(context).last().unwrap().end, context);
        }
    }
}
