//! What a token takes from a head's state: `exp(-A · softplus(z)) - 1`, which lies from -1 to 0.
//!
//! A slow head loses a ten-thousandth of its state at each token, and an error in that adds up.
//! The NPU's exponential errs by three times as much, and its softplus and logarithm are worse. So
//! small values stay precise relative to their size, and the exponential serves only large ones.

use std::sync::Arc;

use ptero_exir::BinaryOp::{Add, Mul, Sub};
use ptero_exir::{Builder, Error, NodeId};
use ptero_pipeline::{Calibrated, Part};

use crate::decoder::mixer::bounded::{Bounded, negative, positive, signed};

/// `ln(1 + t) / t` in powers of `t`, within 1e-5 from 0 to 1.
const LOG_RATIO: [f32; 6] = [
    0.999_992, -0.499_374, 0.325_303, -0.210_309, 0.101_511, -0.023_982,
];
/// Up to this rate, `exp(-rate)` is `1 - rate + rate² / 2` within a third of a code.
const SLOW: f32 = 1.0 / 32.0;
/// From this rate on, less than a code of the state is left.
const INSTANT: f32 = 12.0;
const MOST_LOGIT: f32 = 64.0;

/// From the logits `z`, as `[1, tokens, heads]`, to each token's loss.
#[derive(Debug)]
pub(super) struct Decay {
    /// `ln A` for each head.
    pub log_rates: ptero_exir::Constant,
}

impl Part for Decay {
    fn build(
        &self,
        g: &mut Builder,
        inputs: &[NodeId],
        _: Calibrated,
    ) -> Result<Vec<NodeId>, Error> {
        let z = inputs[0];
        let b = &mut Bounded::like(g, z);
        // With `t = exp(-|z|)`, softplus is `exp(min(z, 0)) · (max(z, 0) + exp(-max(z, 0)) · L(t))`.
        let above = b.relu("above", z, positive(MOST_LOGIT))?;
        let below = b.sub("below", z, above, negative(2.0 * INSTANT))?;
        let above_negated = b.sub("above_negated", below, z, negative(INSTANT))?;
        let of_above = b.exp("of_above", above_negated)?;
        let half_below = b.with_number("half_below", below, Mul, 0.5, negative(INSTANT))?;
        let root = b.exp("root", half_below)?;
        let of_below = b.mul("of_below", root, root, positive(1.0))?;
        let t = b.mul("t", of_above, of_below, positive(1.0))?;
        let ratio = negated_log_ratio(b, t)?;
        let tail = b.mul("tail", of_above, ratio, negative(1.0))?;
        let factor = b.sub("factor", tail, above, negative(MOST_LOGIT))?;

        // `A · exp(min(z, 0))` spans more than 16 bits, and its square root does not.
        let roots = self.log_rates.load_real()?.into_iter();
        let roots: Arc<[f32]> = roots.map(|log_rate| (log_rate / 2.0).exp()).collect();
        let largest = positive(roots.iter().copied().fold(1.0, f32::max));
        let shape = [roots.len()];
        let roots = b.constant("roots", &shape, largest, move |head| roots[head])?;
        let root = b.mul("scaled_root", root, roots, largest)?;
        let partial = b.mul("partial", factor, root, negative(MOST_LOGIT / 2.0))?;
        let exponent = b.mul("exponent", partial, root, negative(INSTANT))?;

        // The encoding cuts off a fast rate by itself.
        let slow = match b.is_quantized {
            true => b.mul("slow", partial, root, negative(SLOW))?,
            false => {
                let raised = b.with_number("raised", exponent, Add, SLOW, signed(INSTANT))?;
                let margin = b.relu("margin", raised, positive(SLOW))?;
                b.with_number("slow", margin, Sub, SLOW, negative(SLOW))?
            }
        };
        let half = b.with_number("half", slow, Mul, 0.5, negative(SLOW))?;
        let series = b.with_number("series", half, Add, 1.0, positive(1.0))?;
        let slow_loss = b.mul("slow_loss", slow, series, negative(SLOW))?;

        let left = b.exp("left", exponent)?;
        let at_slow = 1.0 - SLOW + SLOW * SLOW / 2.0;
        let at_slow = b.constant("at_slow", &[1], positive(at_slow), move |_| at_slow)?;
        let beyond = b.sub("beyond", at_slow, left, signed(1.0))?;
        let fast_loss = b.relu("fast_loss", beyond, positive(1.0))?;
        Ok(vec![b.sub("loss", slow_loss, fast_loss, negative(1.0))?])
    }
}

/// `-ln(1 + t) / t`, by Horner's rule.
fn negated_log_ratio(b: &mut Bounded, t: NodeId) -> Result<NodeId, Error> {
    let range = signed(1.0);
    let degree = LOG_RATIO.len() - 1;
    let mut sum = b.constant("highest", &[1], range, move |_| -LOG_RATIO[degree])?;
    for power in (0..degree).rev() {
        let raised = b.mul(&format!("raised{power}"), t, sum, range)?;
        sum = b.with_number(&format!("sum{power}"), raised, Sub, LOG_RATIO[power], range)?;
    }
    Ok(sum)
}
