//! The three steps of the flow: prepare, calibrate, convert.

use std::collections::HashMap;
use std::sync::Arc;

use ptero_exir::{Constant, Graph, NodeId, Tensor, TensorType};

use crate::annotate::{Annotations, annotate, expand};
use crate::sensitivity::Guidance;
use crate::watchers::Watchers;
use crate::{Config, Error, Observer, Rules, Solver};

/// Follows a long run, and decides where finished weights are kept.
pub trait Monitor {
    /// Called as work advances, with the share that is done, from 0 to 1.
    fn progress(&mut self, _done: f64) {}

    /// Called once for each pattern that a pass looks for, with the number of places where it
    /// applied. Zero means that the pass left the graph as it was in that respect.
    fn matched(&mut self, _pattern: &'static str, _count: usize) {}

    /// Turns a solved weight, or another large tensor that a pass makes, into a constant.
    /// By default it stays in memory; for a large model,
    /// write it to disk and return a lazy constant.
    fn keep(&mut self, _name: &str, weight: Tensor) -> Result<Constant, ptero_exir::Error> {
        Ok(Constant::new(weight))
    }

    /// Called before a weight is solved. A monitor that has [kept](Self::keep) it with this type, in
    /// an interrupted run on the same graph and batches, returns it, and it is not solved again.
    fn recall(&mut self, _name: &str, _ty: &TensorType) -> Option<Constant> {
        None
    }
}

/// Reports nothing and keeps weights in memory.
impl Monitor for () {}

/// A float graph with its annotations and an observer on each group of values that share an
/// encoding. [`calibrate`](Self::calibrate) it, then [`convert`](Self::convert) it.
pub struct Prepared {
    pub(crate) graph: Arc<Graph>,
    pub(crate) annotations: Annotations,
    pub(crate) observers: Watchers,
    pub(crate) guidance: Guidance,
    pub(crate) solver: Solver,
    pub(crate) headroom: f32,
    pub(crate) weights: HashMap<NodeId, Constant>,
    /// For a backend with coarse sums, the size of each `Linear`'s ordinary outputs.
    pub(crate) output_sizes: HashMap<NodeId, f32>,
}

/// Annotates `graph` by a backend's `rules` and attaches observers. Reads no weight, so it is also
/// a quick check that `config` suits the graph and the backend.
pub fn prepare(graph: &Graph, rules: &dyn Rules, config: &Config) -> Result<Prepared, Error> {
    let graph = Arc::new(expand(graph, rules)?);
    let annotations = annotate(&graph, rules, config)?;
    Ok(Prepared::new(
        graph,
        annotations,
        config,
        Guidance::default(),
    ))
}

impl Prepared {
    pub(crate) fn new(
        graph: Arc<Graph>,
        annotations: Annotations,
        config: &Config,
        guidance: Guidance,
    ) -> Self {
        let widths = annotations.groups.iter().map(|group| group.width);
        Self {
            graph,
            observers: Watchers::for_widths(widths),
            guidance,
            annotations,
            solver: config.solver,
            headroom: config.headroom,
            weights: HashMap::new(),
            output_sizes: HashMap::new(),
        }
    }

    /// Replaces the observer of every value whose name `select` accepts.
    pub fn observe_with<O: Observer + 'static>(
        &mut self,
        select: impl Fn(&str) -> bool,
        make: impl Fn() -> O,
    ) {
        for (id, _) in self.graph.nodes().filter(|(_, node)| select(&node.name)) {
            if let Some(group) = self.annotations.group_of[id.index()] {
                self.observers.replace(group, make());
            }
        }
    }
}
