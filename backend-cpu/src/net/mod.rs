//! The graph that a blob stores. It has exir's operators, without depending on exir.
//!
//! These types are the file format, and a test pins their encoding. It grows by a variant at the
//! end of [`Op`], with the next number in [`Op::since_version`] and in [`blob::VERSION`].

pub mod blob;
mod check;

use serde::{Deserialize, Serialize};

#[cfg(feature = "export")]
pub use check::check_node;

use crate::code::Encoding;
use crate::weights::{Layout, Packing};

pub const MAX_RANK: usize = 8;
/// Constants start at multiples of this.
pub const ALIGNMENT: usize = 64;

/// One method's part of a program.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Net {
    pub method: String,
    /// In the order in which they run. The [`Op::Input`]s among them are the arguments.
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub element: Element,
    pub shape: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Element {
    F32,
    I32,
    /// One byte if the largest code is 255, else two.
    Code(Encoding),
    Weight(Packing),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Op {
    Input,
    /// `offset` counts from the start of the blob's constants.
    Constant {
        offset: usize,
    },
    Linear,
    Conv2d {
        stride: [usize; 2],
        padding: [usize; 2],
    },
    MaxPool {
        window: [usize; 2],
        stride: [usize; 2],
    },
    AveragePool {
        window: [usize; 2],
        stride: [usize; 2],
    },
    MatMul,
    Add,
    Sub,
    Mul,
    Sigmoid,
    Relu,
    Softmax,
    RmsNorm {
        epsilon: f32,
    },
    Gather,
    Reshape,
    Transpose {
        permutation: Vec<usize>,
    },
    Slice {
        axis: usize,
        start: usize,
    },
    Concat {
        axis: usize,
    },
    Convert,
    /// `table[x]` for codes `x` and a table of `u16`: any function of one element, rounded once.
    LookUp,
    /// For indices, then weights that stand row below row: the codes of those rows, each in the high
    /// bits of a byte, plus 128. Scales and multipliers play no part.
    GatherCodes,
    /// A convolution whose weight has fewer inputs than the image has channels.
    GroupedConv2d {
        stride: [usize; 2],
        padding: [usize; 2],
    },
    Div,
    LayerNorm {
        epsilon: f32,
    },
    Reduce {
        kind: ReduceKind,
        axes: Vec<usize>,
    },
    Pad {
        mode: PadMode,
        widths: Vec<[usize; 2]>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReduceKind {
    Sum,
    Mean,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PadMode {
    Zero,
    Edge,
    Reflect,
}

impl Op {
    /// The first version of the blob that has this operator.
    pub fn since_version(&self) -> u32 {
        match self {
            Op::Input
            | Op::Constant { .. }
            | Op::Linear
            | Op::Conv2d { .. }
            | Op::MaxPool { .. }
            | Op::AveragePool { .. }
            | Op::MatMul
            | Op::Add
            | Op::Sub
            | Op::Mul
            | Op::Sigmoid
            | Op::Relu
            | Op::Softmax
            | Op::RmsNorm { .. }
            | Op::Gather
            | Op::Reshape
            | Op::Transpose { .. }
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Convert => 1,
            Op::LookUp => 2,
            Op::GatherCodes => 3,
            Op::GroupedConv2d { .. }
            | Op::Div
            | Op::LayerNorm { .. }
            | Op::Reduce { .. }
            | Op::Pad { .. } => 4,
        }
    }
}

impl Element {
    /// The bytes of one element. A weight counts as bytes.
    pub fn size(self) -> usize {
        match self {
            Element::F32 | Element::I32 => 4,
            Element::Code(encoding) if encoding.is_wide() => 2,
            Element::Code(_) | Element::Weight(_) => 1,
        }
    }
}

/// These are for nodes that [`check::check_node`] has accepted.
impl Node {
    /// The first version of the blob that can hold it.
    pub fn since_version(&self) -> u32 {
        match self.element {
            Element::Weight(Packing::Lattice(_)) => 4,
            _ => self.op.since_version(),
        }
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> usize {
        match self.element {
            Element::Weight(_) => self.layout().bytes(),
            element => self.len() * element.size(),
        }
    }

    /// The size of the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    pub fn encoding(&self) -> Encoding {
        match self.element {
            Element::Code(encoding) => encoding,
            _ => unreachable!("arithmetic was checked to be on codes"),
        }
    }

    pub fn layout(&self) -> Layout {
        match self.element {
            Element::Weight(packing) => {
                Layout::new(packing, self.shape[0], self.shape[1..].iter().product())
            }
            _ => unreachable!("the operand was checked to be a weight"),
        }
    }
}

impl Net {
    pub fn inputs(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.op == Op::Input)
    }

    /// The inputs, then the outputs.
    pub fn arguments(&self) -> impl Iterator<Item = &Node> {
        self.inputs()
            .chain(self.outputs.iter().map(|&id| &self.nodes[id]))
    }
}
