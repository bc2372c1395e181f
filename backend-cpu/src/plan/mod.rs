//! Turns a checked graph into a list of steps, when a method is loaded.

mod fuse;
mod lower;
mod memory;
mod rows;

use std::ops::Range;

pub use rows::Rows;

use crate::net::Net;
use crate::ops::attention::Attention;
use crate::ops::copy::{Concat, Pad, Rearrange};
use crate::ops::elementwise::{Binary, Convert, Sigmoid};
use crate::ops::grouped::GroupedConv;
use crate::ops::linear::Linear;
use crate::ops::matmul::MatMul;
use crate::ops::rowwise::{LayerNorm, Reduce, RmsNorm, Softmax};
use crate::ops::window::Windows;
use crate::pool::JOBS_AHEAD;
use crate::weights::Layout;
use crate::{code::Encoding, ops::Needs};

/// A prepared operator.
#[derive(Debug)]
pub enum Kernel {
    /// Reads its input and each weight. Any biases follow the last place for a weight.
    Linear(Linear),
    /// Reads queries, mask, the keys' two parts, the values' two parts and the table of a cap.
    Attention(Box<Attention>),
    MatMul(MatMul),
    Binary(Binary),
    Sigmoid(Sigmoid),
    LookUp,
    Convert(Convert),
    RmsNorm(RmsNorm),
    LayerNorm(LayerNorm),
    Reduce(Reduce),
    Softmax(Softmax),
    GroupedConv(GroupedConv),
    Unfold {
        windows: Windows,
        zero: u16,
    },
    MaxPool(Windows),
    AveragePool(Windows, [Encoding; 2]),
    Gather {
        row_bytes: usize,
    },
    /// Reads the indices, then weights with these layouts.
    GatherCodes {
        row_bytes: usize,
        layouts: Vec<Layout>,
    },
    Rearrange {
        copy: Rearrange,
        element_size: usize,
    },
    Concat(Concat),
    Pad(Pad),
    Copy,
}

impl Kernel {
    /// The name in a profile.
    pub fn name(&self) -> &'static str {
        match self {
            Kernel::Linear(_) => "linear",
            Kernel::Attention(_) => "attention",
            Kernel::MatMul(_) => "matmul",
            Kernel::Binary(_) => "binary",
            Kernel::Sigmoid(_) => "sigmoid",
            Kernel::LookUp => "look_up",
            Kernel::Convert(_) => "convert",
            Kernel::RmsNorm(_) => "rms_norm",
            Kernel::LayerNorm(_) => "layer_norm",
            Kernel::Reduce(_) => "reduce",
            Kernel::GroupedConv(_) => "grouped_conv",
            Kernel::Softmax(_) => "softmax",
            Kernel::Unfold { .. } => "unfold",
            Kernel::MaxPool(_) | Kernel::AveragePool(..) => "pool",
            Kernel::Gather { .. } | Kernel::GatherCodes { .. } => "gather",
            Kernel::Rearrange { .. } | Kernel::Concat(_) | Kernel::Pad(_) | Kernel::Copy => "copy",
        }
    }

    fn needs(&self) -> Needs {
        match self {
            Kernel::Linear(linear) => linear.needs(),
            Kernel::Attention(attention) => attention.needs(),
            Kernel::MatMul(matmul) => matmul.needs(),
            Kernel::GroupedConv(convolution) => convolution.needs(),
            Kernel::Binary(_)
            | Kernel::Sigmoid(_)
            | Kernel::LookUp
            | Kernel::Convert(_)
            | Kernel::RmsNorm(_)
            | Kernel::LayerNorm(_)
            | Kernel::Reduce(_)
            | Kernel::Pad(_)
            | Kernel::Softmax(_)
            | Kernel::Unfold { .. }
            | Kernel::MaxPool(_)
            | Kernel::AveragePool(..)
            | Kernel::Gather { .. }
            | Kernel::GatherCodes { .. }
            | Kernel::Rearrange { .. }
            | Kernel::Concat(_)
            | Kernel::Copy => Needs::default(),
        }
    }
}

/// Where a tensor's bytes start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// For a tensor with no elements.
    Nowhere,
    Input(usize),
    Output(usize),
    Constant {
        offset: usize,
    },
    /// A piece of working memory.
    Slot(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub place: Place,
    pub bytes: usize,
}

impl Tensor {
    const EMPTY: Tensor = Tensor {
        place: Place::Nowhere,
        bytes: 0,
    };
}

/// One kernel with its operands. A step that writes a [`Place::Output`] writes nothing else.
#[derive(Debug)]
pub struct Step {
    pub kernel: Kernel,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub rows: Rows,
    /// Where among the constants the next steps that stream their weights have them.
    pub upcoming: [Range<usize>; JOBS_AHEAD],
}

#[derive(Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The bytes of each slot.
    pub slots: Vec<usize>,
    pub needs: Needs,
}

impl Plan {
    /// `logits` is the output to which the hint of wanted rows applies.
    pub fn new(net: &Net, logits: Option<usize>) -> Plan {
        let (mut steps, tensors) = lower::lower(net, logits);
        memory::write_outputs_directly(&mut steps, tensors);
        let slots = memory::share_slots(&mut steps, tensors);
        memory::find_upcoming_weights(&mut steps);
        let needs = steps.iter().fold(Needs::default(), |needs, step| {
            needs.max(step.kernel.needs())
        });
        Plan {
            steps,
            slots,
            needs,
        }
    }
}
