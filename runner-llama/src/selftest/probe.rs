//! The twin's answers that a file carries, for every one of its methods.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Decoder, Error, Logits};

/// The best tokens that an answer keeps. All others count as one.
const TOP_TOKENS: usize = 24;
/// The positions that are compared for each method, if [`MAX_POSITIONS`] allows as many.
const POSITIONS: usize = 16;
/// With [`MAX_TEXT_TOKENS`], this keeps a probe under [`Probe::MAX_BYTES`].
const MAX_POSITIONS: usize = 256;
const MAX_TEXT_TOKENS: usize = 2048;
/// Even the shortest method reads a cache.
const LEAST_CACHED_TOKENS: usize = 8;

/// Calls of each method of a file, with what the twin answered. [`selftest`](crate::selftest())
/// repeats them. It is stored as JSON, and readers skip keys that they do not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// The KL divergence from the answers, in nats, above which a method fails.
    pub(super) max_kl: f64,
    /// Repeated where a case needs more.
    text: Vec<u32>,
    pub(super) cases: Vec<Case>,
}

/// `calls` calls of `width` tokens each, after the first `cached` tokens of the text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Case {
    pub method: String,
    cached: usize,
    pub width: usize,
    pub calls: usize,
    /// Those of the last positions.
    pub answers: Vec<Answer>,
}

/// The most likely tokens, best first, and their probabilities, followed by that of all others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Answer(Vec<u32>, Vec<f32>);

impl Probe {
    /// The key of the named data that holds the probe.
    pub const KEY: &str = "ptero.probe";
    const MAX_BYTES: usize = 200_000;

    /// Records what `twin` answers on `text`. Each of `methods` is a name, the tokens in one call
    /// and a context. A device passes if each stays within `max_kl` of these answers.
    pub fn record(
        twin: &mut Decoder,
        text: &[u32],
        methods: &[(&str, usize, usize)],
        max_kl: f64,
    ) -> Result<Self, Error> {
        let text = text[..text.len().min(MAX_TEXT_TOKENS)].to_vec();
        let positions = (MAX_POSITIONS / methods.len().max(1)).clamp(1, POSITIONS);
        // JSON cannot hold infinity.
        let mut probe = Self {
            max_kl: max_kl.min(f64::MAX),
            text,
            cases: Vec::new(),
        };
        twin.reset();
        for &(method, width, context) in methods {
            // The runner takes a method only once the shorter ones are full.
            let shorter = methods.iter().map(|it| it.2).filter(|&it| it < context);
            let cached = shorter
                .max()
                .unwrap_or(LEAST_CACHED_TOKENS.min(context / 4));
            let cached = cached.min(context.saturating_sub(width));
            let calls = positions
                .div_ceil(width.max(1))
                .min((context - cached) / width.max(1));
            let mut case = Case {
                method: method.into(),
                cached,
                width,
                calls,
                answers: Vec::new(),
            };
            let mut answers = Vec::new();
            probe.run(&case, twin, positions, |logits| {
                answers.push(Answer::of(logits))
            })?;
            case.answers = answers;
            probe.cases.push(case);
        }
        Ok(probe)
    }

    /// The bytes to store under [`Self::KEY`].
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a struct of strings and numbers always serializes")
    }

    /// Parses a stored probe for a model with this context and vocabulary. `None` if it is damaged.
    pub fn from_bytes(bytes: &[u8], context: usize, vocabulary: usize) -> Option<Self> {
        let bytes = Some(bytes).filter(|bytes| bytes.len() <= Self::MAX_BYTES)?;
        let probe: Self = serde_json::from_slice(bytes).ok()?;
        let exist =
            |ids: &[u32]| !ids.is_empty() && ids.iter().all(|&id| (id as usize) < vocabulary);
        let is_whole = |Answer(ids, shares): &Answer| {
            exist(ids)
                && shares.len() == ids.len() + 1
                && shares.iter().all(|it| (0.0..=1.0).contains(it))
        };
        let fits = |case: &Case| {
            let tokens = case.width.saturating_mul(case.calls);
            (1..=tokens).contains(&case.answers.len())
                && tokens.saturating_add(case.cached) <= context
                && case.answers.iter().all(is_whole)
        };
        let has_cases = (1..=MAX_POSITIONS).contains(&probe.cases.len());
        (has_cases && exist(&probe.text) && probe.cases.iter().all(fits)).then_some(probe)
    }

    /// Makes the calls of `case`, and hands `visit` the logits of the last `positions`. `decoder`
    /// holds a beginning of the text, or nothing. Gives the time of the calls alone.
    pub(super) fn run(
        &self,
        case: &Case,
        decoder: &mut Decoder,
        positions: usize,
        mut visit: impl FnMut(Logits<'_>),
    ) -> Result<Duration, Error> {
        let total = case.cached + case.width * case.calls;
        let text: Vec<u32> = self.text.iter().copied().cycle().take(total).collect();
        if text.len() < total || case.width == 0 {
            return Err(Error::EmptyPrompt);
        }
        // LongRoPE must not change its frequencies between the calls.
        decoder.assume_len(total);
        decoder.rewind(case.cached);
        if let missing @ [_, ..] = &text[decoder.tokens().len()..case.cached] {
            decoder.feed(missing)?;
        }
        let (start, mut visiting, mut left) = (Instant::now(), Duration::ZERO, total - case.cached);
        for call in text[case.cached..].chunks(case.width) {
            decoder.feed_each(call, |_, logits| {
                left -= 1;
                if left < positions {
                    let start = Instant::now();
                    visit(logits);
                    visiting += start.elapsed();
                }
            })?;
        }
        decoder.assume_len(0);
        Ok(start.elapsed().saturating_sub(visiting))
    }
}

impl Answer {
    fn of(logits: Logits<'_>) -> Self {
        let values = logits.to_vec();
        let mut ids: Vec<u32> = (0..values.len() as u32).collect();
        ids.sort_by(|&a, &b| values[b as usize].total_cmp(&values[a as usize]));
        ids.truncate(TOP_TOKENS);
        let shares = shares(logits, &ids).iter().map(|&it| it as f32).collect();
        Self(ids, shares)
    }

    /// The KL divergence of `logits` from this answer, and whether they pick the same token.
    pub fn compare(&self, logits: Logits<'_>) -> (f64, bool) {
        let expected = self.1.iter().map(|&share| f64::from(share));
        let terms = expected
            .zip(shares(logits, &self.0))
            .filter(|&(p, _)| p > 0.0);
        // `max` also replaces what is no number, so that broken logits are far off.
        let kl: f64 = terms
            .map(|(p, q)| p * (p.ln() - q.max(f64::MIN_POSITIVE).ln()))
            .sum();
        (kl.max(0.0), logits.argmax() == self.0[0])
    }
}

/// The probability of each of `ids`, then of all other tokens together.
fn shares(logits: Logits<'_>, ids: &[u32]) -> Vec<f64> {
    let values = logits.to_vec();
    let top = values[logits.argmax() as usize];
    let mut weights: Vec<f64> = values.iter().map(|it| f64::from(it - top).exp()).collect();
    let total: f64 = weights.iter().sum();
    let named = ids
        .iter()
        .map(|&id| std::mem::take(&mut weights[id as usize]) / total);
    let mut shares: Vec<f64> = named.collect();
    shares.push(weights.iter().sum::<f64>() / total);
    shares
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn the_divergence_follows_its_definition_and_broken_logits_are_far_off() {
        let answer = Answer::of(Logits::Float(&[0.5, 0.25, 0.25].map(f32::ln)));
        let (kl, agrees) = answer.compare(Logits::Float(&[0.25, 0.5, 0.25].map(f32::ln)));
        assert!((kl - 0.25 * 2_f64.ln()).abs() < 1e-6 && !agrees);
        for broken in [f32::NAN, f32::INFINITY] {
            assert!(answer.compare(Logits::Float(&[broken, 0.0, 0.0])).0 > 100.0);
        }
    }

    fn largest() -> Probe {
        let answer = Answer(
            vec![4_000_000; TOP_TOKENS],
            vec![1.234_567_8e-5; TOP_TOKENS + 1],
        );
        let method = "prefill_forward_16384".to_owned();
        let case = Case {
            method,
            cached: 8,
            width: 16,
            calls: 1,
            answers: vec![answer; POSITIONS],
        };
        Probe {
            max_kl: 0.03,
            text: vec![4_000_000; MAX_TEXT_TOKENS],
            cases: vec![case; MAX_POSITIONS / POSITIONS],
        }
    }

    #[test]
    fn the_largest_probe_fits_and_one_for_another_model_is_refused() {
        let bytes = largest().to_bytes();
        assert_eq!(Probe::from_bytes(&bytes, 24, 1 << 22), Some(largest()));
        assert_eq!(Probe::from_bytes(&bytes, 23, 1 << 22), None);
        assert_eq!(Probe::from_bytes(&bytes, 24, 4_000_000), None);
    }

    #[test]
    fn a_probe_that_parses_after_damage_can_be_compared() {
        let (mut probe, logits) = (largest(), [0.5; 30]);
        (probe.text, probe.cases) = (vec![1, 2], probe.cases[..1].to_vec());
        probe.cases[0].answers = vec![Answer::of(Logits::Float(&logits))];
        let (mut random, mut parsed) = (rand_chacha::ChaCha8Rng::seed_from_u64(0), 0);
        for _ in 0..2000 {
            let mut bytes = probe.to_bytes();
            let at = random.random_range(0..bytes.len());
            bytes[at] = b"0123456789,-e"[random.random_range(0..13)];
            for case in Probe::from_bytes(&bytes, 24, 30)
                .iter()
                .flat_map(|it| &it.cases)
            {
                assert!(
                    case.answers[0]
                        .compare(Logits::Float(&logits))
                        .0
                        .is_finite()
                );
                parsed += 1;
            }
        }
        assert!((100..1900).contains(&parsed), "{parsed}");
    }
}
