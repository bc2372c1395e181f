//! Turns the compiler's counts of memory traffic into an estimate of speed.

use std::collections::BTreeSet;

use ptero_pipeline::{Soc, SpeedEstimate, Traffic};
use ptero_runner_llama::LengthSpeed;

use crate::decoder::Shape;
use crate::lengths::Lengths;

/// What one decode call of Llama 3.2 at a context of 4,096 moves in our files: 1B, then 3B.
const LLAMA_BYTES: [f64; 2] = [858e6, 2152e6];
/// Qualcomm AI Hub's decode speeds for those two, in tokens a second. Other chips get the first row.
const PUBLISHED: [(&str, [Option<f64>; 2]); 4] = [
    ("SM8750", [Some(60.0), Some(30.0)]),
    ("SM8850", [None, Some(32.3)]),
    ("SC8380XP", [None, Some(19.7)]),
    ("SC8480XP", [None, Some(43.2)]),
];
/// In the same rows, a call of 128 tokens takes 2.3 to 2.8 times as long as one of a single token.
const PREFILL_SLOWDOWN: f64 = 2.5;
const PUBLISHED_PREFILL_TOKENS: f64 = 128.0;
const PROMPT_TOKENS: usize = 500;

/// The bytes that one call of a method reads and writes.
struct Call {
    shape: Shape,
    whole: u64,
    /// When no logits are wanted.
    headless: u64,
}

/// `traffic` is that of each method of `lengths`.
pub(super) fn from_traffic(traffic: &[Traffic], soc: Soc, lengths: Lengths) -> SpeedEstimate {
    let call = |((_, shape), &Traffic { whole, headless })| Call {
        shape,
        whole,
        headless,
    };
    let calls = Vec::from_iter(lengths.shapes().into_iter().zip(traffic).map(call));
    estimate(&calls, soc, lengths.context)
}

/// The method that the runner takes for `tokens` after `cached`.
fn chosen(calls: &[Call], cached: usize, tokens: usize) -> &Call {
    let cost =
        |Call { shape, .. }: &&Call| (tokens.div_ceil(shape.tokens), shape.context(), shape.tokens);
    let fitting = calls.iter().filter(|it| cached <= it.shape.past);
    fitting.min_by_key(cost).expect("decode takes any cache")
}

fn estimate(calls: &[Call], soc: Soc, context: usize) -> SpeedEstimate {
    let row = PUBLISHED.iter().find(|(name, _)| *name == soc.name);
    let (based_on, speeds) = *row.unwrap_or(&PUBLISHED[0]);
    let bandwidth = bandwidth(speeds);
    let prompt_tokens = PROMPT_TOKENS.min(context / 2);
    let speed = |cached| bandwidth / chosen(calls, cached, 1).whole as f64;
    let in_length = |context: usize| LengthSpeed {
        context,
        prefill_tokens_per_s: context as f64 / prompt_seconds(calls, context, bandwidth),
        decode_tokens_per_s: speed(context - 1),
    };
    let contexts = BTreeSet::from_iter(calls.iter().map(|call| call.shape.context()));
    let error = 100.0 * published_error();
    SpeedEstimate {
        decode_tokens_per_s: speed(0),
        full_context_tokens_per_s: speed(context - 1),
        first_token_seconds: prompt_seconds(calls, prompt_tokens, bandwidth),
        prompt_tokens,
        lengths: contexts.into_iter().map(in_length).collect(),
        based_on: based_on.into(),
        published_error: published_error(),
        method: format!(
            "an estimate, not a measurement: the compiler's count of bytes at the {:.0} GB/s that \
             Qualcomm's published speeds of Llama 3.2 imply for {based_on}{}; where two models are \
             published, each predicts the other within {error:.0}%, and small models will be slower \
             than this, as a call also takes a fixed time",
            bandwidth / 1e9,
            if row.is_some() {
                String::new()
            } else {
                format!(", as none are published for {soc}")
            },
        ),
    }
}

fn prompt_seconds(calls: &[Call], prompt_tokens: usize, bandwidth: f64) -> f64 {
    let mut cached = 0;
    let mut seconds = 0.0;
    while cached < prompt_tokens {
        let call = chosen(calls, cached, prompt_tokens - cached);
        cached += call.shape.tokens;
        let bytes = if cached < prompt_tokens {
            call.headless
        } else {
            call.whole
        };
        let slowdown = PREFILL_SLOWDOWN * call.shape.tokens as f64 / PUBLISHED_PREFILL_TOKENS;
        seconds += slowdown.max(1.0) * bytes as f64 / bandwidth;
    }
    seconds
}

/// The geometric mean of the bytes a second that the published speeds imply.
fn bandwidth(speeds: [Option<f64>; 2]) -> f64 {
    let implied = speeds.iter().zip(LLAMA_BYTES);
    let implied: Vec<f64> = implied
        .filter_map(|(speed, bytes)| Some((*speed)? * bytes))
        .collect();
    (implied.iter().product::<f64>()).powf(1.0 / implied.len() as f64)
}

/// The largest relative error of predicting one published speed from the other of its chip.
fn published_error() -> f64 {
    let ratios = PUBLISHED.iter().filter_map(|&(_, [small, large])| {
        Some(small? * LLAMA_BYTES[0] / (large? * LLAMA_BYTES[1]))
    });
    ratios
        .map(|it| it.max(it.recip()) - 1.0)
        .fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_published_row_gives_its_own_speeds_and_a_shorter_length_more() {
        let call = |context, tokens, whole: f64| Call {
            shape: Shape::within(context, tokens),
            whole: whole as u64,
            headless: whole as u64,
        };
        let bytes = LLAMA_BYTES[1];
        let calls = [
            call(4096, 1, bytes),
            call(4096, 128, bytes),
            call(64, 8, bytes / 2.0),
        ];
        let speed = estimate(&calls, Soc::named("SC8380XP").unwrap(), 4096);
        assert!((speed.full_context_tokens_per_s - 19.7).abs() < 0.01);
        assert!((speed.decode_tokens_per_s - 39.4).abs() < 0.01);
        // Four calls, at the published 977 tokens a second.
        assert!((speed.first_token_seconds * 977.0 / 512.0 - 1.0).abs() < 0.05);
        assert!((speed.published_error - 0.25).abs() < 0.01);
    }
}
