//! The operator set.

use crate::Constant;

/// What a node computes. Every operator has one output. The set is closed: a new function is a
/// [`Composite`](crate::Composite).
///
/// An operator is defined on real numbers. On quantized values it means: dequantize the inputs,
/// apply the operator, round to the output's encoding and saturate. Operators that only
/// [move data](Self::moves_data) keep the element type, encoding included.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// An argument of the graph.
    Input,
    /// A weight or table. Within one program, constants of the same name hold the same data.
    Constant(Constant),
    /// `x[.., in]` and a weight `[out, in]` give `[.., out]`. A bias is a separate addition.
    Linear,
    /// `x[n, h, w, in]` and a weight `[out, kh, kw, in]` give `[n, h', w', out]`.
    Conv2d {
        /// Steps along height and width.
        stride: [usize; 2],
        /// Zeros added on both sides of height and width.
        padding: [usize; 2],
    },
    /// Reduces windows of `x[n, h, w, c]`, with no padding.
    Pool {
        /// The reduction.
        kind: PoolKind,
        /// Height and width of a window.
        window: [usize; 2],
        /// Steps along height and width.
        stride: [usize; 2],
    },
    /// `a[.., heads, m, k]` and `b[.., groups, k, n]` of equal rank give `[.., heads, m, n]`.
    /// `groups` divides `heads`, and head `i` uses group `i / (heads / groups)`.
    MatMul,
    /// Combines two tensors element by element, with NumPy's broadcasting.
    Binary(BinaryOp),
    /// Maps each element.
    Unary(UnaryOp),
    /// Softmax along the last axis.
    Softmax,
    /// `x / sqrt(mean(x²) + epsilon) * gain` along the last axis, for inputs `x` and `gain[n]`.
    RmsNorm {
        /// Keeps the divisor from zero.
        epsilon: f32,
    },
    /// Picks rows: `table[rows, n]` and indices `[..]` give `[.., n]`.
    Gather,
    /// The same elements in the node's shape.
    Reshape,
    /// Output axis `i` is input axis `permutation[i]`.
    Transpose {
        /// The new order of the axes.
        permutation: Vec<usize>,
    },
    /// The range `start..end` of one axis.
    Slice {
        /// The axis to cut.
        axis: usize,
        /// The first index kept.
        start: usize,
        /// One past the last index kept.
        end: usize,
    },
    /// Joins its inputs along one axis.
    Concat {
        /// The axis that grows.
        axis: usize,
    },
    /// The same real numbers in the node's element type: quantizes, dequantizes or requantizes.
    /// In a float graph it does nothing, and marks a place where the encoding may change.
    Convert,
}

/// The kinds of [`Op::Binary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
}

/// The kinds of [`Op::Unary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `max(x, 0)`
    Relu,
}

/// The kinds of [`Op::Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// The largest element.
    Max,
    /// The mean.
    Average,
}

impl Op {
    /// The operator's name in the text form and in messages.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Constant(_) => "constant",
            Self::Linear => "linear",
            Self::Conv2d { .. } => "conv2d",
            Self::Pool {
                kind: PoolKind::Max,
                ..
            } => "max_pool",
            Self::Pool {
                kind: PoolKind::Average,
                ..
            } => "average_pool",
            Self::MatMul => "matmul",
            Self::Binary(BinaryOp::Add) => "add",
            Self::Binary(BinaryOp::Sub) => "sub",
            Self::Binary(BinaryOp::Mul) => "mul",
            Self::Unary(UnaryOp::Sigmoid) => "sigmoid",
            Self::Unary(UnaryOp::Relu) => "relu",
            Self::Softmax => "softmax",
            Self::RmsNorm { .. } => "rms_norm",
            Self::Gather => "gather",
            Self::Reshape => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Convert => "convert",
        }
    }

    /// Whether every output element is a copy of an input element.
    pub fn moves_data(&self) -> bool {
        match self {
            Self::Gather
            | Self::Reshape
            | Self::Transpose { .. }
            | Self::Slice { .. }
            | Self::Concat { .. } => true,
            Self::Pool { kind, .. } => *kind == PoolKind::Max,
            Self::Input
            | Self::Constant(_)
            | Self::Linear
            | Self::Conv2d { .. }
            | Self::MatMul
            | Self::Binary(_)
            | Self::Unary(_)
            | Self::Softmax
            | Self::RmsNorm { .. }
            | Self::Convert => false,
        }
    }
}
