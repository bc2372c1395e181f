//! Composites: functions with a name, defined by a body of operators.

mod body;

use std::f32::consts::FRAC_2_PI;

pub use body::CompositeCall;
use body::{Body, Value};

/// A function of each element of one tensor. [`Builder::composite`](crate::Builder::composite) adds
/// its body to a graph, between two [converts](crate::Op::Convert), so it runs, has a shape and a
/// gradient as any nodes do.
///
/// A backend that knows the name takes it whole: the body stays in floats, and only the output is
/// rounded. For any other backend the quantizer rounds each step, and the name is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Composite {
    /// `x · Φ(x)`, where `Φ` is the normal distribution function.
    Gelu,
    /// GELU with `Φ(x)` taken as `(1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`.
    GeluTanh,
    /// `cap · tanh(x / cap)`
    SoftCap {
        /// The bound that the result approaches. Positive.
        cap: f32,
    },
}

/// `logit(Φ(x)) / x` in powers of `x²`: a minimax fit that puts GELU within 7e-8 for every `x`.
const NORMAL_LOGIT: [f32; 7] = [
    1.595_768_9,
    7.266_782e-2,
    -6.590_945e-5,
    -1.105_559e-4,
    7.946_23e-6,
    -2.672_939_6e-7,
    3.618_731_3e-9,
];

impl Composite {
    /// The name in the text form and in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::SoftCap { .. } => "soft_cap",
        }
    }

    /// The composite called `name`, with a placeholder for any parameter.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let all = [Self::Gelu, Self::GeluTanh, Self::SoftCap { cap: 1.0 }];
        all.into_iter().find(|it| it.name() == name)
    }

    /// The name and the place of its parameter, which must be positive.
    pub(crate) fn parameter(&mut self) -> Option<(&'static str, &mut f32)> {
        match self {
            Self::Gelu | Self::GeluTanh => None,
            Self::SoftCap { cap } => Some(("cap", cap)),
        }
    }

    /// The result is the last value that is made.
    fn define(self, body: &mut Body, x: Value) -> Value {
        match self {
            Self::Gelu => gated_by_logit(body, x, &NORMAL_LOGIT),
            Self::GeluTanh => {
                let slope = 2.0 * FRAC_2_PI.sqrt();
                gated_by_logit(body, x, &[slope, slope * 0.044_715])
            }
            Self::SoftCap { cap } => {
                let [slope, span, lowest] = [2.0 / cap, 2.0 * cap, -cap].map(|it| body.scalar(it));
                let logit = body.mul(x, slope);
                let share = body.sigmoid(logit);
                let above_lowest = body.mul(share, span);
                body.add(above_lowest, lowest)
            }
        }
    }
}

/// `x · sigmoid(x · p(x²))`, for a polynomial `p` with these coefficients.
fn gated_by_logit(body: &mut Body, x: Value, coefficients: &[f32]) -> Value {
    let square = body.mul(x, x);
    let mut polynomial = body.scalar(coefficients[coefficients.len() - 1]);
    for &coefficient in coefficients.iter().rev().skip(1) {
        let (raised, coefficient) = (body.mul(square, polynomial), body.scalar(coefficient));
        polynomial = body.add(raised, coefficient);
    }
    let logit = body.mul(x, polynomial);
    let gate = body.sigmoid(logit);
    body.mul(x, gate)
}
