//! LSTMs and GRUs, unrolled over their steps.

use super::Row;
use super::Rule::Several;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "lstm",
        Several(|g, c| unroll(g, c, &c.tensors("hx")?, lstm_step)),
    ),
    (
        "gru",
        Several(|g, c| unroll(g, c, &[c.tensor("hx")?.clone()], gru_step)),
    ),
];

/// From the projections of the input and of the hidden state, and the state, to the next state.
type Step = fn(&mut Emitter, [&Tensor; 2], &[Tensor]) -> Result<Vec<Tensor>>;

/// `x[batch, N · size]` as `N` parts.
fn gates<const N: usize>(g: &mut Emitter, x: &Tensor) -> Result<[Tensor; N]> {
    let [_, width] = x.sizes()?;
    let size = width / N;
    let parts = (0..N).map(|gate| g.slice(x, 1, gate * size..(gate + 1) * size));
    let parts = parts.collect::<Result<Vec<_>>>()?;
    Ok(parts.try_into().map_err(|_| MISFIT)?)
}

fn lstm_step(
    g: &mut Emitter,
    [input, hidden]: [&Tensor; 2],
    state: &[Tensor],
) -> Result<Vec<Tensor>> {
    let [_, cell] = state else {
        return Err(MISFIT.into());
    };
    let sum = g.add(input, hidden)?;
    let [admit, keep, candidate, emit] = gates(g, &sum)?;
    let [admit, keep, emit] = [g.sigmoid(&admit)?, g.sigmoid(&keep)?, g.sigmoid(&emit)?];
    let candidate = g.tanh(&candidate)?;
    let kept = g.mul(cell, &keep)?;
    let cell = g.scale_and_shift(&candidate, Some(&admit), Some(&kept))?;
    let squashed = g.tanh(&cell)?;
    Ok(vec![g.mul(&squashed, &emit)?, cell])
}

fn gru_step(
    g: &mut Emitter,
    [input, hidden]: [&Tensor; 2],
    state: &[Tensor],
) -> Result<Vec<Tensor>> {
    let sum = g.add(input, hidden)?;
    let [reset, keep, _] = gates(g, &sum)?;
    let [reset, keep] = [g.sigmoid(&reset)?, g.sigmoid(&keep)?];
    let [_, _, from_input] = gates(g, input)?;
    let [_, _, from_hidden] = gates(g, hidden)?;
    let candidate = g.scale_and_shift(&from_hidden, Some(&reset), Some(&from_input))?;
    let candidate = g.tanh(&candidate)?;
    let way_back = g.sub(&state[0], &candidate)?;
    Ok(vec![g.scale_and_shift(
        &way_back,
        Some(&keep),
        Some(&candidate),
    )?])
}

/// Each of `start` has a part of the first state, for each layer and direction.
fn unroll(g: &mut Emitter, c: &Call, start: &[Tensor], step: Step) -> Result<Vec<Tensor>> {
    require(!c.has("batch_sizes"), "ptero lacks it for packed sequences")?;
    require(
        !c.flag("train", false)? || c.number("dropout", 0.0)? == 0.0,
        "the model is in training mode; call `model.eval()` before exporting it",
    )?;
    let directions = 1 + usize::from(c.flag("bidirectional", false)?);
    let per_run = if c.flag("has_biases", true)? { 4 } else { 2 };
    let parameters = c.tensors("params")?;
    let runs = c.count("num_layers", 1)? * directions;
    require(
        parameters.len() == runs * per_run,
        "ptero lacks it with `proj_size`",
    )?;
    let time = usize::from(c.flag("batch_first", false)?);

    let mut x = c.input()?.clone();
    let steps = x.sizes::<3>()?[time];
    let mut outputs = Vec::new();
    let mut ends = vec![Vec::new(); start.len()];
    for (run, weights) in parameters.chunks_exact(per_run).enumerate() {
        let is_backward = run % directions == 1;
        let projected = g.linear(&x, &weights[0], weights.get(2))?;
        let state = start.iter().map(|part| g.select(part, 0, run));
        let mut state = state.collect::<Result<Vec<_>>>()?;
        let mut hidden = Vec::new();
        for done in 0..steps {
            let input = g.select(
                &projected,
                time,
                if is_backward { steps - 1 - done } else { done },
            )?;
            let recurrent = g.linear(&state[0], &weights[1], weights.get(3))?;
            state = step(g, [&input, &recurrent], &state)?;
            hidden.push(state[0].clone());
        }
        if is_backward {
            hidden.reverse();
        }
        outputs.push(g.stack(&hidden, time)?);
        ends.iter_mut()
            .zip(state)
            .for_each(|(all, part)| all.push(part));
        if outputs.len() == directions {
            x = g.concat(&std::mem::take(&mut outputs), 2)?;
        }
    }
    let ends = ends.iter().map(|parts| g.stack(parts, 0));
    std::iter::once(Ok(x)).chain(ends).collect()
}
