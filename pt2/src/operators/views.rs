//! Operators whose result shows the memory of their operand.

use super::Row;
use super::Rule::{self, Convert, Reshape};
use crate::emit::{Emitter, Tensor, position};
use crate::error::{MISFIT, Result, require};
use crate::import::call::Call;

pub const ROWS: &[Row] = &[
    (
        "view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze",
        Reshape,
    ),
    (
        "to _to_copy type_as clone contiguous alias detach lift_fresh",
        Convert(convert),
    ),
    (
        "dropout feature_dropout alpha_dropout native_dropout",
        Convert(dropout),
    ),
    (
        "expand expand_as broadcast_to",
        Rule::View(|c| one(View::Expand(c.shape().into()))),
    ),
    (
        "permute",
        Rule::View(|c| one(View::Permute(c.axes("dims")?))),
    ),
    (
        "transpose",
        Rule::View(|c| swap(c, c.axis("dim0", 0)?, c.axis("dim1", 0)?)),
    ),
    (
        "t numpy_T",
        Rule::View(|c| one(View::Permute((0..c.input()?.rank()).rev().collect()))),
    ),
    (
        "mT",
        Rule::View(|c| swap(c, c.input()?.axis(-1)?, c.input()?.axis(-2)?)),
    ),
    ("movedim", Rule::View(movedim)),
    ("slice", Rule::View(|c| one(slice(c)?))),
    ("narrow", Rule::View(narrow)),
    ("select", Rule::View(|c| Ok(vec![select(c)?]))),
    (
        "split split_with_sizes chunk tensor_split",
        Rule::View(split),
    ),
    ("unbind", Rule::View(unbind)),
];

/// One step from a tensor to a view of it.
#[derive(Clone, Debug)]
pub enum View {
    Reshape(Vec<usize>),
    Expand(Vec<usize>),
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: usize,
        end: usize,
        step: usize,
    },
}

type Views = Result<Vec<Vec<View>>>;

impl View {
    fn range(axis: usize, start: usize, end: usize) -> Self {
        let step = 1;
        Self::Slice {
            axis,
            start,
            end,
            step,
        }
    }

    pub fn apply_all(g: &mut Emitter, steps: &[Self], x: &Tensor) -> Result<Tensor> {
        steps
            .iter()
            .try_fold(x.clone(), |x, step| step.apply(g, &x))
    }

    fn apply(&self, g: &mut Emitter, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Reshape(ref shape) => g.reshape(x, shape),
            Self::Expand(ref shape) => g.expand(x, shape),
            Self::Permute(ref permutation) => x.permute(permutation),
            Self::Slice {
                axis,
                start,
                end,
                step: 1,
            } => g.slice(x, axis, start..end),
            Self::Slice {
                axis,
                start,
                end,
                step,
            } => g.take(x, axis, &Vec::from_iter((start..end).step_by(step))),
        }
    }

    /// `whole`, with `part` in the place of the view that `steps` lead to.
    pub fn write_back(
        g: &mut Emitter,
        steps: &[Self],
        whole: &Tensor,
        part: &Tensor,
    ) -> Result<Tensor> {
        let part = match steps {
            [] => return Ok(part.clone()),
            [_] => part.clone(),
            [first, rest @ ..] => {
                let inner = first.apply(g, whole)?;
                Self::write_back(g, rest, &inner, part)?
            }
        };
        match steps[0] {
            Self::Reshape(_) => g.reshape(&part, &whole.shape),
            Self::Expand(_) => {
                require(
                    part.count() == whole.count(),
                    "it writes to an expanded tensor",
                )?;
                g.reshape(&part, &whole.shape)
            }
            Self::Permute(ref permutation) => part.permute_back(permutation),
            Self::Slice {
                axis,
                start,
                end,
                step,
            } => g.put(
                whole,
                axis,
                &Vec::from_iter((start..end).step_by(step)),
                &part,
            ),
        }
    }
}

fn one(step: View) -> Views {
    Ok(vec![vec![step]])
}

fn convert(g: &mut Emitter, c: &Call) -> Result<Tensor> {
    g.cast(c.input()?, c.results[0].kind)
}

fn dropout(_: &mut Emitter, c: &Call) -> Result<Tensor> {
    require(
        !c.flag("train", false)? || c.number("p", 0.0)? == 0.0,
        "the model is in training mode; call `model.eval()` before exporting it",
    )?;
    Ok(c.input()?.clone())
}

fn swap(c: &Call, a: usize, b: usize) -> Views {
    let mut permutation = Vec::from_iter(0..c.input()?.rank());
    permutation.swap(a, b);
    one(View::Permute(permutation))
}

fn movedim(c: &Call) -> Views {
    let sources = c.axes("source")?;
    let destinations = c.axes("destination")?;
    let rank = c.input()?.rank();
    let mut others = (0..rank).filter(|axis| !sources.contains(axis));
    let source = |axis| match destinations.iter().position(|&it| it == axis) {
        Some(moved) => sources.get(moved).copied(),
        None => others.next(),
    };
    let permutation = (0..rank).map(source).collect::<Option<_>>();
    one(View::Permute(permutation.ok_or(MISFIT)?))
}

pub(super) fn slice(c: &Call) -> Result<View> {
    let axis = c.axis("dim", 0)?;
    let size = c.input()?.shape[axis] as i64;
    let bound = |it: i64| (if it < 0 { it + size } else { it }).clamp(0, size) as usize;
    let start = bound(c.integer("start", 0)?);
    Ok(View::Slice {
        axis,
        start,
        end: bound(c.integer("end", size)?).max(start),
        step: c.count("step", 1)?,
    })
}

fn narrow(c: &Call) -> Views {
    let axis = c.axis("dim", 0)?;
    let start = position(c.integer("start", 0)?, c.input()?.shape[axis])?;
    one(View::range(axis, start, start + c.count("length", 1)?))
}

fn at_index(x: &Tensor, axis: usize, index: usize) -> Vec<View> {
    let without_axis = x.shape_with(axis..axis + 1, &[]);
    vec![
        View::range(axis, index, index + 1),
        View::Reshape(without_axis),
    ]
}

pub(super) fn select(c: &Call) -> Result<Vec<View>> {
    let x = c.input()?;
    let axis = c.axis("dim", 0)?;
    Ok(at_index(
        x,
        axis,
        position(c.integer("index", 0)?, x.shape[axis])?,
    ))
}

/// The sizes of the results say where the cuts are.
fn split(c: &Call) -> Views {
    let axis = c.axis("dim", 0)?;
    let mut end = 0;
    let mut parts = Vec::new();
    for result in &c.results {
        let start = end;
        end += result.shape.get(axis).ok_or(MISFIT)?;
        parts.push(vec![View::range(axis, start, end)]);
    }
    Ok(parts)
}

fn unbind(c: &Call) -> Views {
    let x = c.input()?;
    let axis = c.axis("dim", 0)?;
    Ok((0..c.results.len())
        .map(|index| at_index(x, axis, index))
        .collect())
}
