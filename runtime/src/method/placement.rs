//! Giving each tensor of a method its place in memory.

use ptero_program_schema::{Bytes, ExecutionPlan, Program, Storage, Tensor};

use crate::memory::Place;
use crate::{Buffer, Error};

pub(super) struct Placement {
    pub places: Vec<Option<Place>>,
    /// As much of each planned arena as tensors use, then one for tensors that the plan left out.
    pub arena_lens: Vec<usize>,
    pub constants: Vec<Bytes>,
}

impl Placement {
    pub fn new(program: &Program, plan: &ExecutionPlan) -> Result<Self, Error> {
        let first_arena = plan.inputs.len() + plan.outputs.len();
        let spare_arena = plan.arena_sizes.len();
        let first_constant = first_arena + spare_arena + 1;
        let mut caller_buffer = vec![None; plan.values.len()];
        for (source, &value) in plan.inputs.iter().chain(&plan.outputs).enumerate() {
            caller_buffer[value].get_or_insert(source);
        }

        let mut arena_lens = vec![0_usize; spare_arena + 1];
        let mut constants = Vec::new();
        let mut place = |tensor: &Tensor, caller_buffer: Option<usize>| {
            let too_large = || {
                refusal(
                    plan,
                    format!("{tensor} does not fit in this machine's address space"),
                )
            };
            let len = usize::try_from(tensor.byte_len()).map_err(|_| too_large())?;
            let mut constant = |bytes| {
                constants.push(bytes);
                Ok(Place::whole(first_constant + constants.len() - 1, len))
            };
            let (arena, offset) = match (&tensor.storage, caller_buffer) {
                (Storage::Constant(id), _) => return constant(program.data(*id)),
                (Storage::External(key), _) => return constant(external(program, plan, key, len)?),
                (Storage::Planned(allocation) | Storage::Mutable { allocation, .. }, _) => {
                    (allocation.arena, usize::try_from(allocation.offset).ok())
                }
                (_, Some(source)) => return Ok(Place::whole(source, len)),
                (_, None) => (
                    spare_arena,
                    arena_lens[spare_arena].checked_next_multiple_of(Buffer::ALIGNMENT),
                ),
            };
            let end = offset
                .and_then(|offset| offset.checked_add(len))
                .ok_or_else(too_large)?;
            arena_lens[arena] = arena_lens[arena].max(end);
            Ok(Place {
                source: first_arena + arena,
                offset: end - len,
                len,
            })
        };
        let places = (plan.values.iter().zip(caller_buffer))
            .map(|(value, source)| {
                value
                    .as_tensor()
                    .map(|tensor| place(tensor, source))
                    .transpose()
            })
            .collect::<Result<_, Error>>()?;
        Ok(Self {
            places,
            arena_lens,
            constants,
        })
    }
}

fn external(
    program: &Program,
    plan: &ExecutionPlan,
    key: &str,
    len: usize,
) -> Result<Bytes, Error> {
    let bytes = program.required_data(key)?;
    if bytes.len() != len {
        let problem = format!(
            "the tensor `{key}` takes {len} bytes, but its data has {}; give the .ptd file that was \
             exported with this program",
            bytes.len()
        );
        return Err(refusal(plan, problem));
    }
    Ok(bytes)
}

fn refusal(plan: &ExecutionPlan, problem: String) -> Error {
    let method = plan.name.clone();
    Error::Load { method, problem }
}
