//! The float model with a cache, so that a text costs memory by its length and not its square.

use ptero_exir::{Graph, Tensor, execute};

use crate::Error;
use crate::decoder::Checkpoint;
use crate::decoder::{self, Shape, names};
use crate::float_model::States;
use crate::window::{self, HIDDEN_EXACTLY, Place};

/// The attention scores of one head that a call should stay within.
const SCORES_AT_ONCE: usize = 1 << 20;
/// Each call reads every weight, so fewer rows would be slow.
const LEAST_ROWS: usize = 64;
pub(crate) const MOST_ROWS: usize = 512;

/// The tokens in one call, for a text of `length`.
pub(crate) fn rows_at_once(length: usize) -> usize {
    (SCORES_AT_ONCE / length).clamp(LEAST_ROWS, MOST_ROWS)
}

/// Texts that grow side by side, and do not see each other.
pub(crate) struct FloatCache {
    /// Gives each whole cache, then the last hidden states.
    graph: Graph,
    caches: Vec<Tensor>,
    places: Vec<Place>,
}

impl FloatCache {
    /// For positions below `context`.
    pub fn new(checkpoint: &Checkpoint, context: usize) -> Result<Self, Error> {
        let graph = decoder::build(checkpoint, context, Shape::window(1))?;
        let mut outputs = crate::calibration::whole_caches(&graph);
        outputs.push(names::FINAL_NORM.into());
        Ok(Self {
            graph: decoder::with_outputs(&graph, &outputs)?,
            caches: Vec::new(),
            places: Vec::new(),
        })
    }

    /// Adds `tokens`, of which there is at least one, at `places`.
    pub fn extend(&mut self, tokens: &[u32], places: &[Place]) -> Result<States, Error> {
        let rows = rows_at_once(self.places.len() + tokens.len());
        let mut states = Vec::new();
        for (tokens, places) in tokens.chunks(rows).zip(places.chunks(rows)) {
            let shape = Shape {
                tokens: tokens.len(),
                past: self.places.len(),
            };
            let graph = decoder::reshape(&self.graph, "step", shape)?;
            self.places.extend(places);
            let caches = std::mem::take(&mut self.caches);
            let inputs = window::inputs(&graph, tokens, &self.places, caches, HIDDEN_EXACTLY)?;
            self.caches = execute(&graph, inputs)?;
            states.extend(self.caches.pop().expect("the states").into_real());
        }
        Ok(States::new(states, tokens.len()))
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
        let roles = decoder::roles(&self.graph).inputs;
        let mut prefix = Vec::new();
        for (role, cache) in roles.iter().filter(|it| it.is_cache()).zip(&self.caches) {
            let (cell, values) = (window::cell_len(*role, cache.shape()), cache.to_real());
            let rows = values.chunks_exact(self.places.len() * cell);
            prefix.extend(rows.flat_map(|row| &row[..tokens * cell]));
        }
        prefix
    }
}
