//! Matrix products and convolutions.

use ptero_exir::{NodeId, Op};

use super::{Emitter, Tensor, broadcast_shape};
use crate::error::{MISFIT, Result, require};

/// The order in which exir holds an image, or a convolution's weight.
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

impl Emitter {
    /// `x · weightᵀ + bias`
    pub fn linear(&mut self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let transposed = if weight.rank() == 1 {
            weight.clone()
        } else {
            weight.swap(0, 1)?
        };
        let product = self.matmul(x, &transposed)?;
        self.scale_and_shift(&product, None, bias)
    }

    /// PyTorch's `matmul`, with its rules for vectors and for batches.
    pub fn matmul(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        require(a.count() > 0 && b.count() > 0, "an operand is empty")?;
        match (&a.shape[..], &b.shape[..]) {
            ([], _) | (_, []) => Err(MISFIT.into()),
            (_, &[depth]) => {
                let column = self.reshape(b, &[depth, 1])?;
                let product = self.matmul(a, &column)?;
                self.select(&product, product.rank() - 1, 0)
            }
            (&[depth], _) => {
                let row = self.reshape(a, &[1, depth])?;
                let product = self.matmul(&row, b)?;
                self.select(&product, product.rank() - 2, 0)
            }
            _ if self.is_weight(b) => self.project(a, b),
            _ if self.is_weight(a) => self
                .project(&b.swap(-1, -2)?, &a.swap(-1, -2)?)?
                .swap(-1, -2),
            _ => self.batched(a, b),
        }
    }

    /// Whether `x` is one constant matrix.
    fn is_weight(&self, x: &Tensor) -> bool {
        self.is_constant(x) && x.shape.iter().rev().skip(2).all(|&size| size == 1)
    }

    fn project(&mut self, x: &Tensor, matrix: &Tensor) -> Result<Tensor> {
        let x = self.with_rank(x, x.rank().max(matrix.rank()))?;
        let matrix = self.reshape(matrix, &matrix.shape[matrix.rank() - 2..])?;
        let order = x.order_ending_in(x.rank() - 1);
        let operands = [self.arranged(&x, &order)?, self.weight(&matrix, &[1, 0])?];
        self.apply_in(Op::Linear, &operands, &order)
    }

    fn batched(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let batch_of = |x: &Tensor| Tensor {
            shape: x.shape[..x.rank() - 2].to_vec(),
            ..x.clone()
        };
        let batch = broadcast_shape(&[&batch_of(a), &batch_of(b)])?;
        // The backends know attention by its four axes.
        let heads = batch.last().copied().unwrap_or(1);
        let outer = batch.iter().product::<usize>() / heads;
        let mut operands = Vec::new();
        for x in [a, b] {
            let matrix = &x.shape[x.rank() - 2..];
            let x = self.expand(x, &[&batch, matrix].concat())?;
            let x = self.reshape(&x, &[&[outer, heads], matrix].concat())?;
            operands.push(self.plain(&x)?);
        }
        let product = self.apply_in(Op::MatMul, &operands, &[0, 1, 2, 3])?;
        self.reshape(&product, &product.shape_with(0..2, &batch))
    }

    /// Convolves `x[n, c, h, w]` with `weight[out, c / groups, kh, kw]`.
    pub fn conv2d(
        &mut self,
        x: &Tensor,
        weight: &Tensor,
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Result<Tensor> {
        require(
            self.is_constant(weight),
            "its weight must not depend on the inputs",
        )?;
        require(x.count() > 0 && weight.count() > 0, "an operand is empty")?;
        let operands = [
            self.arranged(x, &CHANNELS_LAST)?,
            self.weight(weight, &CHANNELS_LAST)?,
        ];
        self.apply_in(Op::Conv2d { stride, padding }, &operands, &CHANNELS_LAST)
    }

    /// Applies a pool to `x[n, c, h, w]`.
    pub fn pool(&mut self, op: Op, x: &Tensor) -> Result<Tensor> {
        let node = self.arranged(x, &CHANNELS_LAST)?;
        self.apply_in(op, &[node], &CHANNELS_LAST)
    }

    /// A weight is quantized by channel, so it needs a node that no other kind of operator reads.
    fn weight(&mut self, x: &Tensor, order: &[usize]) -> Result<NodeId> {
        let source = self.arranged(x, order)?;
        let key = format!("weight{source:?}");
        if let Some(&known) = self.computed.get(&key) {
            return Ok(known);
        }
        let constant = self.builder.graph()[source].constant().ok_or(MISFIT)?;
        let node = self.add_constant(constant.clone())?;
        self.computed.insert(key, node);
        Ok(node)
    }
}
