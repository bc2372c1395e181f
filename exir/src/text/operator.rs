//! Each operator's options, printed and read back.

use super::tokens::Tokens;
use crate::{BinaryOp, Composite, Op, PadMode, PoolKind, ReduceKind, UnaryOp};

/// What follows the operands, with a space in front of each option.
pub(super) fn print_options(op: &Op) -> String {
    match op {
        Op::Conv2d { stride, padding } => format!(" stride={stride:?} padding={padding:?}"),
        Op::Pool { window, stride, .. } => format!(" window={window:?} stride={stride:?}"),
        Op::RmsNorm { epsilon } | Op::LayerNorm { epsilon } => format!(" epsilon={epsilon:?}"),
        Op::Transpose { permutation } => format!(" permutation={permutation:?}"),
        Op::Slice { axis, start, end } => format!(" axis={axis} start={start} end={end}"),
        Op::Concat { axis } => format!(" axis={axis}"),
        Op::Reduce { axes, .. } => format!(" axes={axes:?}"),
        Op::Pad { widths, .. } => format!(" widths={widths:?}"),
        Op::Composite(composite) => (composite.attributes().iter())
            .map(|(key, value)| format!(" {key}={value:?}"))
            .collect(),
        Op::Input
        | Op::Constant(_)
        | Op::Linear
        | Op::MatMul
        | Op::Binary(_)
        | Op::Unary(_)
        | Op::Softmax
        | Op::Gather
        | Op::Reshape
        | Op::Convert => String::new(),
    }
}

/// The operator called `name`, with its options. Constants are the parser's own job.
pub(super) fn parse_operator(name: &str, tokens: &mut Tokens) -> Result<Op, String> {
    if let Some(op) = UnaryOp::ALL.into_iter().find(|op| op.name() == name) {
        return Ok(Op::Unary(op));
    }
    Ok(match name {
        "input" => Op::Input,
        "linear" => Op::Linear,
        "max_pool" => pool(PoolKind::Max, tokens)?,
        "average_pool" => pool(PoolKind::Average, tokens)?,
        "reduce_sum" => reduce(ReduceKind::Sum, tokens)?,
        "reduce_mean" => reduce(ReduceKind::Mean, tokens)?,
        "reduce_max" => reduce(ReduceKind::Max, tokens)?,
        "reduce_min" => reduce(ReduceKind::Min, tokens)?,
        "pad_zero" => pad(PadMode::Zero, tokens)?,
        "pad_edge" => pad(PadMode::Edge, tokens)?,
        "pad_reflect" => pad(PadMode::Reflect, tokens)?,
        "conv2d" => Op::Conv2d {
            stride: tokens.key("stride")?.pair()?,
            padding: tokens.key("padding")?.pair()?,
        },
        "matmul" => Op::MatMul,
        "add" => Op::Binary(BinaryOp::Add),
        "sub" => Op::Binary(BinaryOp::Sub),
        "mul" => Op::Binary(BinaryOp::Mul),
        "div" => Op::Binary(BinaryOp::Div),
        "softmax" => Op::Softmax,
        "rms_norm" => Op::RmsNorm {
            epsilon: tokens.key("epsilon")?.number()?,
        },
        "layer_norm" => Op::LayerNorm {
            epsilon: tokens.key("epsilon")?.number()?,
        },
        "gather" => Op::Gather,
        "reshape" => Op::Reshape,
        "transpose" => Op::Transpose {
            permutation: tokens.key("permutation")?.numbers()?,
        },
        "slice" => Op::Slice {
            axis: tokens.key("axis")?.number()?,
            start: tokens.key("start")?.number()?,
            end: tokens.key("end")?.number()?,
        },
        "concat" => Op::Concat {
            axis: tokens.key("axis")?.number()?,
        },
        "convert" => Op::Convert,
        _ => Composite::named(name, |key| tokens.key(key)?.number())?
            .map(Op::Composite)
            .ok_or_else(|| format!("there is no operator `{name}`"))?,
    })
}

fn pool(kind: PoolKind, tokens: &mut Tokens) -> Result<Op, String> {
    let window = tokens.key("window")?.pair()?;
    let stride = tokens.key("stride")?.pair()?;
    Ok(Op::Pool {
        kind,
        window,
        stride,
    })
}

fn reduce(kind: ReduceKind, tokens: &mut Tokens) -> Result<Op, String> {
    let axes = tokens.key("axes")?.numbers()?;
    Ok(Op::Reduce { kind, axes })
}

fn pad(mode: PadMode, tokens: &mut Tokens) -> Result<Op, String> {
    let widths = tokens.key("widths")?.list(Tokens::pair)?;
    Ok(Op::Pad { mode, widths })
}
