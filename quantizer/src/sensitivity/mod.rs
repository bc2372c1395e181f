//! Mixed precision: measures what each format would cost each weight, and spends a budget of bytes
//! where it buys most.
//!
//! To second order, an error `ΔW` raises the loss by `½ Σ (gᵀ ΔW x)²` over rows, where `x` is the
//! layer's input and `g` is the gradient at its output of a random draw from the [`Measure`]. One
//! backward pass gives `g` for all layers.

mod backward;
mod budget;
mod gradient;
mod measure;
mod probe;
mod window_gradient;

use std::collections::HashMap;
use std::sync::Arc;

use ndarray::Array2;
use ptero_exir::{Constant, Graph, NodeId, Tensor, WeightFormat};

use self::budget::Weight;
pub use self::measure::Measure;
use crate::annotate::{Annotations, annotate, expand, weight_of};
use crate::{Config, Error, Monitor, Prepared, Rules};

/// The format picked for one weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The `Linear` node that reads the weight.
    pub node: String,
    /// The format.
    pub format: WeightFormat,
    /// The loss that rounding this weight alone is expected to cause. From few rows it is too high,
    /// by a factor that the weights have about in common.
    pub expected_loss: f64,
}

/// What an error in each weight costs a graph's outputs. It prices formats, and then
/// [prepares](Self::prepare) the graph with those that were chosen.
#[derive(Clone, Debug)]
pub struct Sensitivity {
    graph: Arc<Graph>,
    config: Config,
    annotations: Annotations,
    weights: Vec<Weight>,
    guidance: Guidance,
}

/// What the solver takes from a [`Sensitivity`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Guidance {
    /// By the node that reads the weight.
    pub guides: HashMap<NodeId, Constant>,
    /// What a tied embedding table adds to its weights' Hessian, in parts of that.
    pub embedding: Option<Array2<f32>>,
}

impl Sensitivity {
    /// Measures every `Linear` with more than one format open to it. The loss is the sum of the
    /// `measures`, each of one value of the graph. Outputs that they leave out, such as a cache, do
    /// not count. Square matrices that the solver will need go through [`Monitor::keep`].
    pub fn measure(
        graph: &Graph,
        rules: &dyn Rules,
        config: &Config,
        batches: &[Vec<Tensor>],
        measures: &[(NodeId, Measure)],
        monitor: &mut dyn Monitor,
    ) -> Result<Self, Error> {
        let expanded = expand(graph, rules)?;
        let renew = |&(id, measure): &(NodeId, Measure)| {
            let found = expanded.find(&graph[id].name);
            (found.expect("a pass keeps every name"), measure)
        };
        let measures: Vec<_> = measures.iter().map(renew).collect();
        let graph = Arc::new(expanded);
        let mut sensitivity = Self {
            annotations: annotate(&graph, rules, config)?,
            graph,
            config: config.clone(),
            weights: Vec::new(),
            guidance: Guidance::default(),
        };
        (sensitivity.weights, sensitivity.guidance) =
            backward::price_weights(&sensitivity, batches, &measures, monitor)?;
        Ok(sensitivity)
    }

    /// The formats that lose least while the measured weights take at most `bytes` together, scales
    /// included. If nothing is that small, each gets its smallest format.
    pub fn choose(&self, bytes: f64) -> Vec<Choice> {
        budget::spend(&self.weights, 8.0 * bytes)
    }

    /// Like [`prepare`](crate::prepare()), with the formats in `choices`. The solver then rounds
    /// against the measured loss, and not against each layer's own error.
    pub fn prepare(&self, choices: &[Choice]) -> Result<Prepared, Error> {
        let mut annotations = self.annotations.clone();
        for choice in choices {
            let node = self.graph.find(&choice.node);
            let weight = node.and_then(|id| weight_of(&self.graph[id]));
            let weight = weight
                .filter(|it| self.annotations.formats[it].contains(&choice.format))
                .ok_or_else(|| Error::Unsuitable {
                    node: choice.node.clone(),
                    reason: "has no weight that may take the chosen format",
                })?;
            annotations.formats.insert(weight, vec![choice.format]);
        }
        let guidance = self.guidance.clone();
        Ok(Prepared::new(
            self.graph.clone(),
            annotations,
            &self.config,
            guidance,
        ))
    }
}
