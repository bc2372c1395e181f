//! Parts of a network whose steps, and not only their shapes, depend on a method's sizes.

use std::fmt::Debug;
use std::sync::Arc;

use ptero_exir::{Builder, Element, Graph, NodeId};
use ptero_problem::problem;

use crate::error::Error;

/// Steps that are built anew for each method, such as a loop over the chunks of a call.
///
/// A part holds no weight: what a pass may change comes in as an input. In a quantized network it
/// chooses the encodings of its own values, so whatever reads an output must take any encoding.
pub trait Part: Debug + Send + Sync {
    /// Adds the steps for `inputs`, and gives the outputs. Those have the same names in every
    /// shape, with no dot in them.
    fn build(
        &self,
        g: &mut Builder,
        inputs: &[NodeId],
        calibrated: Calibrated,
    ) -> Result<Vec<NodeId>, ptero_exir::Error>;
}

/// The element that the quantizer gave to the part's node of this name, in the shape that it saw.
/// In a float network it is `F32`.
pub type Calibrated<'a> = &'a dyn Fn(&str) -> Element;

/// A [`Part`], and the names of the nodes at which it joins the graph.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    part: Arc<dyn Part>,
    scope: String,
    inputs: Vec<String>,
}

impl Placed {
    /// Builds `part` in floats, under the scope `name`.
    pub fn build(
        g: &mut Builder,
        name: &str,
        part: Arc<dyn Part>,
        inputs: &[NodeId],
    ) -> Result<(Self, Vec<NodeId>), Error> {
        let outputs = g.scoped(name, |g| part.build(g, inputs, &|_| Element::F32))?;
        let full_name = |&id: &NodeId| g.graph()[id].name.clone();
        let output = outputs.first().map(full_name).unwrap_or_default();
        let (scope, _) = (output.rsplit_once('.'))
            .ok_or_else(|| Error::Mismatch(problem!("the part `{name}` has no output")))?;
        let placed = Self {
            part,
            scope: scope.into(),
            inputs: inputs.iter().map(full_name).collect(),
        };
        Ok((placed, outputs))
    }

    pub fn holds(&self, node: &str) -> bool {
        let rest = node.strip_prefix(&self.scope);
        rest.is_some_and(|rest| rest.starts_with('.'))
    }

    /// Builds the part again, for the shapes that its inputs have in `g`.
    pub fn rebuild(&self, g: &mut Builder, old: &Graph) -> Result<(), Error> {
        let scope = &self.scope;
        let find = |name: &String| {
            let missing = || problem!("a pass has removed `{name}`, which `{scope}` reads");
            (g.graph().find(name)).ok_or_else(|| Error::Mismatch(missing()))
        };
        let inputs = self.inputs.iter().map(find);
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let calibrated = |name: &str| {
            let node = old.find(&format!("{scope}.{name}"));
            node.map_or(Element::F32, |id| old[id].ty.element)
        };
        g.scoped(scope, |g| self.part.build(g, &inputs, &calibrated))?;
        Ok(())
    }
}
