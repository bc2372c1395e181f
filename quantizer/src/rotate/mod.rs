//! Rotations folded into the weights. They leave the float graph's function as it is, cost nothing
//! at run time, and turn outlier channels into values that few bits can hold.

mod orthogonal;
mod residual;
mod values;

use ptero_exir::Graph;
use rand::SeedableRng;

pub(crate) use self::orthogonal::Orthogonal;
pub(crate) use self::residual::{members_around, terms};
use crate::uses::Uses;
use crate::{Error, Monitor};

/// Rotates each residual stream, and each attention's values with its output projection, wherever
/// the graph allows it. The weights of the norms on a rotated stream move into the projections after them.
///
/// Outputs keep their values, except for a cache of attention values, which is rotated alike where
/// it enters and leaves. Weights are rotated when they are loaded, not here.
pub fn rotate(graph: &Graph, seed: u64, monitor: &mut dyn Monitor) -> Result<Graph, Error> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let uses = Uses::new(graph);
    let mut rotated = graph.clone();
    let streams = residual::rotate_streams(&uses, &mut rotated, &mut random)?;
    monitor.matched("rotate_residual", streams);
    let attentions = values::rotate_values(&uses, &mut rotated, &mut random);
    monitor.matched("rotate_values", attentions);
    Ok(rotated)
}
