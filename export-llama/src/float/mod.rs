//! The unquantized model, which every measurement refers to.
//!
//! It runs a text as `transformers` does. Its tables of positions are made for that text alone, so
//! it shares no mistake with the way in which a file serves every length.

mod batch;
mod cache;
mod drafts;
mod states;

use ptero_exir::linalg::Precision;
use ptero_exir::{Graph, Tensor, execute_batch_with};
use ptero_pipeline::Size;

use crate::decoder::{self, Checkpoint, Positions, Shape, names};
use crate::error::Error;
pub(crate) use batch::{
    Batch, HIDDEN_EXACTLY, HIDDEN_IN_CODES, Place, after, inputs, pack, set_positions,
};
use cache::MOST_ROWS;
pub(crate) use cache::{FloatCache, elements_per_slot, rows_at_once, slot_axis};
pub(crate) use drafts::{Draft, DraftChecker};
pub(crate) use states::{Head, Prefixes, States};

const FEW_BITS: f64 = 6.0;

/// A checkpoint run as it is, in `f32`. Weights are read as they are needed, at every call.
#[derive(Clone, Debug)]
pub struct FloatModel {
    checkpoint: Checkpoint,
    precision: Precision,
}

impl FloatModel {
    /// Reads no weight.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self {
            checkpoint: checkpoint.clone(),
            precision: Precision::Full,
        }
    }

    /// What an export's twin is held against. Beside weights of few bits, products of 16-bit
    /// integers are as good as exact; `docs/quality-check.md` has their error.
    pub(crate) fn for_check(checkpoint: &Checkpoint, size: &Size) -> Self {
        let mut model = Self::new(checkpoint);
        if size.bits_per_weight() < FEW_BITS {
            model.precision = Precision::Estimate;
        }
        model
    }

    /// The graph for one token at position 0, whose constants are all of the model's weights.
    pub fn graph(&self) -> Result<Graph, Error> {
        let float = decoder::build(&self.checkpoint, Positions::of_text(1), Shape::whole(1))?;
        Ok(float.network.graph().clone())
    }

    /// The logits after each of `tokens`, as `[tokens, vocabulary]`, with the first token at
    /// `first_position`.
    pub fn logits(&self, tokens: &[u32], first_position: usize) -> Result<Vec<f32>, Error> {
        let batch = Batch {
            first_position,
            ..Batch::of(tokens)
        };
        let states = self.states(&[batch])?.remove(0);
        Ok(self
            .head()?
            .rows(&states, 0..tokens.len())
            .flatten()
            .collect())
    }

    /// Runs short batches of one length together, so that each weight is read once, and a long
    /// one piece by piece.
    pub(crate) fn states(&self, batches: &[Batch]) -> Result<Vec<States>, Error> {
        let length = batches.first().map_or(0, Batch::len);
        let last_start = batches.iter().map(|batch| batch.first_position).max();
        let context = last_start.unwrap_or(0) + length;
        if length > MOST_ROWS {
            let empty = FloatCache::new(self, context)?;
            let run = |batch: &Batch| {
                let tokens = batch.texts.concat();
                let places = batch.places();
                // Fixed state keeps texts apart only within a first call.
                let is_apart = self.checkpoint.config.has_fixed_state();
                let mut rest = &tokens[..];
                let mut parts = Vec::new();
                for places in places.chunk_by(|a, b| a.text == b.text || !is_apart) {
                    let own = rest.split_off(..places.len()).expect("a token a place");
                    parts.push(empty.clone().extend(own, places)?);
                }
                Ok(States::joined(parts))
            };
            return batches.iter().map(run).collect();
        }
        let positions = Positions::of_text(context);
        let whole = decoder::build(&self.checkpoint, positions, Shape::whole(length))?;
        let body = whole.network.exposing(&[names::FINAL_NORM.into()])?;
        let inputs = batches.iter().map(|it| it.inputs(&body, HIDDEN_EXACTLY));
        let outputs = execute_batch_with(
            body.graph(),
            inputs.collect::<Result<_, _>>()?,
            self.precision,
        )?;
        let states = outputs.into_iter().flatten().map(Tensor::into_real);
        Ok(states
            .map(|it| States::new(it, self.checkpoint.config.dim))
            .collect())
    }

    /// Runs `text`, and also gives its cache.
    pub(crate) fn run(&self, text: &[u32]) -> Result<(States, FloatCache), Error> {
        let mut cache = FloatCache::new(self, text.len())?;
        let states = cache.extend(text, &Place::of_text(0, 0..text.len()))?;
        Ok((states, cache))
    }

    /// Runs `text`, and a second time as far as LongRoPE takes a beginning of it for short.
    pub(crate) fn prefixes(&self, text: &[u32]) -> Result<Prefixes, Error> {
        let positions = Positions::up_to(text.len(), &self.checkpoint.config);
        let short = positions
            .short_tokens()
            .map(|tokens| self.run(&text[..tokens]));
        Ok(Prefixes {
            short: short.transpose()?.map(|(states, _)| states),
            whole: self.run(text)?.0,
        })
    }

    pub(crate) fn head(&self) -> Result<Head, Error> {
        let config = &self.checkpoint.config;
        let weights = self.checkpoint.head.load_real()?;
        Ok(Head::new(
            weights,
            config.dim,
            config.logit_cap,
            self.precision,
        ))
    }
}
