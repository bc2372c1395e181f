//! Lets the float model write calibration text itself.
//!
//! All texts advance together: each is one row of a call, they share one growing cache, and the
//! mask shows each row only its own slots. So a step reads the weights once for all of them.

use ptero_exir::execute;
use ptero_pipeline::{Error, relative_probability};
use ptero_runner_llama::Logits;
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{Rng, SeedableRng};

use crate::decoder::{Float, Shape, names};
use crate::float::{Batch, HIDDEN_EXACTLY, Place, inputs};

#[derive(Debug, Default)]
pub(super) struct Continuations {
    /// Each beginning with what the model added.
    pub texts: Vec<Vec<u32>>,
    pub new_tokens: usize,
}

/// Samples up to `steps` tokens after each of `beginnings`, which are not empty. `float` has
/// positions for all their tokens together, and for `steps` more.
pub(super) fn continue_texts(
    float: &Float,
    beginnings: Vec<Vec<u32>>,
    steps: usize,
    stop_ids: &[u32],
    seed: u64,
    progress: impl Fn(f64),
) -> Result<Continuations, Error> {
    let mut texts = beginnings;
    let known = Batch {
        texts: texts
            .iter()
            .map(|text| text[..text.len() - 1].to_vec())
            .collect(),
        first_position: 0,
    };
    let sizes = Shape::whole(known.len()).sizes();
    let prefill = float
        .network
        .resized("prefill", &sizes)?
        .exposing(&float.state_after)?;
    let mut state = execute(prefill.graph(), known.inputs(&prefill, HIDDEN_EXACTLY)?)?;

    let mut places = Vec::new();
    let mut next_positions = Vec::new();
    for (text, tokens) in known.texts.iter().enumerate() {
        let positions = places.len()..places.len() + tokens.len();
        places.extend(positions.map(|position| Place { text, position }));
        next_positions.push(places.len());
    }
    let outputs = [&float.state_after[..], &[names::HEAD.into()]].concat();
    let step = float.network.exposing(&outputs)?;
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut active: Vec<usize> = (0..texts.len()).collect();
    let mut new_tokens = 0;
    for done in 0..steps {
        let rows = active.len();
        let past = places.len();
        places.extend(active.iter().map(|&text| Place {
            text,
            position: next_positions[text] + done,
        }));
        let last = active.iter().flat_map(|&text| texts[text].last().copied());
        let tokens = Vec::from_iter(last);
        let step = step.resized("step", &Shape { tokens: rows, past }.sizes())?;
        state = execute(
            step.graph(),
            inputs(&step, &tokens, &places, state, HIDDEN_EXACTLY)?,
        )?;
        let logits = state.pop().expect("the last output").into_real();
        for (&text, row) in active.iter().zip(logits.chunks_exact(logits.len() / rows)) {
            texts[text].push(draw(row, &mut random));
        }
        new_tokens += rows;
        active.retain(|&text| !texts[text].last().is_some_and(|id| stop_ids.contains(id)));
        progress((done + 1) as f64 / steps as f64);
        if active.is_empty() {
            break;
        }
    }
    Ok(Continuations { texts, new_tokens })
}

fn draw(logits: &[f32], random: &mut impl Rng) -> u32 {
    const TEMPERATURE: f32 = 0.8;
    let top = Logits::Float(logits).argmax() as usize;
    let weights = logits
        .iter()
        .map(|logit| relative_probability((logit - logits[top]) / TEMPERATURE));
    // Logits that are no numbers are reported by calibration, with the node that makes them.
    WeightedIndex::new(weights).map_or(top, |tokens| tokens.sample(random)) as u32
}
