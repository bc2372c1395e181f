//! What a backend demands of a quantized graph.

use ptero_exir::{Composite, Element, Encoding, Op, UnaryOp, WeightFormat};
use serde::{Deserialize, Serialize};

/// The width of an activation's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Width {
    /// Codes in `0..=255`.
    U8,
    /// Codes in `0..=65535`.
    U16,
}

impl Width {
    /// The largest code.
    pub fn max_code(self) -> i32 {
        match self {
            Self::U8 => 255,
            Self::U16 => 65535,
        }
    }

    /// The element type of this width with `encoding`.
    pub fn element(self, encoding: Encoding) -> Element {
        match self {
            Self::U8 => Element::U8(encoding),
            Self::U16 => Element::U16(encoding),
        }
    }
}

/// What an operator accepts for one operand. The quantizer converts operands that do not fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OperandRule {
    /// The narrowest width accepted.
    pub narrowest: Width,
    /// The widest width accepted.
    pub widest: Width,
    /// Whether the zero point must be the middle code: 128 or 32768.
    pub symmetric: bool,
}

impl OperandRule {
    /// Any encoding of exactly this width.
    pub fn exactly(width: Width) -> Self {
        Self {
            narrowest: width,
            widest: width,
            symmetric: false,
        }
    }
}

/// A backend's rules for quantized operators. The provided methods suit most integer hardware.
///
/// `width` is always the width of the operator's output. Operators that only move data share one
/// encoding between their inputs and their output, whatever the backend, and are not asked about.
pub trait Rules: Sync {
    /// Whether the backend runs `Linear` and `Conv2d` with weights in `format`, of `columns` inputs
    /// for each output channel.
    fn supports_weights(&self, _format: WeightFormat, _columns: usize, _width: Width) -> bool {
        true
    }

    /// Whether such weights, though supported, run so badly that any other format on offer is better.
    fn avoids_weights(&self, _format: WeightFormat, _columns: usize) -> bool {
        false
    }

    /// What `op` accepts as its operand number `index`, unless that is a weight or an index.
    fn operand(&self, op: &Op, index: usize, width: Width) -> OperandRule {
        GenericRules::operand_rule(op, index, width)
    }

    /// Whether a `Linear` drops the low byte of its sum, for 16-bit codes `a` with the zero point `a₀`
    /// and weights `b` of up to 8 bits: it has `⌊Σab / 256⌋ + ⌊(127 − a₀Σb) / 256⌋` units of 256.
    fn has_coarse_sums(&self) -> bool {
        false
    }

    /// Whether the backend takes `composite` whole, and rounds only its output. If it does not, each
    /// step of the body is quantized.
    fn takes_whole(&self, _composite: Composite) -> bool {
        false
    }

    /// The encoding of `op`'s output, where the backend fixes it.
    fn fixed_output(&self, op: &Op, width: Width) -> Option<Encoding> {
        let is_probability = matches!(op, Op::Softmax | Op::Unary(UnaryOp::Sigmoid));
        is_probability.then(|| Encoding {
            scale: 1.0 / (width.max_code() + 1) as f32,
            zero_point: 0,
        })
    }
}

/// The provided [`Rules`], for a backend with no demands of its own, which takes every element-wise
/// composite whole.
#[derive(Clone, Copy, Debug, Default)]
pub struct GenericRules;

impl GenericRules {
    fn operand_rule(op: &Op, index: usize, width: Width) -> OperandRule {
        if (op, index) != (&Op::MatMul, 1) {
            return OperandRule::exactly(width);
        }
        OperandRule {
            narrowest: Width::U8,
            widest: width,
            symmetric: true,
        }
    }
}

impl Rules for GenericRules {
    fn takes_whole(&self, composite: Composite) -> bool {
        composite.is_elementwise()
    }
}
