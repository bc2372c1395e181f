//! Arithmetic with broadcasting, and reductions.

use ptero_exir::{BinaryOp, Composite, Op, ReduceKind, UnaryOp};

use super::{Emitter, Tensor, broadcast_shape};
use crate::archive::Kind;
use crate::error::{MISFIT, Result, require};

/// No tensor of a network that can be quantized holds a number this large.
pub(super) const HUGE: f32 = 1e30;

impl Emitter {
    /// `function` of each element of `operands`, if that needs no node: if all are constant, or if
    /// one holds indices and the others are plain numbers.
    pub fn known(
        &mut self,
        operands: &[&Tensor],
        function: impl Fn(&[f32]) -> f32,
    ) -> Result<Option<Tensor>> {
        let shape = broadcast_shape(operands)?;
        let varying = Vec::from_iter(operands.iter().filter(|it| !self.is_constant(it)));
        let mut columns = Vec::new();
        let mut row = vec![0.0; operands.len()];
        let mut result_at = |columns: &[Vec<f32>], at: usize| {
            for (value, column) in row.iter_mut().zip(columns) {
                *value = column[at % column.len()];
            }
            function(&row)
        };
        let result = match varying[..] {
            [] => {
                let held = Vec::from_iter(operands.iter().map(|it| self.unexpanded(it)));
                let held_shape = broadcast_shape(&Vec::from_iter(&held))?;
                for operand in &held {
                    let operand = self.expand(operand, &held_shape)?;
                    columns.push(self.values(&operand, "operand")?);
                }
                self.constant(&held_shape, |at| result_at(&columns, at))?
            }
            [
                &indices @ Tensor {
                    lookup: Some(entries),
                    ..
                },
            ] => {
                for operand in operands {
                    match (&operand.lookup, self.uniform(operand)?) {
                        (Some(_), _) => columns.push(entries.to_vec()),
                        (None, Some(value)) => columns.push(vec![value]),
                        (None, None) => return Ok(None),
                    }
                }
                let count = self.spend(&[entries.len()])?;
                let entries = (0..count).map(|at| result_at(&columns, at));
                Tensor {
                    lookup: Some(entries.collect()),
                    kind: Kind::Real,
                    ..indices.clone()
                }
            }
            _ => return Ok(None),
        };
        self.expand(&result, &shape).map(Some)
    }

    /// Applies an operator of one element.
    pub fn map(&mut self, op: Op, x: &Tensor) -> Result<Tensor> {
        let mut x = self.real(x)?;
        x.node = self.apply(op, &[x.node], None)?;
        Ok(x.with_kind(Kind::Real))
    }

    pub fn unary(&mut self, op: UnaryOp, x: &Tensor) -> Result<Tensor> {
        let kind = match op {
            UnaryOp::Relu | UnaryOp::Abs | UnaryOp::Floor if x.kind == Kind::Boolean => {
                return Ok(x.clone());
            }
            UnaryOp::Floor if x.kind == Kind::Integer => return Ok(x.clone()),
            UnaryOp::Relu | UnaryOp::Abs => x.kind,
            UnaryOp::Sign | UnaryOp::Floor => Kind::Integer,
            _ => Kind::Real,
        };
        Ok(self.map(Op::Unary(op), x)?.with_kind(kind))
    }

    pub fn composite(&mut self, composite: Composite, x: &Tensor) -> Result<Tensor> {
        self.map(Op::Composite(composite), x)
    }

    pub fn relu(&mut self, x: &Tensor) -> Result<Tensor> {
        self.unary(UnaryOp::Relu, x)
    }

    pub fn sigmoid(&mut self, x: &Tensor) -> Result<Tensor> {
        self.unary(UnaryOp::Sigmoid, x)
    }

    pub fn tanh(&mut self, x: &Tensor) -> Result<Tensor> {
        self.composite(Composite::SoftCap { cap: 1.0 }, x)
    }

    pub fn add(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary(BinaryOp::Add, a, b)
    }

    pub fn sub(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary(BinaryOp::Sub, a, b)
    }

    pub fn mul(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary(BinaryOp::Mul, a, b)
    }

    pub fn div(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.binary(BinaryOp::Div, a, b)
    }

    /// `x * factor + offset`
    pub fn affine(&mut self, x: &Tensor, factor: f32, offset: f32) -> Result<Tensor> {
        let offset = self.scalar(offset)?;
        if factor == -1.0 {
            return self.sub(&offset, x);
        }
        let factor = self.scalar(factor)?;
        let scaled = self.mul(x, &factor)?;
        self.add(&scaled, &offset)
    }

    /// `x * weight + bias`, where either may be absent.
    pub fn scale_and_shift(
        &mut self,
        x: &Tensor,
        weight: Option<&Tensor>,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let scaled = weight.map_or(Ok(x.clone()), |weight| self.mul(x, weight))?;
        bias.map_or(Ok(scaled.clone()), |bias| self.add(&scaled, bias))
    }

    fn binary(&mut self, op: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let shape = broadcast_shape(&[a, b])?;
        let kind = match op {
            BinaryOp::Mul => a.kind.max(b.kind),
            BinaryOp::Add | BinaryOp::Sub => a.kind.max(b.kind).max(Kind::Integer),
            BinaryOp::Div => Kind::Real,
        };
        let result = match (op, self.is_constant(a), self.is_constant(b)) {
            (_, true, true) | (_, false, false) => self.combine(op, a, b)?,
            (BinaryOp::Add | BinaryOp::Mul, true, false) => self.with_constant(op, b, a)?,
            (BinaryOp::Sub | BinaryOp::Div, true, false) => {
                let a = self.bounded(a, op, b)?;
                self.combine(op, &a, b)?
            }
            (BinaryOp::Add | BinaryOp::Mul, false, true) => self.with_constant(op, a, b)?,
            // One form serves the passes, and the NPU multiplies more precisely than it divides.
            (BinaryOp::Sub, false, true) => {
                let negated = self.affine(b, -1.0, 0.0)?;
                self.with_constant(BinaryOp::Add, a, &negated)?
            }
            (BinaryOp::Div, false, true) => {
                let inverse = self.reciprocal(b)?;
                self.with_constant(BinaryOp::Mul, a, &inverse)?
            }
        };
        Ok(self.expand(&result, &shape)?.with_kind(kind))
    }

    pub fn reciprocal(&mut self, x: &Tensor) -> Result<Tensor> {
        let one = self.scalar(1.0)?;
        self.div(&one, x)
    }

    /// The sum or the product of `x` and a `constant`.
    fn with_constant(&mut self, op: BinaryOp, x: &Tensor, constant: &Tensor) -> Result<Tensor> {
        let is_sum = op == BinaryOp::Add;
        let mut constant = self.bounded(constant, op, x)?;
        match self.uniform(&constant)? {
            Some(0.0) if is_sum => return Ok(x.clone()),
            Some(0.0) => return Ok(constant),
            Some(1.0) if !is_sum => return Ok(x.clone()),
            Some(value) => constant = self.scalar(value)?,
            None => {}
        }
        let apply = |it: &[f32]| if is_sum { it[0] + it[1] } else { it[0] * it[1] };
        match self.known(&[x, &constant], apply)? {
            Some(known) => Ok(known),
            None => self.combine(op, x, &constant),
        }
    }

    /// The result lacks the axes along which both operands are expanded.
    fn combine(&mut self, op: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let rank = a.rank().max(b.rank());
        let a = self.with_rank(&self.unexpanded(a), rank)?;
        let b = self.with_rank(&self.unexpanded(b), rank)?;
        let order = self.leading(&[&a, &b]).order();
        let operands = [self.arranged(&a, &order)?, self.arranged(&b, &order)?];
        self.apply_in(Op::Binary(op), &operands, &order)
    }

    pub fn maximum(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.extreme(a, b, true)
    }

    pub fn minimum(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.extreme(a, b, false)
    }

    fn extreme(&mut self, a: &Tensor, b: &Tensor, is_maximum: bool) -> Result<Tensor> {
        let kind = a.kind.max(b.kind);
        let choose = if is_maximum { f32::max } else { f32::min };
        if let Some(known) = self.known(&[a, b], |it| choose(it[0], it[1]))? {
            return Ok(known.with_kind(kind));
        } else if self.is_constant(a) {
            return self.extreme(b, a, is_maximum);
        }
        let bound = self.uniform(b)?;
        let result = if bound.is_some_and(|it| it.abs() >= HUGE && choose(it, 0.0) == 0.0) {
            self.expand(a, &broadcast_shape(&[a, b])?)?
        } else {
            let difference = self.sub(a, b)?;
            let excess = self.relu(&difference)?;
            if !is_maximum {
                self.sub(a, &excess)?
            } else if self.is_constant(b) {
                self.add(&excess, b)?
            } else {
                // The NPU's compiler gets `relu(a - b) + b` wrong.
                let distance = self.unary(UnaryOp::Abs, &difference)?;
                let sum = self.add(a, b)?;
                let twice = self.add(&sum, &distance)?;
                self.affine(&twice, 0.5, 0.0)?
            }
        };
        Ok(result.with_kind(kind))
    }

    pub fn clamp(&mut self, x: &Tensor, low: f32, high: f32) -> Result<Tensor> {
        let top = high - low;
        if self.is_constant(x)
            || x.lookup.is_some()
            || !(top.is_normal() && (0.0..HUGE).contains(&top))
        {
            let low = self.scalar(low)?;
            let high = self.scalar(high)?;
            let raised = self.maximum(x, &low)?;
            return self.minimum(&raised, &high);
        }
        let shifted = self.affine(x, 1.0, -low)?;
        let clipped = self.composite(Composite::Clip { top }, &shifted)?;
        self.affine(&clipped, 1.0, low)
    }

    pub fn power(&mut self, x: &Tensor, exponent: f32) -> Result<Tensor> {
        const MAX_PRODUCTS: f32 = 16.0;
        if let Some(known) = self.known(&[x], |it| it[0].powf(exponent))? {
            return Ok(known);
        }
        match exponent {
            0.0 => self.filled(&x.shape, 1.0),
            1.0 => Ok(x.clone()),
            0.5 => self.unary(UnaryOp::Sqrt, x),
            -0.5 => self.unary(UnaryOp::Rsqrt, x),
            ..0.0 => {
                let power = self.power(x, -exponent)?;
                self.reciprocal(&power)
            }
            _ if exponent.fract() == 0.0 && exponent <= MAX_PRODUCTS => {
                let half = (exponent / 2.0).floor();
                let a = self.power(x, half)?;
                let b = self.power(x, exponent - half)?;
                self.mul(&a, &b)
            }
            _ => {
                require(
                    exponent.fract() != 0.0,
                    "a whole exponent may be at most 16",
                )?;
                // The floor keeps the logarithm of zero finite.
                let positive = self.affine(x, 1.0, 1e-20)?;
                let logarithm = self.unary(UnaryOp::Log, &positive)?;
                let scaled = self.affine(&logarithm, exponent, 0.0)?;
                self.unary(UnaryOp::Exp, &scaled)
            }
        }
    }

    /// The `axes` stay, with a size of 1.
    pub fn reduce(&mut self, kind: ReduceKind, x: &Tensor, axes: &[usize]) -> Result<Tensor> {
        require(axes.iter().all(|&axis| axis < x.rank()), MISFIT)?;
        let order = x.order();
        let is_reduced = |&at: &usize| axes.contains(&order[at]) && x.shape[order[at]] != 1;
        let axes = Vec::from_iter((0..x.rank()).filter(is_reduced));
        if axes.is_empty() {
            return Ok(x.clone());
        }
        let node = self.arranged(x, &order)?;
        let reduced = self.apply_in(Op::Reduce { kind, axes }, &[node], &order)?;
        Ok(reduced.with_kind(match kind {
            ReduceKind::Max | ReduceKind::Min => x.kind,
            ReduceKind::Sum => x.kind.max(Kind::Integer),
            ReduceKind::Mean => Kind::Real,
        }))
    }

    /// Applies an operator that works along the last axis to `axis`, with further `operands`.
    pub fn along(
        &mut self,
        op: Op,
        x: &Tensor,
        axis: usize,
        operands: &[Tensor],
    ) -> Result<Tensor> {
        require(axis < x.rank(), MISFIT)?;
        let order = x.order_ending_in(axis);
        let mut nodes = vec![self.arranged(x, &order)?];
        for operand in operands {
            nodes.push(self.plain(operand)?);
        }
        self.apply_in(op, &nodes, &order)
    }
}
