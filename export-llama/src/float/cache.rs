//! The float model with a cache, so that a text costs memory by its length and not its square.

use ptero_exir::{NodeId, Tensor, execute};
use ptero_pipeline::Network;

use super::batch::{HIDDEN_EXACTLY, Place, inputs};
use super::states::States;
use crate::decoder::{self, Checkpoint, PAST, Positions, Shape, names};
use crate::error::Error;

/// The attention scores of one head that a call should stay within.
const SCORES_AT_ONCE: usize = 1 << 20;
/// Each call reads every weight, so fewer rows would be slow.
const LEAST_ROWS: usize = 64;
pub(super) const MOST_ROWS: usize = 512;

/// The tokens in one call, for a text of `length`.
pub(crate) fn rows_at_once(length: usize) -> usize {
    (SCORES_AT_ONCE / length).clamp(LEAST_ROWS, MOST_ROWS)
}

/// The elements that one token takes in each row of the cache `input`. Fixed state has no slots.
pub(crate) fn elements_per_slot(network: &Network, input: NodeId) -> Option<usize> {
    let slots = network.axis(input, PAST)?;
    Some(
        network.graph()[input].ty.shape[slots + 1..]
            .iter()
            .product(),
    )
}

/// Texts that grow side by side, and do not see each other.
pub(crate) struct FloatCache {
    /// Gives all of the state, and then the last hidden states.
    network: Network,
    dim: usize,
    state: Vec<Tensor>,
    places: Vec<Place>,
}

impl FloatCache {
    /// For texts of `length` tokens.
    pub fn new(checkpoint: &Checkpoint, length: usize) -> Result<Self, Error> {
        let float = decoder::build(checkpoint, Positions::of_text(length), Shape::whole(1))?;
        let mut outputs = float.state_after;
        outputs.push(names::FINAL_NORM.into());
        Ok(Self {
            network: float.network.exposing(&outputs)?,
            dim: checkpoint.config.dim,
            state: Vec::new(),
            places: Vec::new(),
        })
    }

    /// Adds `tokens`, of which there is at least one, at `places`.
    pub fn extend(&mut self, tokens: &[u32], places: &[Place]) -> Result<States, Error> {
        let rows = rows_at_once(self.places.len() + tokens.len());
        let mut hidden = Vec::new();
        for (tokens, places) in tokens.chunks(rows).zip(places.chunks(rows)) {
            let shape = Shape {
                tokens: tokens.len(),
                past: self.places.len(),
            };
            let step = self.network.resized("step", &shape.sizes())?;
            self.places.extend(places);
            let state = std::mem::take(&mut self.state);
            let inputs = inputs(&step, tokens, &self.places, state, HIDDEN_EXACTLY)?;
            self.state = execute(step.graph(), inputs)?;
            hidden.extend(self.state.pop().expect("the hidden states").into_real());
        }
        Ok(States::new(hidden, self.dim))
    }

    /// Hides the tokens of `text` from `position` on, so that others can take their places.
    pub fn forget(&mut self, text: usize, position: usize) {
        for place in &mut self.places {
            if place.text == text && place.position >= position {
                *place = Place::NOWHERE;
            }
        }
    }

    /// The first `tokens` slots of every cache, in the order of `Decoder::write_cache`.
    pub fn prefix(&self, tokens: usize) -> Vec<f32> {
        let inputs = self.network.inputs().filter(|it| it.0.state().is_some());
        let mut prefix = Vec::new();
        for ((_, input), cache) in inputs.zip(&self.state) {
            if let Some(slot) = elements_per_slot(&self.network, input) {
                let values = cache.to_real();
                let rows = values.chunks_exact(self.places.len() * slot);
                prefix.extend(rows.flat_map(|row| &row[..tokens * slot]));
            }
        }
        prefix
    }
}
