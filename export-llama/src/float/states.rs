//! The last hidden states of a text, and the logits that they give.

use std::ops::Range;

use ndarray::{Array2, Axis, s};
use ptero_exir::linalg::Precision;

/// Rows of logits that are in memory at once.
const ROWS_AT_ONCE: usize = 128;

/// The last hidden state of each position, which is far smaller than its logits.
pub(crate) struct States(Array2<f32>);

/// The states of every beginning of a text. With LongRoPE, those of the short beginnings differ
/// from the whole text's at the same positions.
pub(crate) struct Prefixes {
    pub whole: States,
    pub short: Option<States>,
}

/// The output projection, in memory.
pub(crate) struct Head {
    weights: Array2<f32>,
    cap: Option<f32>,
    precision: Precision,
}

impl States {
    pub(super) fn new(values: Vec<f32>, dim: usize) -> Self {
        Self(matrix(values, dim))
    }

    /// The rows of `parts`, of which there is at least one, in their order.
    pub(super) fn joined(parts: impl IntoIterator<Item = Self>) -> Self {
        let parts = Vec::from_iter(parts);
        let views = Vec::from_iter(parts.iter().map(|part| part.0.view()));
        Self(ndarray::concatenate(Axis(0), &views).expect("rows of one width"))
    }

    pub fn len(&self) -> usize {
        self.0.nrows()
    }

    pub fn select(&self, positions: &[usize]) -> Self {
        Self(self.0.select(Axis(0), positions))
    }
}

impl Prefixes {
    /// The states in the text that ends after `length` tokens.
    pub fn of_length(&self, length: usize) -> &States {
        let short = self.short.as_ref().filter(|short| length <= short.len());
        short.unwrap_or(&self.whole)
    }
}

impl Head {
    pub(super) fn new(
        weights: Vec<f32>,
        dim: usize,
        cap: Option<f32>,
        precision: Precision,
    ) -> Self {
        let weights = matrix(weights, dim);
        Self {
            weights,
            cap,
            precision,
        }
    }

    /// The logits of each of `positions`, computed as they are asked for.
    pub fn rows<'a>(
        &'a self,
        states: &'a States,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Vec<f32>> + 'a {
        let end = positions.end;
        positions.step_by(ROWS_AT_ONCE).flat_map(move |start| {
            let states = states.0.slice(s![start..end.min(start + ROWS_AT_ONCE), ..]);
            let mut logits = self.precision.product(states, self.weights.t());
            if let Some(cap) = self.cap {
                logits.mapv_inplace(|logit| cap * (logit / cap).tanh());
            }
            (0..logits.nrows()).map(move |row| logits.row(row).to_vec())
        })
    }

    /// For each of `positions`, the logits of the text that ends there. A runner gives these.
    pub fn rows_as_written<'a>(
        &'a self,
        text: &'a Prefixes,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Vec<f32>> + 'a {
        let short = text.short.as_ref().map_or(0, States::len);
        let crossing = short.clamp(positions.start, positions.end);
        let before = self.rows(text.of_length(short), positions.start..crossing);
        before.chain(self.rows(&text.whole, crossing..positions.end))
    }
}

fn matrix(values: Vec<f32>, columns: usize) -> Array2<f32> {
    Array2::from_shape_vec((values.len() / columns, columns), values).expect("whole rows")
}
