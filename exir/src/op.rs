//! The operator set.

use crate::{Composite, Constant};

/// What a node computes. Every operator has one output. The set grows from release to release.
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
    /// `x[n, h, w, in]` and a weight `[out, kh, kw, in / groups]` give `[n, h', w', out]`.
    ///
    /// The weight's last axis sets the number of groups, which also divides `out`. Each group of
    /// output channels reads its own group of input channels. With a last axis of 1, the
    /// convolution is depthwise.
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
    /// Reduces some axes, none of them empty. They stay, with a size of 1.
    Reduce {
        /// The reduction.
        kind: ReduceKind,
        /// At least one axis, in rising order.
        axes: Vec<usize>,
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
    /// `x / sqrt(mean(x²) + epsilon) * weight` along the last axis, for `x` and `weight[n]`.
    RmsNorm {
        /// Keeps the divisor from zero.
        epsilon: f32,
    },
    /// `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` along the last axis, for `x`,
    /// `weight[n]` and `bias[n]`.
    LayerNorm {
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
    /// Extends each axis at its ends.
    Pad {
        /// What the new elements are.
        mode: PadMode,
        /// For each axis, how many are added before it and after it.
        widths: Vec<[usize; 2]>,
    },
    /// The same real numbers in the node's element type: quantizes, dequantizes or requantizes.
    /// In a float graph it does nothing, and marks a place where the encoding may change.
    Convert,
    /// A named function that a body of other operators defines. On quantized values the body runs
    /// in floats, and only the result is rounded.
    Composite(Composite),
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
    /// `a / b`
    Div,
}

/// The kinds of [`Op::Unary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `max(x, 0)`
    Relu,
    /// `exp(x)`
    Exp,
    /// The natural logarithm.
    Log,
    /// `√x`
    Sqrt,
    /// `1 / √x`
    Rsqrt,
    /// `sin(x)`
    Sin,
    /// `cos(x)`
    Cos,
    /// `|x|`
    Abs,
    /// -1, 0 or 1.
    Sign,
    /// The greatest whole number that is not above `x`.
    Floor,
}

impl UnaryOp {
    /// Every kind.
    pub const ALL: [Self; 11] = [
        Self::Sigmoid,
        Self::Relu,
        Self::Exp,
        Self::Log,
        Self::Sqrt,
        Self::Rsqrt,
        Self::Sin,
        Self::Cos,
        Self::Abs,
        Self::Sign,
        Self::Floor,
    ];

    /// The name in the text form and in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sigmoid => "sigmoid",
            Self::Relu => "relu",
            Self::Exp => "exp",
            Self::Log => "log",
            Self::Sqrt => "sqrt",
            Self::Rsqrt => "rsqrt",
            Self::Sin => "sin",
            Self::Cos => "cos",
            Self::Abs => "abs",
            Self::Sign => "sign",
            Self::Floor => "floor",
        }
    }
}

/// The kinds of [`Op::Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    /// The largest element.
    Max,
    /// The mean.
    Average,
}

/// The kinds of [`Op::Reduce`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceKind {
    /// The sum.
    Sum,
    /// The mean.
    Mean,
    /// The largest element.
    Max,
    /// The smallest element.
    Min,
}

/// The modes of [`Op::Pad`], each shown with two elements added before `a b c`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PadMode {
    /// `0 0 a b c`
    Zero,
    /// `a a a b c`. In front of a max pool, it stands for PyTorch's padding with minus infinity.
    Edge,
    /// `c b a b c`. The widths must be less than the axis's size.
    Reflect,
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
            Self::Reduce { kind, .. } => match kind {
                ReduceKind::Sum => "reduce_sum",
                ReduceKind::Mean => "reduce_mean",
                ReduceKind::Max => "reduce_max",
                ReduceKind::Min => "reduce_min",
            },
            Self::MatMul => "matmul",
            Self::Binary(BinaryOp::Add) => "add",
            Self::Binary(BinaryOp::Sub) => "sub",
            Self::Binary(BinaryOp::Mul) => "mul",
            Self::Binary(BinaryOp::Div) => "div",
            Self::Unary(op) => op.name(),
            Self::Softmax => "softmax",
            Self::RmsNorm { .. } => "rms_norm",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Gather => "gather",
            Self::Reshape => "reshape",
            Self::Transpose { .. } => "transpose",
            Self::Slice { .. } => "slice",
            Self::Concat { .. } => "concat",
            Self::Pad { mode, .. } => match mode {
                PadMode::Zero => "pad_zero",
                PadMode::Edge => "pad_edge",
                PadMode::Reflect => "pad_reflect",
            },
            Self::Convert => "convert",
            Self::Composite(composite) => composite.name(),
        }
    }

    /// Whether every output element is a copy of an input element, or zero.
    pub fn moves_data(&self) -> bool {
        match self {
            Self::Gather
            | Self::Reshape
            | Self::Transpose { .. }
            | Self::Slice { .. }
            | Self::Concat { .. }
            | Self::Pad { .. } => true,
            Self::Reduce { kind, .. } => matches!(kind, ReduceKind::Max | ReduceKind::Min),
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
            | Self::LayerNorm { .. }
            | Self::Convert
            | Self::Composite(_) => false,
        }
    }

    /// Whether each output element depends only on the input elements at its own index.
    pub fn is_elementwise(&self) -> bool {
        match self {
            Self::Binary(_) | Self::Unary(_) | Self::Convert => true,
            Self::Composite(composite) => composite.is_elementwise(),
            Self::Input
            | Self::Constant(_)
            | Self::Linear
            | Self::Conv2d { .. }
            | Self::Pool { .. }
            | Self::Reduce { .. }
            | Self::MatMul
            | Self::Softmax
            | Self::RmsNorm { .. }
            | Self::LayerNorm { .. }
            | Self::Gather
            | Self::Reshape
            | Self::Transpose { .. }
            | Self::Slice { .. }
            | Self::Concat { .. }
            | Self::Pad { .. } => false,
        }
    }
}
