//! Weights by the names of `transformers`, whatever holds them.

use std::ops::Range;

use ptero_exir::{Builder, Composite, Constant, Element, NodeId, Tensor, TensorType};

use crate::{Activation, Error};

/// The weights of a projection.
#[derive(Clone, Debug)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Constant,
    /// `[outputs]`.
    pub bias: Option<Constant>,
}

impl Linear {
    /// Adds `x Wᵀ + b` to a graph.
    pub fn apply(
        &self,
        g: &mut Builder,
        name: &str,
        x: NodeId,
    ) -> Result<NodeId, ptero_exir::Error> {
        let product = g.linear(name, x, self.weight.clone())?;
        let Some(bias) = &self.bias else {
            return Ok(product);
        };
        let bias = g.constant(&format!("{name}.bias"), bias.clone())?;
        g.add(&format!("{name}.biased"), product, bias)
    }

    /// The projection that gives only these outputs.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            weight: slice_rows(self.weight.clone(), rows.clone()),
            bias: self.bias.clone().map(|bias| slice_rows(bias, rows)),
        }
    }

    /// The projection that gives only these of the outputs.
    pub fn outputs(&self, range: Range<usize>) -> Self {
        let cut = |whole: &Constant| slice_rows(whole.clone(), range.clone());
        Self {
            weight: cut(&self.weight),
            bias: self.bias.as_ref().map(cut),
        }
    }

    /// The projection whose outputs are `factor` times as large.
    pub fn scaled(&self, factor: f32) -> Self {
        Self {
            weight: scaled(&self.weight, factor),
            bias: self.bias.as_ref().map(|bias| scaled(bias, factor)),
        }
    }
}

/// The constant times `factor`, computed at each load.
pub fn scaled(constant: &Constant, factor: f32) -> Constant {
    constant.map(move |values| {
        values.iter_mut().for_each(|value| *value *= factor);
        Ok(())
    })
}

/// Gives the tensor of a full name, which must have this shape.
type Fetch<'a> = &'a dyn Fn(&str, &[usize]) -> Result<Constant, Error>;

/// The weights under a prefix.
pub struct Weights<'a> {
    prefix: String,
    fetch: Fetch<'a>,
}

impl<'a> Weights<'a> {
    /// The weights that `fetch` gives, for a full name and the shape that the tensor must have.
    pub fn new(fetch: Fetch<'a>) -> Self {
        let prefix = String::new();
        Self { prefix, fetch }
    }

    /// Zeros under every name, for a network's outline before its weights are fetched.
    pub fn zeros() -> Self {
        Self::new(&|_, shape| {
            let ty = TensorType::new(Element::F32, shape);
            Ok(Constant::lazy(ty.clone(), move || {
                Tensor::from_real(ty.clone(), vec![0.0; ty.shape.iter().product()])
            }))
        })
    }

    /// The weights inside `module`.
    pub fn under(&self, module: &str) -> Self {
        let prefix = format!("{}{module}.", self.prefix);
        Self { prefix, ..*self }
    }

    /// The tensor `weight` of `module`.
    pub fn weight(&self, module: &str, shape: &[usize]) -> Result<Constant, Error> {
        (self.fetch)(&format!("{}{module}.weight", self.prefix), shape)
    }

    /// The tensor `bias` of `module`.
    pub fn bias(&self, module: &str, len: usize) -> Result<Constant, Error> {
        (self.fetch)(&format!("{}{module}.bias", self.prefix), &[len])
    }

    /// The tensor `name`, which is no module's weight.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Constant, Error> {
        (self.fetch)(&format!("{}{name}", self.prefix), shape)
    }

    /// The projection `module`, whose shape is `[outputs, inputs]`.
    pub fn linear(&self, module: &str, shape: [usize; 2], biased: bool) -> Result<Linear, Error> {
        let bias = || self.bias(module, shape[0]);
        Ok(Linear {
            weight: self.weight(module, &shape)?,
            bias: biased.then(bias).transpose()?,
        })
    }
}

/// Gives row `i` of each head the values of its row `order[i]`.
pub fn reorder_heads(constant: &Constant, order: Vec<usize>) -> Constant {
    let columns = constant.ty().shape.get(1).copied().unwrap_or(1);
    constant.map(move |values| {
        for head in values.chunks_exact_mut(order.len() * columns) {
            let rows = order.iter().map(|row| &head[row * columns..][..columns]);
            head.copy_from_slice(&rows.collect::<Vec<_>>().concat());
        }
        Ok(())
    })
}

impl Activation {
    /// Adds the function to a graph.
    pub fn apply(self, g: &mut Builder, x: NodeId) -> Result<NodeId, ptero_exir::Error> {
        match self {
            Self::Silu => {
                let sigmoid = g.sigmoid("sigmoid", x)?;
                g.mul("silu", x, sigmoid)
            }
            Self::Gelu => g.composite("gelu", Composite::Gelu, x, Element::F32),
            Self::GeluTanh => g.composite("gelu", Composite::GeluTanh, x, Element::F32),
        }
    }
}

/// A range of the first axis of `whole`.
pub fn slice_rows(whole: Constant, rows: Range<usize>) -> Constant {
    select_rows(whole, rows.collect())
}

pub(crate) fn select_rows(whole: Constant, rows: Vec<usize>) -> Constant {
    let shape = [&[rows.len()], &whole.ty().shape[1..]].concat();
    let columns: usize = shape[1..].iter().product();
    Constant::lazy(TensorType::new(Element::F32, shape.clone()), move || {
        let values = whole.load_real()?;
        let picked = rows.iter().map(|row| &values[row * columns..][..columns]);
        Tensor::from_f32(shape.clone(), Vec::from_iter(picked).concat())
    })
}
