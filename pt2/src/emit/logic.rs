//! Comparisons, choices and masks, as arithmetic on 0 and 1.

use ptero_exir::{BinaryOp, UnaryOp};

use super::arithmetic::HUGE;
use super::{Emitter, Tensor, broadcast_shape};
use crate::archive::Kind;
use crate::error::{Result, require};

/// Models take anything from -10,000 to minus infinity to rule a position out.
const LEAST_MASK: f32 = 9999.0;
/// A factor this large is a mask's, whatever it multiplies.
const SURE_MASK: f32 = 1e8;

/// What reads a value. Both operators ignore an element that is far below the others, so a number
/// that fits into 16 bits does what a huge one does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masking {
    None,
    Softmax,
    Maximum,
}

#[derive(Clone, Copy, Debug)]
pub enum Comparison {
    Equal,
    NotEqual,
    Greater,
    GreaterOrEqual,
    Less,
    LessOrEqual,
}

impl Comparison {
    fn holds(self, a: f32, b: f32) -> f32 {
        f32::from(match self {
            Self::Equal => a == b,
            Self::NotEqual => a != b,
            Self::Greater => a > b,
            Self::GreaterOrEqual => a >= b,
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
        })
    }
}

impl Emitter {
    pub fn compare(&mut self, comparison: Comparison, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let exact = |it: &[f32]| comparison.holds(it[0], it[1]);
        let result = if let Some(known) = self.known(&[a, b], exact)? {
            known
        } else if let Some(huge) = self.uniform(b)?.filter(|it| it.abs() >= HUGE) {
            self.filled(&broadcast_shape(&[a, b])?, comparison.holds(0.0, huge))?
        } else {
            let (difference, is_negated) = match comparison {
                Comparison::Greater => (self.sub(a, b)?, false),
                Comparison::Less => (self.sub(b, a)?, false),
                Comparison::GreaterOrEqual => (self.sub(b, a)?, true),
                Comparison::LessOrEqual => (self.sub(a, b)?, true),
                Comparison::NotEqual => (self.distance(a, b)?, false),
                Comparison::Equal => (self.distance(a, b)?, true),
            };
            let is_positive = self.is_positive(&difference)?;
            match is_negated {
                true => self.not(&is_positive)?,
                false => is_positive,
            }
        };
        Ok(result.with_kind(Kind::Boolean))
    }

    pub fn equal(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.compare(Comparison::Equal, a, b)
    }

    fn distance(&mut self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let difference = self.sub(a, b)?;
        self.unary(UnaryOp::Abs, &difference)
    }

    fn is_positive(&mut self, x: &Tensor) -> Result<Tensor> {
        let result = if x.kind == Kind::Real {
            let sign = self.unary(UnaryOp::Sign, x)?;
            self.relu(&sign)?
        } else {
            // The NPU's clip fails on an input that reaches far beyond its bound.
            let positive = self.relu(x)?;
            let gap = self.affine(&positive, -1.0, 1.0)?;
            let is_zero = self.relu(&gap)?;
            self.affine(&is_zero, -1.0, 1.0)?
        };
        Ok(result.with_kind(Kind::Boolean))
    }

    pub fn not(&mut self, x: &Tensor) -> Result<Tensor> {
        let x = self.cast(x, Kind::Boolean)?;
        Ok(self.affine(&x, -1.0, 1.0)?.with_kind(Kind::Boolean))
    }

    /// Converts as PyTorch does: to whether it is not zero, or towards zero.
    pub fn cast(&mut self, x: &Tensor, kind: Kind) -> Result<Tensor> {
        if x.kind <= kind {
            return Ok(x.clone());
        } else if kind == Kind::Boolean {
            let zero = self.scalar(0.0)?;
            return self.compare(Comparison::NotEqual, x, &zero);
        } else if let Some(known) = self.known(&[x], |it| it[0].trunc())? {
            return Ok(known.with_kind(kind));
        }
        let size = self.unary(UnaryOp::Abs, x)?;
        let whole = self.unary(UnaryOp::Floor, &size)?;
        let sign = self.unary(UnaryOp::Sign, x)?;
        self.mul(&whole, &sign)
    }

    /// `a` where `condition` holds, and `b` elsewhere.
    pub fn choose(&mut self, condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let shape = broadcast_shape(&[condition, a, b])?;
        let condition = self.cast(condition, Kind::Boolean)?;
        if let Some(all) = self.uniform(&condition)? {
            let chosen = self.shallow(if all == 0.0 { b } else { a })?;
            return self.expand(&chosen, &shape);
        }
        let [a, b] = [self.shallow(a)?, self.shallow(b)?];
        let exact = |it: &[f32]| if it[0] == 0.0 { it[2] } else { it[1] };
        let result = if let Some(known) = self.known(&[&condition, &a, &b], exact)? {
            known
        } else if self.is_constant(&a) && self.is_constant(&b) {
            let difference = self.sub(&a, &b)?;
            self.scale_and_shift(&condition, Some(&difference), Some(&b))?
        } else {
            let opposite = self.not(&condition)?;
            let parts = [
                self.share(&a, &condition, &b)?,
                self.share(&b, &opposite, &a)?,
            ];
            self.add(&parts[0], &parts[1])?
        };
        Ok(self.expand(&result, &shape)?.with_kind(a.kind.max(b.kind)))
    }

    /// What `x` adds to a choice. Scores need not be cleared where the `other` is a mask.
    fn share(&mut self, x: &Tensor, condition: &Tensor, other: &Tensor) -> Result<Tensor> {
        if self.masking == Masking::Softmax && self.uniform(other)? == Some(-self.mask_depth) {
            return Ok(x.clone());
        }
        self.mul(x, condition)
    }

    /// A constant that a choice takes, with the depth of a mask for its huge negative numbers.
    fn shallow(&mut self, x: &Tensor) -> Result<Tensor> {
        match self.masking != Masking::None && self.is_constant(x) {
            true => self.with_depth(x, |value| value <= -LEAST_MASK),
            false => Ok(x.clone()),
        }
    }

    /// The same for a `constant` that is combined with `other`. Any other huge number is refused.
    pub(super) fn bounded(
        &mut self,
        constant: &Tensor,
        op: BinaryOp,
        other: &Tensor,
    ) -> Result<Tensor> {
        let least = if other.kind == Kind::Real {
            SURE_MASK
        } else {
            LEAST_MASK
        };
        let constant = match (self.masking, op) {
            (Masking::Softmax, BinaryOp::Add) => self.shallow(constant)?,
            (Masking::Softmax | Masking::Maximum, BinaryOp::Mul) => {
                self.with_depth(constant, |value| value.abs() >= least)?
            }
            _ => constant.clone(),
        };
        let values = self.load(constant.node)?;
        require(
            values.iter().all(|value| value.abs() < HUGE),
            "it takes an infinite or huge constant, which only a mask in front of a softmax or a maximum may be",
        )?;
        Ok(constant)
    }

    fn with_depth(&mut self, x: &Tensor, is_mask: impl Fn(f32) -> bool) -> Result<Tensor> {
        if !self.load(x.node)?.into_iter().any(&is_mask) {
            return Ok(x.clone());
        }
        self.has_masks = true;
        let depth = self.mask_depth;
        let replace = |it: &[f32]| {
            if is_mask(it[0]) {
                depth.copysign(it[0])
            } else {
                it[0]
            }
        };
        Ok(self.known(&[x], replace)?.expect("it is constant"))
    }
}
