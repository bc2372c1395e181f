//! A table of bytes, in which the rows that use only their high four bits take half the room.
//!
//! It is read with ExecuTorch's portable operators alone. The table is stored as half rows. A narrow
//! row is one half row, with its first half in the high bits and its second in the low ones; so its
//! two halves are that half row times 1 and times 16, under the mask 0xf0.

use ptero_program_schema::{Allocation, ExecutionPlan, ScalarType, Storage, Tensor, Value};

use super::host::{StoredTable, call, embedding};
use crate::TensorType;

/// The factor and the mask for a half of a wide row, and for the two halves of a narrow one.
const KINDS: [[u8; 2]; 3] = [[1, 0xff], [1, 0xf0], [16, 0xf0]];
/// What the two indices of each half of a row take.
const DIRECTION_BYTES: usize = 16;

pub(super) struct Packed {
    pub halves: Vec<u8>,
    /// For each half of each row its place in `halves`, then its kind; then for each kind a half row
    /// of its factor, then of its mask.
    pub directions: [Vec<u8>; 4],
}

/// `None` if that would save nothing.
pub(super) fn pack(codes: &[u8], width: usize) -> Option<Packed> {
    let is_narrow = |row: &&[u8]| row.iter().fold(0, |all, code| all | code) & 0xf == 0;
    let rows = codes.chunks_exact(Some(width).filter(|&it| it > 0 && it % 2 == 0)?);
    let half = width / 2;
    let saves =
        rows.clone().filter(is_narrow).count() * half > rows.len() * DIRECTION_BYTES + 6 * half;
    if !saves || i32::try_from(2 * rows.len()).is_err() {
        return None;
    }
    let (mut halves, mut places, mut kinds) = (Vec::new(), Vec::new(), Vec::<i32>::new());
    for row in rows {
        let place = (halves.len() / half) as i32;
        if is_narrow(&row) {
            halves.extend(
                row.iter()
                    .zip(&row[half..])
                    .map(|(first, second)| first | second >> 4),
            );
            places.extend([place, place]);
            kinds.extend([1, 2]);
        } else {
            halves.extend(row);
            places.extend([place, place + 1]);
            kinds.extend([0, 0]);
        }
    }
    let bytes = |indices: &[i32]| indices.iter().flat_map(|it| it.to_le_bytes()).collect();
    let spelled = |part: usize| KINDS.iter().flat_map(|it| vec![it[part]; half]).collect();
    let directions = [bytes(&places), bytes(&kinds), spelled(0), spelled(1)];
    Some(Packed { halves, directions })
}

/// Adds the gather of `indices` to `plan`. `result` has the type `ty`.
pub(super) fn emit(
    plan: &mut ExecutionPlan,
    table: &StoredTable,
    [indices, result]: [usize; 2],
    ty: &TensorType,
) {
    let (rows, half) = (table.node.ty.shape[0], table.node.ty.shape[1] / 2);
    let constants = [
        (ScalarType::I32, [rows, 2], table.directions[0]),
        (ScalarType::I32, [rows, 2], table.directions[1]),
        (ScalarType::U8, [KINDS.len(), half], table.directions[2]),
        (ScalarType::U8, [KINDS.len(), half], table.directions[3]),
        (
            ScalarType::U8,
            [table.bytes as usize / half, half],
            table.data,
        ),
    ];
    let [all_places, all_kinds, all_factors, all_masks, all_halves] =
        constants.map(|(scalar, shape, data)| {
            plan.add_value(Tensor::new(scalar, shape.to_vec(), Storage::Constant(data)))
        });

    let (arena, mut arena_size) = (plan.arena_sizes.len(), 0);
    let mut temporary = |scalar, inner: &[usize]| {
        let storage = Storage::Planned(Allocation {
            arena,
            offset: arena_size,
        });
        let tensor = Tensor::new(
            scalar,
            [&ty.shape[..ty.shape.len() - 1], inner].concat(),
            storage,
        );
        arena_size += tensor.byte_len().next_multiple_of(64);
        plan.add_value(tensor)
    };
    let [places, kinds] = [(); 2].map(|()| temporary(ScalarType::I32, &[2]));
    let [halves, factors, masks, shifted, codes] =
        [(); 5].map(|()| temporary(ScalarType::U8, &[2, half]));
    plan.arena_sizes.push(arena_size);

    embedding(plan, all_places, [indices, places]);
    embedding(plan, all_kinds, [indices, kinds]);
    embedding(plan, all_halves, [places, halves]);
    embedding(plan, all_factors, [kinds, factors]);
    embedding(plan, all_masks, [kinds, masks]);
    call(plan, ["aten::mul", "out"], vec![halves, factors], shifted);
    call(
        plan,
        ["aten::bitwise_and", "Tensor_out"],
        vec![shifted, masks],
        codes,
    );
    let sizes = ty
        .shape
        .iter()
        .map(|&size| plan.add_value(Value::Int(size as i64)));
    let sizes = Value::IntList(sizes.collect());
    let sizes = plan.add_value(sizes);
    call(plan, ["aten::view_copy", "out"], vec![codes, sizes], result);
}
