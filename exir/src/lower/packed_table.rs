//! A table of bytes, in which the rows of 4-bit codes and of a [`Lattice`] take only their bits.
//!
//! It is read with ExecuTorch's portable operators alone. A *strip* has one byte for every 16th
//! column. Each code's high four bits are those of one stored strip times 1 or 16, and its low four
//! bits those of another times a lattice's factor. A row's *form* says which strips and factors.

use std::array::from_fn;

use ptero_program_schema::{Allocation, ExecutionPlan, ScalarType, Storage, Tensor, Value};

use super::host::{StoredTable, call, embedding};
use crate::{Lattice, TensorType};

const STRIPS: usize = 16;
const MASKS: [u8; 2] = [0xf0, 0x0f];
/// What a row's first strip and its form take.
const DIRECTION_BYTES: usize = 8;

/// For the high and then the low bits of each of a row's strips, the stored strip and its factor.
struct Form([[(usize, u8); STRIPS]; 2]);

impl Form {
    /// From the shortest to the longest, which holds any row.
    fn all() -> Vec<Self> {
        let generators = Lattice::ALL.map(Lattice::generator);
        let all = [&[][..]].into_iter().chain(generators).chain([&[1][..]]);
        all.map(Self::with).collect()
    }

    /// The shifts take the low bits of the first stored strips, and the high bits fill the rest.
    fn with(generator: &[i8]) -> Self {
        let shifts = STRIPS.checked_div(generator.len()).unwrap_or(0);
        let high = |strip: usize| match strip.checked_sub(shifts) {
            None => (strip, 1),
            Some(rest) => (shifts + rest / 2, [1, 16][rest % 2]),
        };
        let low = |strip: usize| match generator.len() {
            0 => (0, 0),
            group => (strip / group, generator[strip % group] as u8),
        };
        Self([from_fn(high), from_fn(low)])
    }

    fn stored_strips(&self) -> usize {
        self.0[0][STRIPS - 1].0 + 1
    }

    /// One byte of each stored strip, if they give these codes again.
    fn store(&self, codes: &[u8; STRIPS]) -> Option<[u8; STRIPS]> {
        let (mut stored, [high, low]) = ([0_u8; STRIPS], &self.0);
        for (strip, &code) in codes.iter().enumerate() {
            stored[high[strip].0] |= (code & MASKS[0]) >> high[strip].1.ilog2();
            if low[strip].1 == 1 {
                stored[low[strip].0] |= code & MASKS[1];
            }
        }
        let fits = |(&code, &(strip, factor)): (&u8, &(usize, u8))| {
            (stored[strip].wrapping_mul(factor) ^ code) & MASKS[1] == 0
        };
        codes.iter().zip(low).all(fits).then_some(stored)
    }
}

pub(super) struct Packed {
    pub strips: Vec<u8>,
    /// Each row's first strip, each row's form, and a strip of each byte's value. Then for the high
    /// and for the low bits, the forms' strips, factors and masks.
    pub directions: Vec<Vec<u8>>,
}

/// `None` if that would save nothing.
pub(super) fn pack(codes: &[u8], width: usize) -> Option<Packed> {
    let rows = codes.chunks_exact(Some(width).filter(|&it| it > 0 && it % STRIPS == 0)?);
    i32::try_from(STRIPS * rows.len()).ok()?;
    let (length, forms) = (width / STRIPS, Form::all());
    let (mut strips, mut starts, mut kinds) = (Vec::new(), Vec::new(), Vec::new());
    for row in rows {
        let (kind, runs) = forms.iter().enumerate().find_map(|(kind, form)| {
            let runs = row.as_chunks().0.iter().map(|run| form.store(run));
            Some((kind, runs.collect::<Option<Vec<_>>>()?))
        })?;
        starts.push(strips.len() / length);
        kinds.push(kind);
        for strip in 0..forms[kind].stored_strips() {
            strips.extend(runs.iter().map(|run| run[strip]));
        }
    }
    let values = Vec::from_iter((0..=u8::MAX).flat_map(|value| vec![value; length]));
    if strips.len() + starts.len() * DIRECTION_BYTES + values.len() >= codes.len() {
        return None;
    }
    let mut directions = vec![as_indices(starts), as_indices(kinds), values];
    for (bits, mask) in MASKS.into_iter().enumerate() {
        let sources = || forms.iter().flat_map(|form| form.0[bits]);
        directions.extend([
            as_indices(sources().map(|(strip, _)| strip)),
            as_indices(sources().map(|(_, factor)| factor.into())),
            as_indices(sources().map(|_| mask.into())),
        ]);
    }
    Some(Packed { strips, directions })
}

fn as_indices(values: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let bytes = |value| (value as i32).to_le_bytes();
    values.into_iter().flat_map(bytes).collect()
}

/// Adds operators to a plan. Each result has the indices' axes first, and lies in an arena of its own.
struct Steps<'a> {
    plan: &'a mut ExecutionPlan,
    outer: &'a [usize],
    arena_size: u64,
}

impl Steps<'_> {
    fn temporary(&mut self, scalar: ScalarType, inner: &[usize]) -> usize {
        let storage = Storage::Planned(Allocation {
            arena: self.plan.arena_sizes.len(),
            offset: self.arena_size,
        });
        let tensor = Tensor::new(scalar, [self.outer, inner].concat(), storage);
        self.arena_size += tensor.byte_len().next_multiple_of(64);
        self.plan.add_value(tensor)
    }

    fn gather(
        &mut self,
        scalar: ScalarType,
        inner: &[usize],
        [table, indices]: [usize; 2],
    ) -> usize {
        let rows = self.temporary(scalar, inner);
        embedding(self.plan, table, [indices, rows]);
        rows
    }

    fn call(
        &mut self,
        name: [&str; 2],
        args: &[usize],
        scalar: ScalarType,
        inner: &[usize],
    ) -> usize {
        let result = self.temporary(scalar, inner);
        call(self.plan, name, args.to_vec(), result);
        result
    }

    fn list(&mut self, items: impl IntoIterator<Item = usize>) -> usize {
        let items = items
            .into_iter()
            .map(|it| self.plan.add_value(Value::Int(it as i64)));
        let list = Value::IntList(items.collect());
        self.plan.add_value(list)
    }
}

/// Adds the gather of `indices` to `plan`. `result` has the type `ty`.
pub(super) fn emit(
    plan: &mut ExecutionPlan,
    table: &StoredTable,
    [indices, result]: [usize; 2],
    ty: &TensorType,
) {
    use ScalarType::{I32, U8};
    const ADD: [&str; 2] = ["aten::add", "out"];
    const VIEW: [&str; 2] = ["aten::view_copy", "out"];
    let (rows, length) = (table.node.ty.shape[0], table.node.ty.shape[1] / STRIPS);
    let mut constant = |scalar, shape: [usize; 2], data| {
        plan.add_value(Tensor::new(scalar, shape.to_vec(), Storage::Constant(data)))
    };
    let [starts, kinds] = [0, 1].map(|at| constant(I32, [rows, 1], table.directions[at]));
    let values = constant(U8, [256, length], table.directions[2]);
    let strips = constant(U8, [table.bytes as usize / length, length], table.data);
    let forms = [[3, 4, 5], [6, 7, 8]]
        .map(|it| it.map(|at| constant(I32, [Form::all().len(), STRIPS], table.directions[at])));
    let once = plan.add_value(Value::Int(1));

    let (outer, whole) = (&ty.shape[..ty.shape.len() - 1], &[STRIPS, length]);
    let mut steps = Steps {
        plan,
        outer,
        arena_size: 0,
    };
    let [start, kind] = [starts, kinds].map(|it| steps.gather(I32, &[1], [it, indices]));
    let sizes = steps.list(outer.iter().copied());
    let kind = steps.call(VIEW, &[kind, sizes], I32, &[]);
    let [high, low] = forms.map(|tables| {
        let [places, factors, masks] = tables.map(|it| steps.gather(I32, &[STRIPS], [it, kind]));
        let places = steps.call(ADD, &[places, start, once], I32, &[STRIPS]);
        let [stored, factors, masks] = [[strips, places], [values, factors], [values, masks]]
            .map(|operands| steps.gather(U8, whole, operands));
        let moved = steps.call(["aten::mul", "out"], &[stored, factors], U8, whole);
        steps.call(
            ["aten::bitwise_and", "Tensor_out"],
            &[moved, masks],
            U8,
            whole,
        )
    });
    let codes = steps.call(ADD, &[high, low, once], U8, whole);
    let order = steps.list((0..outer.len()).chain([outer.len() + 1, outer.len()]));
    let codes = steps.call(
        ["aten::permute_copy", "out"],
        &[codes, order],
        U8,
        &[length, STRIPS],
    );
    let sizes = steps.list(ty.shape.iter().copied());
    call(steps.plan, VIEW, vec![codes, sizes], result);
    steps.plan.arena_sizes.push(steps.arena_size);
}
