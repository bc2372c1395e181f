//! Rotations folded into the weights. They leave the float graph's function as it is, cost nothing
//! at run time, and turn outlier channels into values that few bits can hold.

mod orthogonal;
mod residual;
mod values;

use ptero_exir::Graph;
use rand::SeedableRng;

pub(crate) use self::orthogonal::Orthogonal;
pub(crate) use self::residual::{is_linear_in_inputs, members_around};
use crate::edit::Edits;
use crate::{Error, Monitor};

/// Rotates each residual stream, and each attention's values with its output projection, wherever
/// the graph allows it. Gains of the norms on a rotated stream move into the weights after them.
///
/// Outputs keep their values, except for a cache of attention values, which is rotated alike where
/// it enters and leaves. Weights are rotated when they are loaded, not here.
pub fn rotate(graph: &Graph, seed: u64) -> Result<Graph, Error> {
    rotate_with(graph, seed, &mut ())
}

/// Like [`rotate`], and tells `monitor` how many streams and attentions were rotated.
pub fn rotate_with(graph: &Graph, seed: u64, monitor: &mut dyn Monitor) -> Result<Graph, Error> {
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
    let mut edits = Edits::new(graph);
    let streams = residual::rotate_streams(&mut edits, &mut random)?;
    monitor.matched("rotate_residual", streams);
    let attentions = values::rotate_values(&mut edits, &mut random);
    monitor.matched("rotate_values", attentions);
    edits.apply()
}
