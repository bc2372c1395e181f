//! Each operator's options, printed and read back.

use super::tokens::Tokens;
use crate::{BinaryOp, Op, PoolKind, UnaryOp};

/// What follows the operands, with a space in front of each option.
pub(super) fn print_options(op: &Op) -> String {
    match op {
        Op::Conv2d { stride, padding } => format!(" stride={stride:?} padding={padding:?}"),
        Op::Pool { window, stride, .. } => format!(" window={window:?} stride={stride:?}"),
        Op::RmsNorm { epsilon } => format!(" epsilon={epsilon:?}"),
        Op::Transpose { permutation } => format!(" permutation={permutation:?}"),
        Op::Slice { axis, start, end } => format!(" axis={axis} start={start} end={end}"),
        Op::Concat { axis } => format!(" axis={axis}"),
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
    let mut pool = |kind| -> Result<Op, String> {
        Ok(Op::Pool {
            kind,
            window: tokens.key("window")?.pair()?,
            stride: tokens.key("stride")?.pair()?,
        })
    };
    Ok(match name {
        "input" => Op::Input,
        "linear" => Op::Linear,
        "max_pool" => pool(PoolKind::Max)?,
        "average_pool" => pool(PoolKind::Average)?,
        "conv2d" => Op::Conv2d {
            stride: tokens.key("stride")?.pair()?,
            padding: tokens.key("padding")?.pair()?,
        },
        "matmul" => Op::MatMul,
        "add" => Op::Binary(BinaryOp::Add),
        "sub" => Op::Binary(BinaryOp::Sub),
        "mul" => Op::Binary(BinaryOp::Mul),
        "sigmoid" => Op::Unary(UnaryOp::Sigmoid),
        "relu" => Op::Unary(UnaryOp::Relu),
        "softmax" => Op::Softmax,
        "rms_norm" => Op::RmsNorm {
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
        _ => return Err(format!("there is no operator `{name}`")),
    })
}
