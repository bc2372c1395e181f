//! The parts of a report that say how a network without state is called, and where it runs.

use ptero_exir::{Element, Node};
use serde::{Deserialize, Serialize};

use super::Report;

/// A node that the NPU does not take.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CpuNode {
    /// Its name.
    pub name: String,
    /// Its operator.
    pub operator: String,
    /// Why not.
    pub reason: String,
}

/// An input or an output. ptero converts floats to and from its codes, and another runtime's caller
/// does that with `real = (code - zero_point) * scale`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Argument {
    /// Its node's name.
    pub name: String,
    /// The type of its elements in the file, such as `u16`.
    #[serde(rename = "type")]
    pub element: String,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The step between two codes, if it holds codes.
    pub scale: Option<f64>,
    /// The code for zero.
    pub zero_point: Option<i32>,
}

impl Argument {
    pub(crate) fn of(node: &Node) -> Self {
        let element = match node.ty.element {
            Element::U8(_) => "u8",
            Element::U16(_) => "u16",
            Element::I32 => "i32",
            Element::F32 | Element::Weight(_) => "f32",
        };
        let encoding = node.ty.element.encoding();
        Self {
            name: node.name.clone(),
            element: element.into(),
            shape: node.ty.shape.clone(),
            scale: encoding.map(|it| it.scale.into()),
            zero_point: encoding.map(|it| it.zero_point),
        }
    }
}

impl Report {
    /// Each input, and each node on the CPU, with its label.
    pub(super) fn call_facts(&self) -> impl Iterator<Item = (&'static str, String)> {
        let input = |it: &Argument| ("input", format!("{} {:?}", it.name, it.shape));
        let on_cpu = |it: &CpuNode| {
            (
                "on CPU",
                format!("{} ({}): {}", it.name, it.operator, it.reason),
            )
        };
        self.inputs
            .iter()
            .map(input)
            .chain(self.cpu_nodes.iter().map(on_cpu))
    }
}
