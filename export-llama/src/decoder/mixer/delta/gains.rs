//! Gives each head's values the gain at which its state fills the codes that all heads share.
//!
//! Heads differ in size by orders of magnitude, and a slow one keeps growing for thousands of
//! tokens. Calibration's texts are short, so their tokens run through the rule as one long text.

use std::sync::Arc;

use ptero_exir::{Builder, Element, Graph, NodeId, Tensor, execute_batch, execute_observed};
use ptero_pipeline::{Error, Network, Part};

use super::rule::{Operands, READ, Rule, STATE};
use super::{FLOOR, GAIN, NAME, RULE_INPUTS};

/// For texts that calibration has not seen.
const HEADROOM: f32 = 2.0;
/// Longer texts are left to the headroom.
const MOST_TOKENS: usize = 8192;
/// The gains of a layer share one encoding, in which the smallest must still have a few codes.
const MOST_SPREAD: f32 = 4096.0;

/// `network` with the gains that suit `batches`, which are its inputs, in texts of up to `context`
/// tokens. Its function stays as it is, and its delta rules' states are scaled.
pub(crate) fn fit_gains(
    network: Network,
    batches: &[Vec<Tensor>],
    context: usize,
) -> Result<Network, Error> {
    let gain = format!(".{NAME}.{GAIN}");
    let nodes = network.graph().nodes();
    let layers = Vec::from_iter(nodes.filter_map(|(_, it)| it.name.strip_suffix(&gain)));
    if layers.is_empty() {
        return Ok(network);
    }
    let full_name = |layer: &str, name: &str| format!("{layer}.{NAME}.{name}");
    let of_layer = |layer: &&str| RULE_INPUTS.map(|name| full_name(layer, name));
    let exposed = network.exposing(&Vec::from_iter(layers.iter().flat_map(of_layer)))?;
    let values = execute_batch(exposed.graph(), batches.to_vec())?;

    let mut graph = network.graph().clone();
    for (index, layer) in layers.iter().enumerate() {
        let find = |name| network.graph().find(&full_name(layer, name));
        let [gain, floor] = [GAIN, FLOOR].map(|name| find(name).expect("a delta rule's constant"));
        let floors = graph[floor].constant().expect("a constant").load()?;
        let calls = values.iter().map(|all| &all.as_chunks().0[index]);
        let peaks = peaks(&Vec::from_iter(calls), &floors, context.min(MOST_TOKENS))?;
        let least = peaks.iter().copied().fold(0.0, f32::max) / MOST_SPREAD;
        let gains = peaks
            .iter()
            .map(|peak| (HEADROOM * peak.max(least)).recip());
        let gains: Arc<[f32]> = gains.collect();
        for id in [gain, floor] {
            let gains = gains.clone();
            graph.map_constant(id, move |values| {
                let heads = values.chunks_exact_mut(values.len() / gains.len());
                for (head, gain) in heads.zip(gains.iter()) {
                    head.iter_mut().for_each(|value| *value *= gain);
                }
            });
        }
    }
    network.with_graph(graph)
}

/// For each head, the largest share of its range that any value takes, while `calls` repeat for
/// `length` tokens. Each call has the values of [`RULE_INPUTS`].
fn peaks(calls: &[&[Tensor; 5]], floors: &Tensor, length: usize) -> Result<Vec<f32>, Error> {
    let (graph, fixed) = continuing_rule(calls[0], floors)?;
    let tokens = calls[0][0].shape()[1];
    let mut peaks = vec![0.0_f32; floors.shape()[0]];
    let mut observe = |id: NodeId, _, value: &Tensor| {
        let (range, head_axis) = match graph[id].name.rsplit('.').next() {
            Some("state" | "next" | "errors") => (STATE, 1),
            Some("read") => (READ, 1),
            // That of the whole call, which has the floor too.
            Some("output") if graph.outputs().contains(&id) => (READ, 2),
            _ => return Ok(()),
        };
        let run = value.shape()[head_axis + 1..].iter().product();
        let heads = (0..peaks.len()).cycle();
        for (values, head) in value.to_real().chunks_exact(run).zip(heads) {
            let most = values.iter().fold(0.0, |most: f32, it| most.max(it.abs()));
            peaks[head] = peaks[head].max(most * STATE.scale / range.scale);
        }
        Ok(())
    };
    let [mut state, floor, last, mask] = fixed;
    let count = length.div_ceil(tokens).max(calls.len());
    for &call in calls.iter().cycle().take(count) {
        let others = [state, floor.clone(), last.clone(), mask.clone()];
        let inputs = call.iter().cloned().chain(others).collect();
        let mut outputs = execute_observed(&graph, vec![inputs], &mut observe)?.remove(0);
        state = outputs.remove(1);
    }
    Ok(peaks)
}

/// The rule alone, for a call like `call` that continues a text, and its other inputs at the start.
fn continuing_rule(call: &[Tensor; 5], floors: &Tensor) -> Result<(Graph, [Tensor; 4]), Error> {
    let [queries, keys, written, beta, loss] = call;
    let &[_, tokens, heads, value_size] = written.shape() else {
        unreachable!("values have four axes");
    };
    let zeros = |shape: [usize; 4]| Tensor::from_f32(shape, vec![0.0; shape.iter().product()]);
    let state = zeros([1, heads, keys.shape()[3], value_size])?;
    let last_token = Tensor::from_i32([1, 1, 1], vec![tokens as i32 - 1])?;
    let mask = zeros([1, 1, tokens, tokens + 1])?;
    let operands = Operands {
        queries,
        keys,
        written,
        beta,
        loss,
        state: &state,
        floor: floors,
        last_token: &last_token,
        mask: &mask,
    };
    let mut g = Builder::new(NAME);
    let mut inputs = Vec::new();
    for (index, operand) in operands.list().iter().enumerate() {
        let ty = operand.ty();
        inputs.push(g.input(&format!("input{index}"), ty.element, &ty.shape)?);
    }
    let outputs = Rule.build(&mut g, &inputs, &|_| Element::F32)?;
    let fixed = [state, floors.clone(), last_token, mask];
    Ok((g.finish(&outputs)?, fixed))
}
