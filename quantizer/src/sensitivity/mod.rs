//! Mixed precision: measures what each format would cost each weight, and spends a budget of bits
//! where it buys most.
//!
//! To second order, an error `ΔW` raises the KL divergence of the output by `½ Σ (gᵀ ΔW x)²` over
//! rows, where `x` is the layer's input and `g` is the gradient at its output for labels drawn from
//! the model itself. One backward pass gives `g` for all layers.

mod budget;
mod gradient;
mod measure;
mod probe;

use std::collections::HashMap;

use ndarray::Array2;
use ptero_exir::{Constant, Graph, Tensor, WeightFormat};

use crate::{Config, Error, Monitor, Override, Rules};
use budget::Weight;

/// The format picked for one weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The `Linear` node that reads the weight.
    pub node: String,
    /// The format.
    pub format: WeightFormat,
    /// The KL divergence that rounding this weight alone is expected to cause. From few tokens it
    /// is too high by a factor that the weights have about in common.
    pub expected_kl: f64,
}

impl From<&Choice> for Override {
    fn from(choice: &Choice) -> Self {
        Self::weights(&choice.node, choice.format)
    }
}

/// Picks among [`Config::weights`] for every `Linear` with more than one format open to it, so that
/// those weights take at most `bits` each on average, scales included. If nothing is that small,
/// each gets its smallest format. Add the choices to [`Config::overrides`].
///
/// The graph's first output must be logits along its last axis.
pub fn choose_formats(
    graph: &Graph,
    rules: &dyn Rules,
    config: &Config,
    bits: f64,
    batches: &[Vec<Tensor>],
    monitor: &mut dyn Monitor,
) -> Result<Vec<Choice>, Error> {
    let found = measure::measure(graph, rules, config, batches, false, monitor)?;
    let count: u64 = found.weights.iter().map(|weight| weight.count).sum();
    Ok(found.choose(bits * count as f64 / 8.0))
}

/// What an error in each weight costs a model's output. It prices formats, and
/// [guides](crate::Prepared::guide) the solver.
#[derive(Clone, Debug)]
pub struct Sensitivity {
    weights: Vec<Weight>,
    pub(crate) guidance: Guidance,
}

/// What the solver takes from a [`Sensitivity`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Guidance {
    /// By the name of the node that reads the weight.
    pub guides: HashMap<String, Constant>,
    /// The curvature that a shared table adds to its head's, in parts of that.
    pub look_up: Option<Array2<f32>>,
}

impl Sensitivity {
    /// Measures every `Linear` with more than one format open to it. Square matrices that the solver
    /// will need go through [`Monitor::keep`].
    ///
    /// The graph's first output must be logits along its last axis.
    pub fn measure(
        graph: &Graph,
        rules: &dyn Rules,
        config: &Config,
        batches: &[Vec<Tensor>],
        monitor: &mut dyn Monitor,
    ) -> Result<Self, Error> {
        measure::measure(graph, rules, config, batches, true, monitor)
    }

    /// The formats that cost least KL while those weights take at most `bytes` together, scales
    /// included. If nothing is that small, each gets its smallest format.
    pub fn choose(&self, bytes: f64) -> Vec<Choice> {
        budget::spend(&self.weights, 8.0 * bytes)
    }
}
