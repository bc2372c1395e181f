//! From the flatbuffer to the model types.

use std::collections::BTreeMap;

use flatbuffers::{Follow, InvalidFlatbuffer, Vector, VerifierOptions};

use xxhash_rust::xxh3::xxh3_64;

use super::Contents;
use super::layout::Layout;
use crate::header::Header;
use crate::limits::{MAX_DECODED_BYTES, MAX_EXPANSION, MAX_FLATBUFFER_BYTES, MAX_TABLES};
use crate::validate::validate;
use crate::{
    Allocation, BackendDelegate, Bytes, CompileSpec, Error, ExecutionPlan, Instruction, Operator,
    ScalarType, Storage, Tensor, Value, checksum, wire,
};

pub(super) fn decode(file: Bytes) -> Result<Contents, Error> {
    let header = Header::parse(&file)?;
    let program_len = header
        .as_ref()
        .map_or(file.len(), |header| header.program_len as usize);
    let root = verify(&file[..program_len], header.is_some())?;
    if root.version() != 0 {
        return Err(Error::Unsupported(format!(
            "schema version {}",
            root.version()
        )));
    }
    let layout = Layout::new(&file, root, header.as_ref())?;
    let mut decoder = Decoder {
        layout,
        budget: MAX_DECODED_BYTES,
    };
    let methods = decoder.list(root.plans(), Decoder::plan)?;
    let mut named_data = BTreeMap::new();
    for entry in root.named_data().into_iter().flatten() {
        decoder.layout.segment(entry.segment())?;
        named_data
            .entry(decoder.text(entry.key())?)
            .or_insert(entry.segment() as usize);
    }
    let Layout { segments, data, .. } = decoder.layout;
    // Damage to the record's key must not turn the checks off, so its content counts too.
    let last_is_record = || {
        let record = &file[segments.last()?.clone()];
        checksum::decode(record, segments.len()).map(|_| segments.len() - 1)
    };
    let checksum_segment = named_data.remove(checksum::KEY).or_else(last_is_record);
    let record = checksum_segment.map(|index| (index, xxh3_64(&file[segments[index].clone()])));
    for method in &methods {
        validate(method, &|id| data.get(id.0).map(|range| range.len() as u64))
            .map_err(|error| Error::Damaged(error.to_string()))?;
    }
    Ok(Contents {
        file,
        program_len,
        methods,
        segments,
        data,
        named_data,
        record,
        watch: None,
    })
}

fn verify(flatbuffer: &[u8], has_header: bool) -> Result<wire::Program<'_>, Error> {
    let len = flatbuffer.len();
    if len as u64 > MAX_FLATBUFFER_BYTES {
        return Err(Error::Limit(format!(
            "its description takes {len} bytes, over 2 GiB"
        )));
    }
    let options = VerifierOptions {
        max_tables: MAX_TABLES,
        // The verifier counts a part each time it is referred to, so this bounds the decoded size.
        max_apparent_size: len.saturating_mul(MAX_EXPANSION),
        ..VerifierOptions::default()
    };
    flatbuffers::root_with_opts::<wire::Program<'_>>(&options, flatbuffer).map_err(|error| {
        match error {
            InvalidFlatbuffer::TooManyTables => {
                Error::Limit(format!("it has over {MAX_TABLES} tables"))
            }
            InvalidFlatbuffer::ApparentSizeTooLarge => Error::Limit(format!(
                "it describes over {MAX_EXPANSION} times its own size"
            )),
            InvalidFlatbuffer::RangeOutOfBounds { range, .. } if !has_header => Error::Truncated {
                expected: range.end as u64,
                actual: len as u64,
            },
            other => {
                let message = other.to_string();
                let first_line = message
                    .lines()
                    .next()
                    .unwrap_or_default()
                    .trim_end_matches(['.', ' ']);
                Error::Damaged(format!("its flatbuffer is not valid ({first_line})"))
            }
        }
    })
}

struct Decoder<'a> {
    layout: Layout<'a>,
    /// Bytes that may still be allocated.
    budget: usize,
}

impl Decoder<'_> {
    fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        self.budget = self.budget.checked_sub(bytes).ok_or_else(|| {
            Error::Limit(format!(
                "its lists take over {} MiB",
                MAX_DECODED_BYTES >> 20
            ))
        })?;
        Ok(())
    }

    fn text(&mut self, text: Option<&str>) -> Result<String, Error> {
        let text = text.unwrap_or_default();
        self.spend(text.len())?;
        Ok(text.into())
    }

    fn list<'b, W: Follow<'b> + 'b, T>(
        &mut self,
        items: Option<Vector<'b, W>>,
        mut convert: impl FnMut(&mut Self, W::Inner) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let Some(items) = items else {
            return Ok(Vec::new());
        };
        self.spend(items.len().saturating_mul(size_of::<T>()))?;
        let mut list = Vec::with_capacity(items.len());
        for item in items {
            list.push(convert(self, item)?);
        }
        Ok(list)
    }

    fn indices(&mut self, items: Option<Vector<'_, i32>>) -> Result<Vec<usize>, Error> {
        self.list(items, |_, item| unsigned(item))
    }

    fn plan(&mut self, plan: wire::Plan<'_>) -> Result<ExecutionPlan, Error> {
        // Chains run one after another, so they are joined.
        let mut instructions = Vec::new();
        for chain in plan.chains().into_iter().flatten() {
            let start = instructions.len();
            instructions.extend(self.list(chain.instructions(), |d, i| d.instruction(i, start))?);
        }
        // The first size is a placeholder.
        let arena_sizes = (self
            .list(plan.arena_sizes(), |_, size| Ok(size))?
            .into_iter()
            .skip(1))
        .map(|size| unsigned(size).map(|size| size as u64))
        .collect::<Result<_, _>>()?;
        Ok(ExecutionPlan {
            name: self.text(plan.name())?,
            values: self.list(plan.values(), Self::value)?,
            inputs: self.indices(plan.inputs())?,
            outputs: self.indices(plan.outputs())?,
            instructions,
            operators: self.list(plan.operators(), |d, operator| {
                Ok(Operator {
                    name: d.text(operator.name())?,
                    overload: d.text(operator.overload())?,
                })
            })?,
            delegates: self.list(plan.delegates(), Self::delegate)?,
            arena_sizes,
        })
    }

    fn delegate(&mut self, delegate: wire::Delegate<'_>) -> Result<BackendDelegate, Error> {
        let blob = delegate
            .blob()
            .ok_or_else(|| Error::Damaged("a delegate has no blob".into()))?;
        Ok(BackendDelegate {
            id: self.text(delegate.backend())?,
            blob: self.layout.blob(blob)?,
            compile_specs: self.list(delegate.compile_specs(), |d, spec| {
                Ok(CompileSpec {
                    key: d.text(spec.key())?,
                    value: d.list(spec.value(), |_, byte| Ok(byte))?,
                })
            })?,
        })
    }

    fn value(&mut self, value: wire::Value<'_>) -> Result<Value, Error> {
        Ok(if value.kind_type() == wire::ValueKind::NullValue {
            Value::Null
        } else if let Some(int) = value.kind_as_int_value() {
            Value::Int(int.value())
        } else if let Some(boolean) = value.kind_as_bool_value() {
            Value::Bool(boolean.value() != 0)
        } else if let Some(double) = value.kind_as_double_value() {
            Value::Double(double.value())
        } else if let Some(string) = value.kind_as_string_value() {
            Value::String(self.text(string.value())?)
        } else if let Some(tensor) = value.kind_as_tensor() {
            Value::Tensor(self.tensor(tensor)?)
        } else if let Some(list) = value.kind_as_int_list() {
            Value::IntList(self.list(list.items(), |_, item| unsigned(item))?)
        } else if let Some(list) = value.kind_as_double_list() {
            Value::DoubleList(self.list(list.items(), |_, item| Ok(item))?)
        } else if let Some(list) = value.kind_as_bool_list() {
            Value::BoolList(self.list(list.items(), |_, item| Ok(item != 0))?)
        } else if let Some(list) = value.kind_as_tensor_list() {
            Value::TensorList(self.indices(list.items())?)
        } else if let Some(list) = value.kind_as_optional_tensor_list() {
            let optional = |item| (item != -1).then(|| unsigned(item)).transpose();
            Value::OptionalTensorList(self.list(list.items(), |_, item| optional(item))?)
        } else {
            return Err(Error::Unsupported(format!(
                "a value of kind {}",
                value.kind_type().0
            )));
        })
    }

    fn tensor(&mut self, source: wire::Tensor<'_>) -> Result<Tensor, Error> {
        let scalar_type = ScalarType::from_code(source.scalar_type())
            .ok_or_else(|| Error::Unsupported(format!("scalar type {}", source.scalar_type())))?;
        if source.storage_offset() != 0 {
            return Err(Error::Unsupported("a tensor with a storage offset".into()));
        }
        let mut tensor = Tensor {
            scalar_type,
            shape: self.indices(source.sizes())?,
            dim_order: self.list(source.dim_order(), |_, dim| Ok(dim))?,
            dynamic: source.dynamism() != 0,
            storage: Storage::Unplanned,
        };
        tensor.storage = self.storage(source, tensor.byte_len())?;
        Ok(tensor)
    }

    fn storage(&mut self, tensor: wire::Tensor<'_>, len: u64) -> Result<Storage, Error> {
        let extra = tensor.extra();
        if let Some(extra) = extra.filter(|extra| extra.location() == wire::TENSOR_EXTERNAL) {
            return Ok(Storage::External(self.text(extra.name())?));
        }
        Ok(
            match (
                tensor.allocation().map(allocation).transpose()?,
                tensor.data_index(),
            ) {
                (None, 0) => Storage::Unplanned,
                (None, index) => Storage::Constant(self.layout.constant(index, len)?),
                (Some(allocation), 0) => Storage::Planned(allocation),
                (Some(allocation), index) => {
                    let table = extra.map_or(0, |extra| extra.initial_state_segment());
                    Storage::Mutable {
                        allocation,
                        initial: self.layout.initial_state(table, index, len)?,
                    }
                }
            },
        )
    }

    fn instruction(
        &mut self,
        source: wire::Instruction<'_>,
        chain_start: usize,
    ) -> Result<Instruction, Error> {
        Ok(if let Some(call) = source.kind_as_kernel_call() {
            Instruction::KernelCall {
                operator: unsigned(call.operator())?,
                args: self.indices(call.args())?,
            }
        } else if let Some(call) = source.kind_as_delegate_call() {
            Instruction::DelegateCall {
                delegate: unsigned(call.delegate())?,
                args: self.indices(call.args())?,
            }
        } else if let Some(call) = source.kind_as_move_call() {
            Instruction::Move {
                from: unsigned(call.source())?,
                to: unsigned(call.target())?,
            }
        } else if let Some(call) = source.kind_as_jump_false_call() {
            let destination = chain_start + unsigned(call.destination())?;
            Instruction::JumpFalse {
                condition: unsigned(call.condition())?,
                destination,
            }
        } else if let Some(call) = source.kind_as_free_call() {
            Instruction::Free {
                value: unsigned(call.value())?,
            }
        } else {
            return Err(Error::Unsupported(format!(
                "an instruction of kind {}",
                source.kind_type().0
            )));
        })
    }
}

fn allocation(source: wire::Allocation<'_>) -> Result<Allocation, Error> {
    let arena = (source.arena().checked_sub(1))
        .ok_or_else(|| Error::Damaged("a tensor is planned in the reserved arena 0".into()))?;
    let offset = u64::from(source.offset_high()) << 32 | u64::from(source.offset_low());
    Ok(Allocation {
        arena: arena as usize,
        offset,
    })
}

fn unsigned(number: impl Into<i64>) -> Result<usize, Error> {
    let number = number.into();
    usize::try_from(number)
        .map_err(|_| Error::Damaged(format!("it has {number} as a size or an index")))
}
