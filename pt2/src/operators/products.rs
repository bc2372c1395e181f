//! Matrix products and attention.

use ptero_exir::{Op, ReduceKind};

use super::Row;
use super::Rule::One;
use super::arithmetic::binary;
use super::movement::remap;
use crate::archive::Kind;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "linear",
        One(|g, c| g.linear(c.input()?, c.tensor("weight")?, c.optional_tensor("bias"))),
    ),
    (
        "matmul mm bmm mv dot",
        One(|g, c| binary(g, c, Emitter::matmul)),
    ),
    ("addmm baddbmm", One(add_product)),
    ("outer", One(|g, c| binary(g, c, outer))),
    ("einsum", One(einsum)),
    ("scaled_dot_product_attention", One(attention)),
];

fn add_product(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let [a, b] = [c.operand(g, 1)?, c.operand(g, 2)?];
    let product = g.matmul(&a, &b)?;
    let [alpha, beta] = [
        c.optional_operand(g, "alpha")?,
        c.optional_operand(g, "beta")?,
    ];
    let term = g.scale_and_shift(c.input()?, beta.as_ref(), None)?;
    g.scale_and_shift(&product, alpha.as_ref(), Some(&term))
}

fn outer(g: &mut Emitter, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let column = g.reshape(a, &[a.count(), 1])?;
    g.mul(&column, b)
}

fn attention(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    require(
        c.number("dropout_p", 0.0)? == 0.0,
        "the model is in training mode; call `model.eval()` before exporting it",
    )?;
    let queries = c.input()?;
    let &[.., rows, size] = &queries.shape[..] else {
        return Err(MISFIT.into());
    };
    let mut entries = [c.tensor("key")?.clone(), c.tensor("value")?.clone()];
    if c.flag("enable_gqa", false)? {
        let heads = queries.shape[queries.axis(-3)?];
        for x in &mut entries {
            let axis = x.axis(-3)?;
            let groups = x.shape[axis];
            *x = remap(g, x, axis, heads, |head| head * groups / heads)?;
        }
    }
    let [keys, values] = entries;
    let queries = g.affine(
        queries,
        c.float("scale", (size as f32).sqrt().recip())?,
        0.0,
    )?;
    let mut scores = g.matmul(&queries, &keys.swap(-1, -2)?)?;
    let last = scores.axis(-1)?;
    let mut mask = c.optional_tensor("attn_mask").cloned();
    if c.flag("is_causal", false)? {
        let columns = scores.shape[last];
        let seen = g.constant(&[rows, columns], |at| {
            f32::from(at % columns <= at / columns)
        })?;
        mask = Some(seen.typed_as(Kind::Boolean));
    }
    if let Some(mut mask) = mask {
        if mask.holds_booleans {
            let [zero, infinite] = [g.scalar(0.0)?, g.scalar(f32::NEG_INFINITY)?];
            mask = g.choose(&mask, &zero, &infinite)?;
        }
        scores = g.add(&scores, &mask)?;
    }
    let weights = g.along(Op::Softmax, &scores, last, &[])?;
    g.matmul(&weights, &values)
}

/// An operand of `einsum`, with a label for each axis.
struct Labelled {
    tensor: Tensor,
    labels: Vec<char>,
}

impl Labelled {
    /// The axes that an ellipsis stands for are labelled with digits, from the last one back.
    fn new(term: &str, tensor: Tensor) -> Result<Self> {
        let labels = expand_ellipsis(term, tensor.rank());
        let is_unique = |at: usize| !labels[..at].contains(&labels[at]);
        require(labels.len() == tensor.rank(), MISFIT)?;
        require(
            (0..labels.len()).all(is_unique),
            "ptero lacks it for diagonals",
        )?;
        Ok(Self { tensor, labels })
    }

    fn size(&self, label: char) -> usize {
        let axis = self.labels.iter().position(|&it| it == label);
        axis.map_or(1, |axis| self.tensor.shape[axis])
    }

    /// The tensor with these axes. Those that it lacks have size 1, and its others are summed.
    fn with_axes(&self, g: &mut Emitter, labels: &[char]) -> Result<Tensor> {
        let place = |axis: usize| labels.iter().position(|&it| it == self.labels[axis]);
        let mut axes = Vec::from_iter(0..self.labels.len());
        let others = Vec::from_iter(axes.iter().copied().filter(|&it| place(it).is_none()));
        let summed = g.reduce(ReduceKind::Sum, &self.tensor, &others)?;
        axes.sort_by_key(|&axis| place(axis));
        let shape = Vec::from_iter(labels.iter().map(|&label| self.size(label)));
        g.reshape(&summed.permute(&axes)?, &shape)
    }

    /// The product with `other`, summed over all labels but those that are `needed`.
    fn times(&self, g: &mut Emitter, other: &Self, needed: &[char]) -> Result<Self> {
        let of = |x: &Self, y: &Self, is_shared, is_needed| {
            let fits =
                |it: &char| y.labels.contains(it) == is_shared && needed.contains(it) == is_needed;
            Vec::from_iter(x.labels.iter().copied().filter(fits))
        };
        let batch = of(self, other, true, true);
        let summed = of(self, other, true, false);
        let rows = of(self, other, false, true);
        let columns = of(other, self, false, true);
        let labels = [&batch[..], &rows, &columns].concat();
        if summed.is_empty() {
            let [a, b] = [self.with_axes(g, &labels)?, other.with_axes(g, &labels)?];
            let tensor = g.mul(&a, &b)?;
            return Ok(Self { tensor, labels });
        }
        let mut matrices = |x: &Self, down: &[char], across: &[char]| {
            let ordered = x.with_axes(g, &[&batch[..], down, across].concat())?;
            let sizes = [down, across].map(|it| it.iter().map(|&label| x.size(label)).product());
            g.reshape(
                &ordered,
                &ordered.shape_with(batch.len()..ordered.rank(), &sizes),
            )
        };
        let [a, b] = [
            matrices(self, &rows, &summed)?,
            matrices(other, &summed, &columns)?,
        ];
        let product = g.matmul(&a, &b)?;
        let shape = Vec::from_iter(labels.iter().map(|&it| self.size(it).max(other.size(it))));
        let tensor = g.reshape(&product, &shape)?;
        Ok(Self { tensor, labels })
    }
}

fn expand_ellipsis(term: &str, rank: usize) -> Vec<char> {
    let named = term.chars().filter(|&it| it != '.').count();
    let digits: String = ('0'..='9').take(rank.saturating_sub(named)).collect();
    let digits: String = digits.chars().rev().collect();
    term.replacen("...", &digits, 1).chars().collect()
}

fn einsum(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let equation = c
        .text("equation")
        .filter(|it| it.len() < 256)
        .ok_or(MISFIT)?
        .replace(' ', "");
    let (terms, result) = match equation.split_once("->") {
        Some((terms, result)) => (terms, result.to_owned()),
        None => {
            let is_single = |it: &char| it.is_alphabetic() && equation.matches(*it).count() == 1;
            let mut singles = Vec::from_iter(equation.chars().filter(is_single));
            singles.sort_unstable();
            (&equation[..], "...".chars().chain(singles).collect())
        }
    };
    let result = expand_ellipsis(&result, c.shape().len());
    let operands = terms.split(',').zip(c.tensors("tensors")?);
    let operands = operands.map(|(term, tensor)| Labelled::new(term, tensor));
    let mut operands = operands.collect::<Result<Vec<_>>>()?;
    operands.reverse();
    let mut product = operands.pop().ok_or(MISFIT)?;
    while let Some(next) = operands.pop() {
        let later = operands.iter().flat_map(|it| &it.labels);
        let needed = Vec::from_iter(later.chain(&result).copied());
        product = product.times(g, &next, &needed)?;
    }
    product.with_axes(g, &result)
}
