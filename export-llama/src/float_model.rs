//! The unquantized model, which every measurement refers to.

use ndarray::{Array2, ArrayView2, Axis};
use ptero_exir::{Graph, Tensor, execute_batch, linalg};

use crate::Error;
use crate::decoder::Checkpoint;
use crate::decoder::{self, Shape, names};
use crate::float_cache::{FloatCache, MOST_ROWS};
use crate::window::{HIDDEN_EXACTLY, Window};

/// Rows of logits that are in memory at once.
const ROWS_AT_ONCE: usize = 128;

/// A checkpoint run as it is, in `f32`. Weights are read as they are needed, at every call.
#[derive(Clone, Debug)]
pub struct FloatModel {
    checkpoint: Checkpoint,
}

/// The last hidden state of each position, which is far smaller than its logits.
pub(crate) struct States(Array2<f32>);

/// The output projection, in memory.
pub(crate) struct Head {
    weights: Array2<f32>,
    cap: Option<f32>,
}

impl FloatModel {
    /// Reads no weight.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self {
            checkpoint: checkpoint.clone(),
        }
    }

    /// The logits after each of `tokens`, as `[tokens, vocabulary]`, with the first token at
    /// `first_position`.
    pub fn logits(&self, tokens: &[u32], first_position: usize) -> Result<Vec<f32>, Error> {
        let window = Window {
            first_position,
            ..Window::of(tokens)
        };
        let states = self.states(&[window])?.remove(0);
        let logits = self.head()?.logits(states.0.view());
        Ok(logits.into_raw_vec_and_offset().0)
    }

    /// Runs short windows of one length together, so that each weight is read once, and a long
    /// one piece by piece.
    pub(crate) fn states(&self, windows: &[Window]) -> Result<Vec<States>, Error> {
        let length = windows.first().map_or(0, Window::len);
        let last_start = windows.iter().map(|window| window.first_position).max();
        let context = last_start.unwrap_or(0) + length;
        if length > MOST_ROWS {
            let run = |it: &Window| {
                FloatCache::new(&self.checkpoint, context)?.extend(&it.texts.concat(), &it.places())
            };
            return windows.iter().map(run).collect();
        }
        let graph = self.body(context, length)?;
        let inputs = windows.iter().map(|it| it.inputs(&graph, HIDDEN_EXACTLY));
        let outputs = execute_batch(&graph, inputs.collect::<Result<_, _>>()?)?;
        let dim = self.checkpoint.config.dim;
        let states = outputs.into_iter().flatten().map(Tensor::into_real);
        Ok(states.map(|values| States(matrix(values, dim))).collect())
    }

    pub(crate) fn head(&self) -> Result<Head, Error> {
        let weights = self.checkpoint.head.load_real()?;
        Ok(Head {
            weights: matrix(weights, self.checkpoint.config.dim),
            cap: self.checkpoint.config.logit_cap,
        })
    }

    fn body(&self, context: usize, length: usize) -> Result<Graph, ptero_exir::Error> {
        let whole = decoder::build(&self.checkpoint, context, Shape::window(length))?;
        decoder::with_outputs(&whole, &[names::FINAL_NORM.to_owned()])
    }
}

impl States {
    pub fn new(values: Vec<f32>, positions: usize) -> Self {
        let dim = values.len() / positions;
        Self(matrix(values, dim))
    }

    pub fn select(&self, positions: &[usize]) -> Self {
        Self(self.0.select(Axis(0), positions))
    }
}

impl Head {
    fn logits(&self, states: ArrayView2<f32>) -> Array2<f32> {
        let logits = linalg::product(states, self.weights.t());
        match self.cap {
            Some(cap) => logits.mapv_into(|logit| cap * (logit / cap).tanh()),
            None => logits,
        }
    }

    /// The logits of each position from `first` on, computed as they are asked for.
    pub fn rows<'a>(
        &'a self,
        states: &'a States,
        first: usize,
    ) -> impl Iterator<Item = Vec<f32>> + 'a {
        let (_, wanted) = states.0.view().split_at(Axis(0), first);
        (0..wanted.nrows())
            .step_by(ROWS_AT_ONCE)
            .flat_map(move |start| {
                let end = wanted.nrows().min(start + ROWS_AT_ONCE);
                let logits = self.logits(wanted.slice(ndarray::s![start..end, ..]));
                (0..logits.nrows()).map(move |row| logits.row(row).to_vec())
            })
    }
}

fn matrix(values: Vec<f32>, columns: usize) -> Array2<f32> {
    Array2::from_shape_vec((values.len() / columns, columns), values).expect("whole rows")
}
