//! The float model with a cache, so that a text costs memory by its length and not its square.

use ptero_exir::linalg::Precision;
use ptero_exir::{NodeId, Tensor, execute_batch_with};
use ptero_pipeline::Network;
use ptero_runner_llama::{Role, StateKind};

use super::FloatModel;
use super::batch::{HIDDEN_EXACTLY, Place, inputs};
use super::states::States;
use crate::decoder::{self, Positions, Shape, names};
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
    let later_axes = &network.graph()[input].ty.shape[slot_axis(network, input)? + 1..];
    Some(later_axes.iter().product())
}

/// The axis of the cache `input` that has its slots.
pub(crate) fn slot_axis(network: &Network, input: NodeId) -> Option<usize> {
    match network.inputs().find(|it| it.1 == input)?.0 {
        Role::Keys { .. } => Some(3),
        Role::Values { .. } => Some(2),
        _ => None,
    }
}

/// The position that each used slot of a cache holds after so many `tokens`.
fn held_positions(role: Role, tokens: usize) -> Vec<usize> {
    let ring = match role.state() {
        Some(StateKind::Cache { window: Some(size) }) => size - 1,
        _ => usize::MAX,
    };
    let latest = |slot| slot + (tokens - 1 - slot) / ring * ring;
    (0..tokens.min(ring)).map(latest).collect()
}

/// Texts that grow side by side, and do not see each other. With fixed state, it holds one text.
#[derive(Clone)]
pub(crate) struct FloatCache {
    /// Gives all of the state, and then the last hidden states.
    network: Network,
    precision: Precision,
    dim: usize,
    state: Vec<Tensor>,
    places: Vec<Place>,
}

impl FloatCache {
    /// For texts of `length` tokens.
    pub fn new(model: &FloatModel, length: usize) -> Result<Self, Error> {
        let checkpoint = &model.checkpoint;
        let float = decoder::build(checkpoint, Positions::of_text(length), Shape::whole(1))?;
        let mut outputs = float.state_after;
        outputs.push(names::FINAL_NORM.into());
        Ok(Self {
            network: float.network.exposing(&outputs)?,
            precision: model.precision,
            dim: checkpoint.config.dim,
            state: Vec::new(),
            places: Vec::new(),
        })
    }

    /// Adds `tokens`, of which there is at least one, at `places`.
    pub fn extend(&mut self, tokens: &[u32], places: &[Place]) -> Result<States, Error> {
        let rows = rows_at_once(self.places.len() + tokens.len());
        let mut hidden = Vec::new();
        for call in tokens.chunks(rows).zip(places.chunks(rows)) {
            hidden.extend(Self::extend_each(std::slice::from_mut(self), &[call])?);
        }
        Ok(States::joined(hidden))
    }

    /// Adds one of `calls` to each of `caches`, which have equally many slots. It reads each weight
    /// once, so shorter calls are padded.
    pub(super) fn extend_each(
        caches: &mut [Self],
        calls: &[(&[u32], &[Place])],
    ) -> Result<Vec<States>, Error> {
        let shape = Shape {
            tokens: calls.iter().map(|it| it.0.len()).max().unwrap_or(0),
            past: caches[0].places.len(),
        };
        let step = caches[0].network.resized("step", &shape.sizes())?;
        let mut batch = Vec::new();
        for (cache, &(tokens, places)) in caches.iter_mut().zip(calls) {
            let mut tokens = tokens.to_vec();
            tokens.resize(shape.tokens, 0);
            cache.places.extend(places);
            cache.places.resize(shape.context(), Place::NOWHERE);
            let state = std::mem::take(&mut cache.state);
            batch.push(inputs(
                &step,
                &tokens,
                &cache.places,
                state,
                HIDDEN_EXACTLY,
            )?);
        }
        let outputs = execute_batch_with(step.graph(), batch, caches[0].precision)?;
        let mut states = Vec::new();
        for ((cache, (tokens, _)), mut outputs) in caches.iter_mut().zip(calls).zip(outputs) {
            let mut hidden = outputs.pop().expect("the hidden states").into_real();
            hidden.truncate(tokens.len() * cache.dim);
            states.push(States::new(hidden, cache.dim));
            cache.state = outputs;
        }
        Ok(states)
    }

    /// Hides the tokens of `text` from `position` on, so that others can take their places.
    pub fn forget(&mut self, text: usize, position: usize) {
        for place in &mut self.places {
            if place.text == text && place.position >= position {
                *place = Place::NOWHERE;
            }
        }
    }

    /// What each cache of the network `file` holds after the first `tokens`, in the order of
    /// `Decoder::write_cache`. Fixed state is that after all tokens, so with it `tokens` must be
    /// all or none.
    pub fn prefix(&self, file: &Network, tokens: usize) -> Vec<f32> {
        let inputs = file.inputs().filter(|it| it.0.state().is_some());
        let mut prefix = Vec::new();
        for ((role, input), cache) in inputs.zip(&self.state) {
            if let Some(slot) = elements_per_slot(file, input) {
                let values = cache.to_real();
                let held = held_positions(role, tokens);
                for row in values.chunks_exact(self.places.len() * slot) {
                    prefix.extend(held.iter().flat_map(|at| &row[at * slot..][..slot]));
                }
            } else if tokens > 0 {
                prefix.extend(&*cache.to_real());
            }
        }
        prefix
    }
}
