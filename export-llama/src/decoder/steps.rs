//! Small steps that several parts of a decoder take.

use ptero_checkpoint::{Linear, ModelConfig, Weights};
use ptero_exir::{Builder, Composite, Constant, Element, Error, NodeId};

/// The weight of the norm `name`, which multiplies as it is.
pub(super) fn load_norm(
    config: &ModelConfig,
    weights: &Weights,
    name: &str,
    width: usize,
) -> Result<Constant, ptero_checkpoint::Error> {
    let stored = weights.weight(name, &[width])?;
    if !config.norm_weights_less_one {
        return Ok(stored);
    }
    Ok(stored.map(|values| {
        values.iter_mut().for_each(|value| *value += 1.0);
        Ok(())
    }))
}

/// The last projection of a branch. It takes the family's factor on the branch, because a product
/// in the residual stream would stop the stream's rotation.
pub(super) fn with_residual_scale(config: &ModelConfig, projection: Linear) -> Linear {
    match config.residual_scale {
        Some(factor) => projection.scaled(factor),
        None => projection,
    }
}

/// `x Wᵀ + b`.
pub(super) fn project(
    g: &mut Builder,
    name: &str,
    x: NodeId,
    linear: &Linear,
) -> Result<NodeId, Error> {
    linear.apply(g, name, x)
}

/// `cap * tanh(x / cap)`, or `x` where there is no cap.
pub(super) fn soft_cap(
    g: &mut Builder,
    name: &str,
    x: NodeId,
    cap: Option<f32>,
) -> Result<NodeId, Error> {
    cap.map_or(Ok(x), |cap| {
        g.composite(name, Composite::SoftCap { cap }, x, Element::F32)
    })
}

/// `table[rows]`.
pub(super) fn gather(
    g: &mut Builder,
    name: &str,
    table: Constant,
    rows: NodeId,
) -> Result<NodeId, Error> {
    g.gather(name, table, rows)
}
