//! The sampler's passes over the whole vocabulary, written so that the compiler vectorizes them.
//!
//! They use no fused or reordered arithmetic, so every CPU gives the same bits.

#![allow(unsafe_code)]

/// Tokens are summarized in blocks of this many, so that later passes can skip most of them.
pub(super) const BLOCK: usize = 128;
const LANES: usize = 16;
/// A block this many halvings below the best token adds less than f32's rounding to the total.
const NEGLIGIBLE: f32 = 40.0;

/// Turns a code into its probability relative to the best token's.
#[derive(Clone, Copy)]
pub(super) struct Weigher {
    pub top: u16,
    /// How many times the probability halves from one code to the next lower one.
    pub halvings_per_code: f32,
}

impl Weigher {
    #[inline(always)]
    fn halvings(self, code: u16) -> f32 {
        f32::from(self.top.wrapping_sub(code)) * self.halvings_per_code
    }

    /// Two to the power of minus the halvings, within 1.2e-4 of its value.
    #[inline(always)]
    pub fn weight(self, code: u16) -> f32 {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let halvings = self.halvings(code);
        let halvings = if halvings < 100.0 { halvings } else { 100.0 };
        let rounded = ROUNDER - halvings;
        let rest = (ROUNDER - rounded) - halvings;
        let power = 1.0 + rest * (0.693_282_9 + rest * (0.242_211 + rest * 0.055_008_93));
        f32::from_bits(power.to_bits().wrapping_add(rounded.to_bits() << 23))
    }
}

/// Runs `pass` compiled for the widest vectors that this CPU has.
#[inline(always)]
fn vectorized(pass: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw")]
        fn avx512(pass: impl FnOnce()) {
            pass();
        }
        #[target_feature(enable = "avx2")]
        fn avx2(pass: impl FnOnce()) {
            pass();
        }
        if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
            // SAFETY: both features were just detected.
            return unsafe { avx512(pass) };
        }
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the feature was just detected.
            return unsafe { avx2(pass) };
        }
    }
    pass();
}

/// The highest value that is a number.
pub(super) fn highest(values: &[f32]) -> f32 {
    let mut lanes = [f32::NEG_INFINITY; LANES];
    let (groups, rest) = values.as_chunks::<LANES>();
    vectorized(
        #[inline(always)]
        || {
            for group in groups {
                for (lane, &value) in lanes.iter_mut().zip(group) {
                    *lane = if value > *lane { value } else { *lane };
                }
            }
        },
    );
    let candidates = lanes.iter().chain(rest).copied();
    candidates.fold(f32::NEG_INFINITY, f32::max)
}

/// Writes `code(value) as u16` for each value.
pub(super) fn quantize(values: &[f32], codes: &mut [u16], code: impl Fn(f32) -> f32) {
    vectorized(
        #[inline(always)]
        || {
            for (&value, out) in values.iter().zip(codes) {
                // A saturating cast does not vectorize, and these comparisons do.
                let code = code(value);
                let code = if code > 0.0 { code } else { 0.0 };
                let code = if code < 65535.0 { code } else { 65535.0 };
                // SAFETY: the comparisons leave a number from 0 to 65535, and turn NaN into 0.
                *out = unsafe { code.to_int_unchecked::<i32>() } as u16;
            }
        },
    );
}

/// Sets the logits whose bit in `allowed` is clear to minus infinity, and keeps the others above it.
pub(super) fn mask(logits: &mut [f32], allowed: &[u32]) {
    vectorized(
        #[inline(always)]
        || {
            for (group, &word) in logits.chunks_mut(u32::BITS as usize).zip(allowed) {
                for (bit, logit) in group.iter_mut().enumerate() {
                    let kept = if *logit > f32::MIN { *logit } else { f32::MIN };
                    let is_allowed = word.wrapping_shr(bit as u32) & 1 == 1;
                    *logit = if is_allowed { kept } else { f32::NEG_INFINITY };
                }
            }
        },
    );
}

/// Writes each block's highest code.
pub(super) fn block_tops(codes: &[u16], tops: &mut [u16]) {
    vectorized(
        #[inline(always)]
        || {
            let (blocks, rest) = codes.as_chunks::<BLOCK>();
            for (block, top) in blocks.iter().zip(&mut *tops) {
                *top = block.iter().copied().fold(0, u16::max);
            }
            if let Some(&top) = rest.iter().max() {
                tops[blocks.len()] = top;
            }
        },
    );
}

/// Writes the sum of each block's weights.
pub(super) fn block_masses(codes: &[u16], tops: &[u16], weigher: Weigher, masses: &mut [f32]) {
    vectorized(
        #[inline(always)]
        || {
            let (blocks, rest) = codes.as_chunks::<BLOCK>();
            for ((block, &top), mass) in blocks.iter().zip(tops).zip(&mut *masses) {
                *mass = if weigher.halvings(top) < NEGLIGIBLE {
                    block_mass(block, weigher)
                } else {
                    0.0
                };
            }
            if !rest.is_empty() {
                masses[blocks.len()] = rest.iter().map(|&code| weigher.weight(code)).sum();
            }
        },
    );
}

#[inline(always)]
fn block_mass(block: &[u16; BLOCK], weigher: Weigher) -> f32 {
    let mut weights = [0.0; BLOCK];
    for (weight, &code) in weights.iter_mut().zip(block) {
        *weight = weigher.weight(code);
    }
    let mut lanes = [0.0; LANES];
    for group in weights.as_chunks::<LANES>().0 {
        for (lane, weight) in lanes.iter_mut().zip(group) {
            *lane += weight;
        }
    }
    lanes.iter().sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_follow_the_exponential() {
        let weigher = Weigher {
            top: u16::MAX,
            halvings_per_code: 0.0013,
        };
        for code in 0..=u16::MAX {
            let exact = (-f64::from(weigher.halvings(code))).exp2();
            let ratio = f64::from(weigher.weight(code)) / exact;
            assert!((ratio - 1.0).abs() < 1.2e-4, "code {code}: {ratio}");
        }
    }
}
