//! Picks the next token from the logits.

mod logprobs;
mod loops;
mod penalties;
mod rules;
mod scan;
mod settings;

use std::hash::{BuildHasher, RandomState};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Error, Logits};
pub use logprobs::Logprobs;
use penalties::Penalties;
pub use rules::TokenRules;
use scan::{BLOCK, Weigher};
pub use settings::Sampling;

/// Draws the tokens of one answer, and counts them for the penalties. It allocates for its first
/// token only.
#[derive(Debug)]
pub struct Sampler {
    sampling: Sampling,
    rng: ChaCha8Rng,
    penalties: Penalties,
    /// The logits after the bias, the penalties and the mask.
    adjusted: Vec<f32>,
    /// Float logits, quantized so that one algorithm serves both kinds.
    quantized: Vec<u16>,
    tops: Vec<u16>,
    masses: Vec<f32>,
    candidates: Vec<Candidate>,
}

/// Sorts from the best token to the worst, and by id among equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    below_top: u16,
    id: u32,
}

impl Sampler {
    /// Checks the settings and seeds the generator.
    pub fn new(sampling: Sampling) -> Result<Self, Error> {
        sampling.check()?;
        let seed = (sampling.seed).unwrap_or_else(|| RandomState::new().hash_one(0));
        Ok(Self {
            sampling,
            rng: ChaCha8Rng::seed_from_u64(seed),
            penalties: Penalties::default(),
            adjusted: Vec::new(),
            quantized: Vec::new(),
            tops: Vec::new(),
            masses: Vec::new(),
            candidates: Vec::new(),
        })
    }

    /// Names the prompt's tokens, which the repetition penalty applies to as well.
    #[must_use]
    pub fn with_prompt(mut self, prompt: &[u32]) -> Self {
        if self.sampling.penalizes() {
            self.penalties.prompt = prompt.to_vec();
        }
        self
    }

    /// Adds a value to the logits of some tokens. Minus infinity bans a token.
    #[must_use]
    pub fn with_bias(mut self, bias: &[(u32, f32)]) -> Self {
        self.penalties.bias = bias.to_vec();
        self
    }

    /// Replaces the bias, for the next token and those after it.
    pub(crate) fn set_bias(&mut self, bias: impl Iterator<Item = (u32, f32)>) {
        self.penalties.bias.clear();
        self.penalties.bias.extend(bias);
    }

    /// Names the tokens that end an answer, which the loop penalty favours.
    #[must_use]
    pub fn with_stop_ids(mut self, stop_ids: &[u32]) -> Self {
        self.penalties.stop_ids = stop_ids.to_vec();
        self
    }

    /// Picks a token.
    pub fn sample(&mut self, logits: Logits<'_>) -> u32 {
        self.sample_among(logits, None)
    }

    /// Picks one of the tokens whose bit is set in `allowed`, 32 to a word.
    pub(crate) fn sample_among(&mut self, logits: Logits<'_>, allowed: Option<&[u32]>) -> u32 {
        let penalizes = self.sampling.penalizes();
        if logits.is_empty() || !penalizes && self.penalties.bias.is_empty() && allowed.is_none() {
            return self.draw(logits);
        }
        let mut adjusted = std::mem::take(&mut self.adjusted);
        adjusted.clear();
        logits.append_to(&mut adjusted);
        self.penalties.apply(&self.sampling, &mut adjusted);
        if let Some(allowed) = allowed {
            scan::mask(&mut adjusted, allowed);
        }
        let mut token = self.draw(Logits::Float(&adjusted));
        // The lowest code has a tiny weight, and not none.
        if adjusted[token as usize] == f32::NEG_INFINITY {
            token = Logits::Float(&adjusted).argmax();
        }
        if penalizes {
            self.penalties.count(token);
        }
        self.adjusted = adjusted;
        token
    }

    fn draw(&mut self, logits: Logits<'_>) -> u32 {
        let temperature = self.sampling.temperature;
        if temperature == 0.0 || self.sampling.top_k == 1 || logits.is_empty() {
            return logits.argmax();
        }
        match logits {
            Logits::Codes { codes, scale, .. } => self.sample_codes(codes, scale / temperature),
            Logits::Float(values) => {
                const CODES_PER_NAT: f32 = 2048.0;
                let top = scan::highest(values);
                let code = |value: f32| 65535.5 - (top - value) / temperature * CODES_PER_NAT;
                let mut codes = std::mem::take(&mut self.quantized);
                codes.resize(values.len(), 0);
                scan::quantize(values, &mut codes, code);
                let token = self.sample_codes(&codes, CODES_PER_NAT.recip());
                self.quantized = codes;
                token
            }
        }
    }

    fn sample_codes(&mut self, codes: &[u16], nats_per_code: f32) -> u32 {
        let blocks = codes.len().div_ceil(BLOCK);
        self.tops.resize(blocks, 0);
        self.masses.resize(blocks, 0.0);
        self.candidates.clear();
        self.candidates.reserve(codes.len());
        scan::block_tops(codes, &mut self.tops);
        let weigher = Weigher {
            top: self.tops.iter().copied().fold(0, u16::max),
            halvings_per_code: (nats_per_code * std::f32::consts::LOG2_E).clamp(0.0, 100.0),
        };
        let top_p = f64::from(self.sampling.top_p);
        // Min-p is a distance from the best token. At zero it is infinite, and the cast saturates.
        let reach = (-self.sampling.min_p.ln() / nats_per_code) as u16;
        let draw = self.rng.random::<f64>();

        if (1..codes.len()).contains(&self.sampling.top_k) {
            self.gather_top_k(codes, weigher.top);
            if top_p < 1.0 {
                self.keep_mass(0, top_p * mass(&self.candidates, weigher), weigher);
            }
        } else if top_p == 1.0 && self.sampling.min_p > 0.0 {
            self.gather(codes, weigher.top, 0, reach);
        } else {
            scan::block_masses(codes, &self.tops, weigher, &mut self.masses);
            let total: f64 = self.masses.iter().copied().map(f64::from).sum();
            if top_p == 1.0 {
                let (block, rest) = locate(self.masses.iter().copied(), draw * total);
                let start = block * BLOCK;
                let block = codes[start..].iter().take(BLOCK);
                return (start + locate(block.map(|&code| weigher.weight(code)), rest).0) as u32;
            }
            self.gather_nucleus(codes, top_p * total, weigher);
        }
        if self.sampling.min_p > 0.0 {
            self.candidates.retain(|it| it.below_top <= reach);
        }
        let weights = self.candidates.iter().map(|c| c.weight(weigher));
        let (index, _) = locate(weights, draw * mass(&self.candidates, weigher));
        self.candidates[index].id
    }

    fn gather_top_k(&mut self, codes: &[u16], top: u16) {
        let k = self.sampling.top_k;
        // At least k tokens are as good as the k-th best of the blocks' tops.
        let mut reach = u16::MAX;
        if k <= self.tops.len() {
            let blocks = self.tops.iter().map(|&code| Candidate {
                below_top: top - code,
                id: 0,
            });
            self.candidates.extend(blocks);
            reach = self.candidates.select_nth_unstable(k - 1).1.below_top;
            self.candidates.clear();
        }
        self.gather(codes, top, 0, reach);
        self.candidates.select_nth_unstable(k - 1);
        self.candidates.truncate(k);
    }

    /// Takes bands of codes from the top down until they hold `wanted`, and trims the last band.
    fn gather_nucleus(&mut self, codes: &[u16], mut wanted: f64, weigher: Weigher) {
        let band = (3.0 / weigher.halvings_per_code) as u16;
        let mut near = 0u16;
        loop {
            let far = near.saturating_add(band).min(weigher.top);
            let start = self.candidates.len();
            self.gather(codes, weigher.top, near, far);
            let found = mass(&self.candidates[start..], weigher);
            if found >= wanted {
                return self.keep_mass(start, wanted, weigher);
            }
            if far == weigher.top || weigher.weight(weigher.top - far) < 1e-12 {
                return;
            }
            wanted -= found;
            near = far + 1;
        }
    }

    /// Adds the tokens that lie from `near` to `far` codes below the top.
    fn gather(&mut self, codes: &[u16], top: u16, near: u16, far: u16) {
        for (index, (block, block_top)) in codes.chunks(BLOCK).zip(&self.tops).enumerate() {
            if top - block_top > far {
                continue;
            }
            for (id, code) in ((index * BLOCK) as u32..).zip(block) {
                let below_top = top - code;
                if below_top.wrapping_sub(near) <= far - near {
                    self.candidates.push(Candidate { below_top, id });
                }
            }
        }
    }

    /// Of the candidates from `start` on, keeps the fewest best that hold `wanted`. Halving the
    /// range takes linear time, where a sort would be slow on a flat distribution.
    fn keep_mass(&mut self, mut start: usize, mut wanted: f64, weigher: Weigher) {
        while self.candidates.len() - start > 1 {
            let open = &mut self.candidates[start..];
            let half = open.len() / 2;
            let better = mass(open.select_nth_unstable(half).0, weigher);
            if better >= wanted {
                self.candidates.truncate(start + half);
            } else {
                wanted -= better;
                start += half;
            }
        }
    }
}

impl Candidate {
    fn weight(self, weigher: Weigher) -> f32 {
        weigher.weight(weigher.top - self.below_top)
    }
}

fn mass(candidates: &[Candidate], weigher: Weigher) -> f64 {
    let weights = candidates.iter().map(|c| f64::from(c.weight(weigher)));
    weights.sum()
}

/// The index of the weight that `point` falls in, and how far into it. Rounding can put the point
/// past the end, which gives the last weight that is not zero.
fn locate(weights: impl Iterator<Item = f32>, mut point: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        found = (index, point);
        point -= f64::from(weight);
        if point < 0.0 {
            break;
        }
    }
    found
}
