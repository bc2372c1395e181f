//! Composites: operators with a name and attributes, defined by a body of other operators.

use std::f32::consts::FRAC_2_PI;

use crate::{Builder, Constant, Element, Error, Graph, NodeId, Op, Tensor, TensorType, UnaryOp};

/// A function whose [body](Self::body) gives it a shape, a value and a gradient.
///
/// A backend that knows the name takes it whole, and only the output is rounded. Any other
/// backend gets the body, from [`expand_composites`](crate::passes::expand_composites).
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// `min(max(x, 0), top)`
    Clip {
        /// The highest result. Positive.
        top: f32,
    },
    /// `x · min(max(x + 3, 0), 6) / 6`
    HardSwish,
    /// `x / sqrt(sum(x²) + epsilon)` along the last axis.
    L2Norm {
        /// Keeps the divisor from zero. Positive.
        epsilon: f32,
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
            Self::Clip { .. } => "clip",
            Self::HardSwish => "hard_swish",
            Self::L2Norm { .. } => "l2_norm",
        }
    }

    /// The composite called `name`, if there is one. `attribute` gives each of its attributes.
    pub(crate) fn named<E>(
        name: &str,
        mut attribute: impl FnMut(&str) -> Result<f32, E>,
    ) -> Result<Option<Self>, E> {
        Ok(Some(match name {
            "gelu" => Self::Gelu,
            "gelu_tanh" => Self::GeluTanh,
            "soft_cap" => Self::SoftCap {
                cap: attribute("cap")?,
            },
            "clip" => Self::Clip {
                top: attribute("top")?,
            },
            "hard_swish" => Self::HardSwish,
            "l2_norm" => Self::L2Norm {
                epsilon: attribute("epsilon")?,
            },
            _ => return Ok(None),
        }))
    }

    /// Each attribute with its name.
    pub fn attributes(self) -> Vec<(&'static str, f32)> {
        match self {
            Self::Gelu | Self::GeluTanh | Self::HardSwish => Vec::new(),
            Self::Clip { top } => vec![("top", top)],
            Self::SoftCap { cap } => vec![("cap", cap)],
            Self::L2Norm { epsilon } => vec![("epsilon", epsilon)],
        }
    }

    /// Whether it maps each element of one input, so that a table can stand for it.
    pub fn is_elementwise(self) -> bool {
        match self {
            Self::Gelu
            | Self::GeluTanh
            | Self::SoftCap { .. }
            | Self::Clip { .. }
            | Self::HardSwish => true,
            Self::L2Norm { .. } => false,
        }
    }

    /// The definition for inputs of these shapes: a float graph whose last node is its one output.
    pub fn body(self, shapes: &[&[usize]]) -> Result<Graph, Error> {
        let mut builder = Builder::new(self.name());
        let input = |(index, shape): (usize, &&[usize])| {
            builder.input(&format!("input{index}"), Element::F32, shape)
        };
        let inputs = shapes.iter().enumerate().map(input);
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let output = match (self, inputs.as_slice()) {
            (Self::Gelu, &[x]) => gated_by_logit(&mut builder, x, &NORMAL_LOGIT)?,
            (Self::GeluTanh, &[x]) => {
                let slope = 2.0 * FRAC_2_PI.sqrt();
                gated_by_logit(&mut builder, x, &[slope, slope * 0.044_715])?
            }
            (Self::SoftCap { cap }, &[x]) => soft_cap(&mut builder, x, cap)?,
            (Self::L2Norm { epsilon }, &[x]) => l2_norm(&mut builder, x, epsilon)?,
            (Self::Clip { top }, &[x]) => clip(&mut builder, x, top)?,
            (Self::HardSwish, &[x]) => hard_swish(&mut builder, x)?,
            (
                Self::Gelu
                | Self::GeluTanh
                | Self::Clip { .. }
                | Self::HardSwish
                | Self::SoftCap { .. }
                | Self::L2Norm { .. },
                _,
            ) => {
                return Err(Error::InputCount {
                    graph: self.name().to_owned(),
                    expected: 1,
                    given: inputs.len(),
                });
            }
        };
        builder.finish(&[output])
    }
}

fn scalar(builder: &mut Builder, name: &str, value: f32) -> Result<NodeId, Error> {
    builder.constant(name, Constant::new(Tensor::from_f32([], vec![value])?))
}

/// `x · sigmoid(x · p(x²))`, for a polynomial `p` with these coefficients.
fn gated_by_logit(builder: &mut Builder, x: NodeId, coefficients: &[f32]) -> Result<NodeId, Error> {
    let coefficient = |builder: &mut Builder, power: usize| {
        scalar(builder, &format!("coefficient{power}"), coefficients[power])
    };
    let square = builder.mul("square", x, x)?;
    let degree = coefficients.len() - 1;
    let mut polynomial = coefficient(builder, degree)?;
    for power in (0..degree).rev() {
        let raised = builder.mul(&format!("raised{power}"), square, polynomial)?;
        let term = coefficient(builder, power)?;
        polynomial = builder.add(&format!("polynomial{power}"), raised, term)?;
    }
    let logit = builder.mul("logit", x, polynomial)?;
    let gate = builder.sigmoid("gate", logit)?;
    builder.mul("gated", x, gate)
}

/// `tanh(x)` is `2 · sigmoid(2x) - 1`.
fn soft_cap(builder: &mut Builder, x: NodeId, cap: f32) -> Result<NodeId, Error> {
    let slope = scalar(builder, "slope", 2.0 / cap)?;
    let span = scalar(builder, "span", 2.0 * cap)?;
    let lowest = scalar(builder, "lowest", -cap)?;
    let logit = builder.mul("logit", x, slope)?;
    let share = builder.sigmoid("share", logit)?;
    let above_lowest = builder.mul("above_lowest", share, span)?;
    builder.add("capped", above_lowest, lowest)
}

/// In this form, an input far above `top` costs no precision.
fn clip(builder: &mut Builder, x: NodeId, top: f32) -> Result<NodeId, Error> {
    let relu = Op::Unary(UnaryOp::Relu);
    let top = scalar(builder, "top", top)?;
    let positive = builder.apply("positive", relu.clone(), &[x])?;
    let gap = builder.sub("gap", top, positive)?;
    let room = builder.apply("room", relu, &[gap])?;
    builder.sub("clipped", top, room)
}

fn hard_swish(builder: &mut Builder, x: NodeId) -> Result<NodeId, Error> {
    let slope = scalar(builder, "slope", 1.0 / 6.0)?;
    let half = scalar(builder, "half", 0.5)?;
    let scaled = builder.mul("scaled", x, slope)?;
    let shifted = builder.add("shifted", scaled, half)?;
    let gate = clip(builder, shifted, 1.0)?;
    builder.mul("gated", x, gate)
}

/// An RMS norm rounds once, where squares, a sum and a division would round three times.
fn l2_norm(builder: &mut Builder, x: NodeId, epsilon: f32) -> Result<NodeId, Error> {
    let width = builder.shape(x).last().copied().unwrap_or(1);
    let count = width.max(1) as f32;
    let weight = Constant::lazy(TensorType::new(Element::F32, [width]), move || {
        Tensor::from_f32([width], vec![count.sqrt().recip(); width])
    });
    builder.rms_norm("norm", x, weight, epsilon / count)
}
