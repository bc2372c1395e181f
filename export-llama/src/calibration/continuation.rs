//! Lets the float model write calibration text itself.
//!
//! All texts advance together: each is one row of a call, they share one growing cache, and the
//! mask shows each row only its own slots. So a step reads the weights once for all of them.

use ptero_exir::{Error, Graph, execute};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{Rng, SeedableRng};

use crate::decoder::{self, Shape, names};
use crate::divergence::{argmax, relative_probability};
use crate::window::{self, HIDDEN_EXACTLY, Place, Window};

#[derive(Debug, Default)]
pub(crate) struct Continuations {
    /// Each beginning with what the model added.
    pub texts: Vec<Vec<u32>>,
    pub new_tokens: usize,
}

/// Samples up to `steps` tokens after each of `beginnings`, which are not empty. `graph` has
/// positions for all their tokens together, and for `steps` more.
pub(crate) fn continue_texts(
    graph: &Graph,
    beginnings: Vec<Vec<u32>>,
    steps: usize,
    stop_ids: &[u32],
    seed: u64,
    progress: impl Fn(f64),
) -> Result<Continuations, Error> {
    let mut texts = beginnings;
    let cache_names = whole_caches(graph);
    let known = Window {
        texts: texts
            .iter()
            .map(|text| text[..text.len() - 1].to_vec())
            .collect(),
        first_position: 0,
    };
    let prefill = decoder::reshape(graph, "prefill", Shape::window(known.len()))?;
    let prefill = decoder::with_outputs(&prefill, &cache_names)?;
    let mut caches = execute(&prefill, known.inputs(&prefill, HIDDEN_EXACTLY)?)?;

    let (mut places, mut next_positions) = (Vec::new(), Vec::new());
    for (text, tokens) in known.texts.iter().enumerate() {
        let positions = places.len()..places.len() + tokens.len();
        places.extend(positions.map(|position| Place { text, position }));
        next_positions.push(places.len());
    }
    let step = decoder::with_outputs(graph, &[&cache_names[..], &[names::HEAD.into()]].concat())?;
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut active: Vec<usize> = (0..texts.len()).collect();
    let mut new_tokens = 0;
    for done in 0..steps {
        let (rows, past) = (active.len(), places.len());
        places.extend(active.iter().map(|&text| Place {
            text,
            position: next_positions[text] + done,
        }));
        let last = active.iter().flat_map(|&text| texts[text].last().copied());
        let (step, tokens) = (
            decoder::reshape(&step, "step", Shape { tokens: rows, past })?,
            last.collect::<Vec<_>>(),
        );
        let inputs = window::inputs(&step, &tokens, &places, caches, HIDDEN_EXACTLY)?;
        caches = execute(&step, inputs)?;
        let logits = caches.pop().expect("the last output").into_real();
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

/// The nodes that join each cache input with its new entries, in the order of the inputs.
pub(crate) fn whole_caches(graph: &Graph) -> Vec<String> {
    let users = graph.users();
    let caches = graph
        .inputs()
        .iter()
        .filter(|&&id| decoder::input_role(graph, id).is_cache());
    caches
        .map(|id| graph[users[id.index()][0]].name.clone())
        .collect()
}

fn draw(logits: &[f32], random: &mut impl Rng) -> u32 {
    const TEMPERATURE: f32 = 0.8;
    let top = argmax(logits);
    let weights = logits
        .iter()
        .map(|logit| relative_probability((logit - logits[top]) / TEMPERATURE));
    // Logits that are no numbers are reported by calibration, with the node that makes them.
    WeightedIndex::new(weights).map_or(top, |tokens| tokens.sample(random)) as u32
}
