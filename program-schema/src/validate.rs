//! The rules that every method keeps, whether it was read or is about to be written.
//!
//! Every index is in range, every list holds the kind of value that it promises, and every
//! tensor has a sane shape and fits in its arena or its data.

use crate::limits::{MAX_RANK, MAX_TENSOR_BYTES};
use crate::{Allocation, DataId, Error, ExecutionPlan, Instruction, Storage, Tensor, Value};

/// Gives the length of a run of data, or `None` if the program has no such id.
type DataLen<'a> = &'a dyn Fn(DataId) -> Option<u64>;

pub(crate) fn validate(plan: &ExecutionPlan, data_len: DataLen<'_>) -> Result<(), Error> {
    check_plan(plan, data_len).map_err(|problem| Error::InvalidMethod {
        method: plan.name.clone(),
        problem,
    })
}

fn check_plan(plan: &ExecutionPlan, data_len: DataLen<'_>) -> Result<(), String> {
    for (index, value) in plan.values.iter().enumerate() {
        check_value(plan, value, data_len)
            .map_err(|problem| format!("value {index}: {problem}"))?;
    }
    for &index in plan.inputs.iter().chain(&plan.outputs) {
        in_range("input or output value", index, plan.values.len())?;
    }
    for (index, instruction) in plan.instructions.iter().enumerate() {
        check_instruction(plan, instruction)
            .map_err(|problem| format!("instruction {index}: {problem}"))?;
    }
    if plan
        .arena_sizes
        .iter()
        .any(|&size| i64::try_from(size).is_err())
    {
        return Err("an arena's size does not fit in 63 bits".into());
    }
    match plan
        .delegates
        .iter()
        .find(|delegate| data_len(delegate.blob).is_none())
    {
        Some(delegate) => Err(format!(
            "the blob of {} belongs to another program",
            delegate.id
        )),
        None => Ok(()),
    }
}

fn in_range(what: &str, index: usize, count: usize) -> Result<(), String> {
    if index < count {
        Ok(())
    } else {
        Err(format!("{what} {index} is named, but there are {count}"))
    }
}

fn check_value(plan: &ExecutionPlan, value: &Value, data_len: DataLen<'_>) -> Result<(), String> {
    let item = |index: usize, kind: &str, fits: fn(&Value) -> bool| {
        if plan.values.get(index).is_some_and(fits) {
            Ok(())
        } else {
            Err(format!("the list names value {index}, which is not {kind}"))
        }
    };
    match value {
        Value::Tensor(tensor) => check_tensor(plan, tensor, data_len),
        Value::IntList(items) => items
            .iter()
            .try_for_each(|&i| item(i, "an integer", |v| matches!(v, Value::Int(_)))),
        Value::TensorList(items) => items
            .iter()
            .try_for_each(|&i| item(i, "a tensor", |v| matches!(v, Value::Tensor(_)))),
        Value::OptionalTensorList(items) => items.iter().flatten().try_for_each(|&i| {
            item(i, "a tensor or null", |v| {
                matches!(v, Value::Tensor(_) | Value::Null)
            })
        }),
        _ => Ok(()),
    }
}

fn check_tensor(
    plan: &ExecutionPlan,
    tensor: &Tensor,
    data_len: DataLen<'_>,
) -> Result<(), String> {
    let rank = tensor.shape.len();
    if rank > MAX_RANK {
        return Err(format!(
            "a tensor has {rank} dimensions; the limit is {MAX_RANK}"
        ));
    }
    if tensor.dim_order.len() != rank || !(0..rank as u8).all(|d| tensor.dim_order.contains(&d)) {
        return Err(format!(
            "the dimension order of {tensor} does not name each dimension once"
        ));
    }
    // Empty dimensions count as 1, so that no product of some of the sizes can overflow either.
    let extent = (tensor.shape.iter()).fold(tensor.scalar_type.size() as u64, |n, &size| {
        n.saturating_mul(size.max(1) as u64)
    });
    if extent > MAX_TENSOR_BYTES
        || tensor
            .shape
            .iter()
            .any(|&size| i32::try_from(size).is_err())
    {
        return Err(format!(
            "{tensor} is too large; the limits are {MAX_TENSOR_BYTES} bytes and {} in a dimension",
            i32::MAX
        ));
    }
    let planned = |Allocation { arena, offset }: Allocation| {
        in_range("arena", arena, plan.arena_sizes.len())?;
        let size = plan.arena_sizes[arena];
        match offset.checked_add(tensor.byte_len()) {
            Some(end) if end <= size => Ok(()),
            _ => Err(format!(
                "{tensor} at offset {offset} does not fit in an arena of {size} bytes"
            )),
        }
    };
    let stored = |id: DataId| match data_len(id) {
        Some(len) if len == tensor.byte_len() => Ok(()),
        Some(len) => Err(format!(
            "{tensor} takes {} bytes, but its data has {len}",
            tensor.byte_len()
        )),
        None => Err(format!("the data of {tensor} belongs to another program")),
    };
    match tensor.storage {
        Storage::Unplanned | Storage::External(_) => Ok(()),
        Storage::Planned(allocation) => planned(allocation),
        Storage::Constant(id) => stored(id),
        Storage::Mutable {
            allocation,
            initial,
        } => planned(allocation).and(stored(initial)),
    }
}

fn check_instruction(plan: &ExecutionPlan, instruction: &Instruction) -> Result<(), String> {
    let value = |index: &usize| in_range("value", *index, plan.values.len());
    match instruction {
        Instruction::KernelCall { operator, args } => {
            in_range("operator", *operator, plan.operators.len())?;
            args.iter().try_for_each(value)
        }
        Instruction::DelegateCall { delegate, args } => {
            in_range("delegate", *delegate, plan.delegates.len())?;
            args.iter().try_for_each(value)
        }
        Instruction::Move { from, to } => value(from).and(value(to)),
        Instruction::JumpFalse {
            condition,
            destination,
        } => value(condition).and(in_range(
            "destination",
            *destination,
            plan.instructions.len() + 1,
        )),
        Instruction::Free { value: index } => value(index),
    }
}
