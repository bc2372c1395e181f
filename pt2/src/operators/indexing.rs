//! Operators that pick elements by the values of a tensor.

use super::Row;
use super::Rule::One;
use crate::archive::Kind;
use crate::emit::{Comparison, Emitter, Tensor, position};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "embedding",
        One(|g, c| g.pick(c.input()?, 0, c.tensor("indices")?)),
    ),
    ("index_select", One(index_select)),
    ("index _unsafe_index", One(index)),
    ("gather", One(gather)),
    ("index_put", One(index_put)),
    ("index_fill", One(index_fill)),
    ("one_hot", One(one_hot)),
];

fn index_select(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let picked = g.pick(c.input()?, c.axis("dim", 0)?, c.tensor("index")?)?;
    g.reshape(&picked, c.shape())
}

/// Each axis that has a tensor among the argument `indices`, with that tensor.
fn indexed_axes(c: &Call) -> Result<Vec<(usize, Tensor)>> {
    let indices = c.optional_tensors("indices")?;
    require(indices.len() <= c.input()?.rank(), MISFIT)?;
    let axes = indices.into_iter().enumerate();
    Ok(axes
        .filter_map(|(axis, index)| Some((axis, index?)))
        .collect())
}

/// The place of each element in one axis that joins all the indexed ones.
fn joint_index(g: &mut Emitter, x: &Tensor, indices: &[(usize, Tensor)]) -> Result<Tensor> {
    if let [(_, only)] = indices {
        return Ok(only.clone());
    }
    let mut joint = g.scalar(0.0)?;
    let mut reach = 1;
    for (axis, index) in indices {
        reach *= x.shape[*axis];
        require(
            reach <= 1 << 24,
            "its indexed axes hold more than 2^24 elements",
        )?;
        let size = g.scalar(x.shape[*axis] as f32)?;
        let zero = g.scalar(0.0)?;
        let is_from_end = g.compare(Comparison::Less, index, &zero)?;
        let place = g.scale_and_shift(&is_from_end, Some(&size), Some(index))?;
        joint = g.scale_and_shift(&joint, Some(&size), Some(&place))?;
    }
    Ok(joint.with_kind(Kind::Integer))
}

fn index(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let indices = indexed_axes(c)?;
    require(
        indices.iter().all(|(_, it)| !it.holds_booleans),
        "ptero lacks it for masks",
    )?;
    let axes = Vec::from_iter(indices.iter().map(|(axis, _)| *axis));
    let (&first, &last) = axes.first().zip(axes.last()).ok_or(MISFIT)?;
    // Indexed axes that are apart give their result in front.
    let start = if last - first + 1 == axes.len() {
        first
    } else {
        0
    };
    let mut permutation = Vec::from_iter(0..x.rank());
    permutation[start..].sort_by_key(|axis| !axes.contains(axis));
    let together = x.permute(&permutation)?;
    let joined = axes.iter().map(|&axis| x.shape[axis]).product();
    let flat = g.reshape(
        &together,
        &together.shape_with(start..start + axes.len(), &[joined]),
    )?;
    let joint = joint_index(g, x, &indices)?;
    g.pick(&flat, start, &joint)
}

fn gather(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let index = c.tensor("index")?;
    let along = c.axis("dim", 0)?;
    require(index.rank() == x.rank(), MISFIT)?;
    let mut indices = Vec::new();
    for (axis, &size) in index.shape.iter().enumerate() {
        let mut shape = vec![1; x.rank()];
        shape[axis] = size;
        let own = g.constant(&shape, |at| at as f32)?.with_kind(Kind::Integer);
        indices.push((axis, if axis == along { index.clone() } else { own }));
    }
    let joint = joint_index(g, x, &indices)?;
    let flat = g.reshape(x, &[x.count()])?;
    g.pick(&flat, 0, &joint)
}

fn index_put(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let values = c.tensor("values")?;
    require(
        !c.flag("accumulate", false)?,
        "ptero lacks it with `accumulate`",
    )?;
    let [(axis, index)] = &indexed_axes(c)?[..] else {
        return Err("ptero has it only with one tensor of indices".into());
    };
    if index.holds_booleans {
        require(
            values.count() == 1,
            "under a mask, ptero can put only one number",
        )?;
        let behind = x.rank().checked_sub(axis + index.rank()).ok_or(MISFIT)?;
        let mask = g.reshape(index, &[&index.shape[..], &vec![1; behind]].concat())?;
        return g.choose(&mask, values, x);
    }
    put(g, x, *axis, index, values)
}

fn index_fill(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let value = c.operand(g, 3)?;
    put(g, c.input()?, c.axis("dim", 0)?, c.tensor("index")?, &value)
}

fn put(
    g: &mut Emitter,
    x: &Tensor,
    axis: usize,
    index: &Tensor,
    values: &Tensor,
) -> Result<Tensor> {
    let places = g.values(index, "index")?.into_iter();
    let places = places.map(|it| position(it as i64, x.shape[axis]));
    g.put(x, axis, &places.collect::<Result<Vec<_>>>()?, values)
}

fn one_hot(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    let x = c.input()?;
    let classes = g.constant(&[c.count("num_classes", 0)?], |at| at as f32)?;
    let column = g.reshape(x, &[&x.shape[..], &[1]].concat())?;
    g.equal(&column, &classes.with_kind(Kind::Integer))
}
