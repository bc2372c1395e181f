//! From the model types to the flatbuffer.
//!
//! The methods are already validated, so their indices fit the file's narrower integers. Empty
//! lists are written too, because ExecuTorch's loader requires several of them.

use flatbuffers::{FlatBufferBuilder, Push, Vector, WIPOffset};

use super::segments::{PackedTensors, Segments};
use crate::{
    Allocation, BackendDelegate, ExecutionPlan, Instruction, Storage, Tensor, Value, header, wire,
};

pub(super) fn encode(methods: &[ExecutionPlan], segments: &Segments) -> Vec<u8> {
    let mut encoder = Encoder {
        builder: FlatBufferBuilder::new(),
        segments,
    };
    let root = encoder.program(methods);
    encoder.builder.finish(root, Some(header::IDENTIFIER));
    encoder.builder.finished_data().to_vec()
}

struct Encoder<'a> {
    builder: FlatBufferBuilder<'a>,
    segments: &'a Segments,
}

/// Builds a table, evaluating its fields first since they may need the builder themselves.
macro_rules! table {
    ($encoder:ident, $table:ident, $args:ident { $($fields:tt)* }) => {{
        let args = wire::$args { $($fields)* };
        wire::$table::create(&mut $encoder.builder, &args)
    }};
}

/// Builds a table as a member of a union.
macro_rules! member {
    ($encoder:ident, $union:ident::$table:ident, $args:ident { $($fields:tt)* }) => {
        (wire::$union::$table, table!($encoder, $table, $args { $($fields)* }).as_union_value())
    };
}

impl<'a> Encoder<'a> {
    fn text(&mut self, text: &str) -> Option<WIPOffset<&'a str>> {
        Some(self.builder.create_string(text))
    }

    fn list<S, T: Push>(
        &mut self,
        items: impl IntoIterator<Item = S>,
        mut convert: impl FnMut(&mut Self, S) -> T,
    ) -> Option<WIPOffset<Vector<'a, T::Output>>> {
        let items: Vec<T> = items.into_iter().map(|item| convert(self, item)).collect();
        Some(self.builder.create_vector(&items))
    }

    fn indices(&mut self, indices: &[usize]) -> Option<WIPOffset<Vector<'a, i32>>> {
        self.list(indices, |_, &index| index as i32)
    }

    fn program(&mut self, methods: &[ExecutionPlan]) -> WIPOffset<wire::Program<'a>> {
        let segments = self.segments;
        let empty = self.list([], |_, inline: WIPOffset<wire::InlineBytes<'a>>| inline);
        table!(
            self,
            Program,
            ProgramArgs {
                version: 0,
                plans: self.list(methods, Self::plan),
                inline_constants: empty,
                inline_blobs: empty,
                segments: self.list(segments.extents(), |e, (offset, size)| {
                    table!(e, Segment, SegmentArgs { offset, size })
                }),
                constants: Some(self.parts(&segments.constants)),
                initial_states: self.list(&segments.initial_states, Self::parts),
                named_data: self.list(&segments.named, |e, (key, segment)| {
                    table!(
                        e,
                        NamedSegment,
                        NamedSegmentArgs {
                            key: e.text(key),
                            segment: *segment
                        }
                    )
                }),
            }
        )
    }

    fn parts(&mut self, packed: &PackedTensors) -> WIPOffset<wire::SegmentParts<'a>> {
        let offsets = Some(self.builder.create_vector(&packed.offsets));
        table!(
            self,
            SegmentParts,
            SegmentPartsArgs {
                segment: packed.segment,
                offsets
            }
        )
    }

    fn plan(&mut self, plan: &ExecutionPlan) -> WIPOffset<wire::Plan<'a>> {
        let (inputs, outputs) = (self.indices(&plan.inputs), self.indices(&plan.outputs));
        let instructions = self.list(&plan.instructions, Self::instruction);
        let chain = table!(
            self,
            Chain,
            ChainArgs {
                inputs,
                outputs,
                instructions
            }
        );
        let no_tree = self.text("");
        let trees = table!(
            self,
            PythonTrees,
            PythonTreesArgs {
                inputs: no_tree,
                outputs: no_tree
            }
        );
        table!(
            self,
            Plan,
            PlanArgs {
                name: self.text(&plan.name),
                trees: Some(trees),
                values: self.list(&plan.values, Self::value),
                inputs,
                outputs,
                chains: Some(self.builder.create_vector(&[chain])),
                operators: self.list(&plan.operators, |e, operator| {
                    let (name, overload) = (e.text(&operator.name), e.text(&operator.overload));
                    table!(e, Operator, OperatorArgs { name, overload })
                }),
                delegates: self.list(&plan.delegates, Self::delegate),
                arena_sizes: self.list([0].iter().chain(&plan.arena_sizes), |_, &size| size as i64),
            }
        )
    }

    fn delegate(&mut self, delegate: &BackendDelegate) -> WIPOffset<wire::Delegate<'a>> {
        let (location, index) = (wire::BLOB_IN_SEGMENT, self.segments.blobs[&delegate.blob]);
        let blob = Some(table!(
            self,
            BlobReference,
            BlobReferenceArgs { location, index }
        ));
        let compile_specs = self.list(&delegate.compile_specs, |e, spec| {
            // A value may be a flatbuffer that its backend reads in place, so start it aligned.
            let mut value = spec.value.clone();
            value.resize(spec.value.len().next_multiple_of(8), 0);
            e.builder.start_vector::<u64>(value.len() / 8);
            for &word in value.as_chunks::<8>().0.iter().rev() {
                e.builder.push(u64::from_le_bytes(word));
            }
            let value = Some(e.builder.end_vector::<u8>(spec.value.len()));
            table!(
                e,
                CompileSpec,
                CompileSpecArgs {
                    key: e.text(&spec.key),
                    value
                }
            )
        });
        table!(
            self,
            Delegate,
            DelegateArgs {
                backend: self.text(&delegate.id),
                blob,
                compile_specs
            }
        )
    }

    fn value(&mut self, value: &Value) -> WIPOffset<wire::Value<'a>> {
        let (kind_type, kind) = match value {
            Value::Null => member!(self, ValueKind::NullValue, NullValueArgs {}),
            &Value::Int(value) => member!(self, ValueKind::IntValue, IntValueArgs { value }),
            &Value::Bool(value) => member!(
                self,
                ValueKind::BoolValue,
                BoolValueArgs {
                    value: value.into()
                }
            ),
            &Value::Double(value) => {
                // Left to itself the builder drops -0.0, which equals the default.
                self.builder.force_defaults(true);
                let member = member!(self, ValueKind::DoubleValue, DoubleValueArgs { value });
                self.builder.force_defaults(false);
                member
            }
            Value::String(text) => member!(
                self,
                ValueKind::StringValue,
                StringValueArgs {
                    value: self.text(text)
                }
            ),
            Value::Tensor(tensor) => (
                wire::ValueKind::Tensor,
                self.tensor(tensor).as_union_value(),
            ),
            Value::IntList(items) => {
                let items = self.list(items, |_, &index| index as i64);
                member!(self, ValueKind::IntList, IntListArgs { items })
            }
            Value::DoubleList(items) => {
                let items = Some(self.builder.create_vector(items));
                member!(self, ValueKind::DoubleList, DoubleListArgs { items })
            }
            Value::BoolList(items) => {
                let items = self.list(items, |_, &item| u8::from(item));
                member!(self, ValueKind::BoolList, BoolListArgs { items })
            }
            Value::TensorList(items) => {
                let items = self.indices(items);
                member!(self, ValueKind::TensorList, TensorListArgs { items })
            }
            Value::OptionalTensorList(items) => {
                let items = self.list(items, |_, item| item.map_or(-1, |index| index as i32));
                member!(
                    self,
                    ValueKind::OptionalTensorList,
                    OptionalTensorListArgs { items }
                )
            }
        };
        table!(
            self,
            Value,
            ValueArgs {
                kind_type,
                kind: Some(kind)
            }
        )
    }

    fn tensor(&mut self, tensor: &Tensor) -> WIPOffset<wire::Tensor<'a>> {
        let mut args = wire::TensorArgs {
            scalar_type: tensor.scalar_type.code(),
            sizes: self.indices(&tensor.shape),
            dim_order: Some(self.builder.create_vector(&tensor.dim_order)),
            dynamism: tensor.dynamic.into(),
            ..Default::default()
        };
        match &tensor.storage {
            Storage::Unplanned => {}
            Storage::Planned(allocation) => args.allocation = Some(self.allocation(allocation)),
            Storage::Constant(id) => args.data_index = self.segments.constants.indices[id],
            Storage::Mutable {
                allocation,
                initial,
            } => {
                args.allocation = Some(self.allocation(allocation));
                let states = self.segments.initial_states.as_ref();
                args.data_index = states.map_or(0, |states| states.indices[initial]);
            }
            Storage::External(key) => {
                args.extra = Some(table!(
                    self,
                    TensorExtra,
                    TensorExtraArgs {
                        initial_state_segment: 0,
                        name: self.text(key),
                        location: wire::TENSOR_EXTERNAL,
                    }
                ));
            }
        }
        wire::Tensor::create(&mut self.builder, &args)
    }

    fn allocation(&mut self, allocation: &Allocation) -> WIPOffset<wire::Allocation<'a>> {
        table!(
            self,
            Allocation,
            AllocationArgs {
                arena: allocation.arena as u32 + 1,
                offset_low: allocation.offset as u32,
                offset_high: (allocation.offset >> 32) as u32,
            }
        )
    }

    fn instruction(&mut self, instruction: &Instruction) -> WIPOffset<wire::Instruction<'a>> {
        let (kind_type, kind) = match *instruction {
            Instruction::KernelCall { operator, ref args } => {
                let (operator, args) = (operator as i32, self.indices(args));
                member!(
                    self,
                    InstructionKind::KernelCall,
                    KernelCallArgs { operator, args }
                )
            }
            Instruction::DelegateCall { delegate, ref args } => {
                let (delegate, args) = (delegate as i32, self.indices(args));
                member!(
                    self,
                    InstructionKind::DelegateCall,
                    DelegateCallArgs { delegate, args }
                )
            }
            Instruction::Move { from, to } => {
                let (source, target) = (from as i32, to as i32);
                member!(
                    self,
                    InstructionKind::MoveCall,
                    MoveCallArgs { source, target }
                )
            }
            Instruction::JumpFalse {
                condition,
                destination,
            } => {
                let (condition, destination) = (condition as i32, destination as i32);
                member!(
                    self,
                    InstructionKind::JumpFalseCall,
                    JumpFalseCallArgs {
                        condition,
                        destination
                    }
                )
            }
            Instruction::Free { value } => {
                member!(
                    self,
                    InstructionKind::FreeCall,
                    FreeCallArgs {
                        value: value as i32
                    }
                )
            }
        };
        table!(
            self,
            Instruction,
            InstructionArgs {
                kind_type,
                kind: Some(kind)
            }
        )
    }
}
