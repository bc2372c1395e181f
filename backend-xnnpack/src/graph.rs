//! A delegate's graph, as the blob describes it.

use crate::shape::Shape;

/// The most operands of a node.
pub const MAX_INPUTS: usize = 5;

pub struct Graph<'a> {
    pub values: Vec<Value<'a>>,
    pub nodes: Vec<Node>,
    /// The nodes and types that this backend lacks. If there are any, the graph is not whole.
    pub missing: Vec<String>,
}

pub struct Value<'a> {
    pub kind: Kind<'a>,
    /// For a value that is not constant, only an example.
    pub shape: Shape,
    pub home: Home<'a>,
}

/// What a value's elements are.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Float,
    /// Floats that are rounded to 8 bits, with an encoding for each row.
    Rounded,
    /// Signed weights. `group` is the number of columns that share a scale, or `None` for a row.
    Weights {
        bits: Bits,
        group: Option<usize>,
        scales: Scales<'a>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bits {
    /// Stored plus 8, with the even column in the low nibble.
    Four,
    Eight,
}

#[derive(Clone, Copy)]
pub enum Scales<'a> {
    /// `f32` within the graph, as up to ExecuTorch 0.6.
    Inline(&'a [u8]),
    /// `bf16` for groups and `f32` for rows.
    Stored(Data<'a>),
}

/// Where constant bytes are.
#[derive(Clone, Copy)]
pub enum Data<'a> {
    Inline(&'a [u8]),
    Named(&'a str),
}

#[derive(Clone, Copy)]
pub enum Home<'a> {
    /// This argument of the call.
    Input(usize),
    /// Likewise.
    Output(usize),
    Constant(Data<'a>),
    Internal,
}

/// Operands and results are indices of values.
#[derive(Clone)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub output: usize,
    /// The least and the greatest result.
    pub clamp: Option<(f32, f32)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Unary(Unary),
    Binary(Binary),
    /// Along the last dimension.
    Softmax,
    /// `(input, weights)` and perhaps a bias. The weights are `[out, in]` unless `by_input`.
    Linear {
        by_input: bool,
    },
    /// A product of stacks of matrices, of which the second may be stored transposed.
    MatMul {
        transposed: bool,
    },
    /// A size of 0 is whatever keeps the number of elements.
    Reshape(Shape),
    Transpose(Shape),
    Slice {
        starts: Shape,
        sizes: Shape,
    },
    Concatenate {
        axis: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Abs,
    ApproximateGelu,
    Ceiling,
    /// Also a conversion, and a clamp, which any node can do.
    Copy,
    Cos,
    Exp,
    Floor,
    Gelu,
    Log,
    Negate,
    ReciprocalRoot,
    Root,
    Sigmoid,
    Sin,
    Square,
    Tanh,
}

#[derive(Clone, Copy, Debug)]
pub enum Binary {
    Add,
    Divide,
    Maximum,
    Minimum,
    Multiply,
    Subtract,
}
