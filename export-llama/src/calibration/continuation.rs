//! Lets the float model write calibration text itself.
//!
//! All texts advance together: each is one row of a call, they share one growing cache, and the
//! mask shows each row only its own slots. So a step reads the weights once for all of them.

use ptero_exir::{Error, Graph, Tensor, execute};
use rand::distr::{Distribution, weighted::WeightedIndex};
use rand::{Rng, SeedableRng};

use crate::decoder::{self, Shape, names};
use crate::divergence::{argmax, relative_probability};
use crate::window::{HIDDEN_EXACTLY, Window};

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

    let (mut owners, mut positions) = (Vec::new(), Vec::new());
    for (index, text) in known.texts.iter().enumerate() {
        owners.extend(std::iter::repeat_n(index, text.len()));
        positions.push(owners.len() as i32);
    }
    let step = decoder::with_outputs(graph, &[&cache_names[..], &[names::HEAD.into()]].concat())?;
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut active: Vec<usize> = (0..texts.len()).collect();
    let mut new_tokens = 0;
    for done in 0..steps {
        let (rows, past) = (active.len(), owners.len());
        owners.extend(&active);
        let tokens = active
            .iter()
            .flat_map(|&text| texts[text].last())
            .map(|&id| id as i32);
        let mask = active.iter().flat_map(|text| {
            owners
                .iter()
                .map(move |owner| if owner == text { 0.0 } else { HIDDEN_EXACTLY })
        });
        let at = active.iter().map(|&text| positions[text] + done as i32);
        let mut inputs = vec![
            Tensor::from_i32([1, rows], tokens.collect())?,
            Tensor::from_f32([1, 1, rows, past + rows], mask.collect())?,
            Tensor::from_i32([1, rows], at.collect())?,
        ];
        inputs.append(&mut caches);
        caches = execute(
            &decoder::reshape(&step, "step", Shape { tokens: rows, past })?,
            inputs,
        )?;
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
fn whole_caches(graph: &Graph) -> Vec<String> {
    let users = graph.users();
    let caches = graph
        .inputs()
        .iter()
        .filter(|&&id| graph[id].name.ends_with("_cache"));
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
