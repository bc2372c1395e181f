//! Turns compiled shards into the methods of a program.

use std::collections::{BTreeMap, HashMap, HashSet};

use ptero_program_schema::{
    Allocation, BackendDelegate, DataId, ExecutionPlan, Instruction, ProgramBuilder, ScalarType,
    Storage, Tensor,
};

use super::host::StoredTable;
use super::memory::{self, Buffer};
use super::{Partitioned, Preprocessed, Shard, host};
use crate::{Element, Error, Graph, NodeId, TensorType};

/// Makes a program whose methods call the compiled shards in order. The caller may add metadata
/// methods and named data before writing it.
///
/// `compiled` has one entry for each of [`Partitioned::shards`]. A method's inputs and outputs
/// are supplied by its caller, and values that only pass between shards are planned in one arena.
pub fn emit(
    partitioned: &Partitioned,
    compiled: Vec<Preprocessed>,
) -> Result<ProgramBuilder, Error> {
    let mut program = ProgramBuilder::new();
    emit_into(&mut program, partitioned, compiled)?;
    Ok(program)
}

/// Like [`emit`], for a program that holds the methods of other networks too.
pub fn emit_into(
    program: &mut ProgramBuilder,
    partitioned: &Partitioned,
    compiled: Vec<Preprocessed>,
) -> Result<(), Error> {
    let shards = partitioned.shards();
    if compiled.len() != shards.len() {
        return Err(Error::lowering(format!(
            "there are {} shards, but {} were compiled",
            shards.len(),
            compiled.len()
        )));
    }
    let mut keys = HashSet::new();
    let mut blobs = Vec::new();
    for (index, (shard, result)) in shards.iter().zip(&compiled).enumerate() {
        let refuse = |reason: &str| {
            Error::lowering(format!(
                "shard {index}, compiled by {}: {reason}",
                result.backend_id
            ))
        };
        check_result(shard, result).map_err(refuse)?;
        let mut directions = Vec::new();
        for (key, payload) in &result.named_data {
            if result.backend_id == host::BACKEND_ID {
                directions.push(program.add_data(payload.clone()));
                continue;
            }
            if !keys.insert(key) {
                return Err(refuse(&format!(
                    "the key `{key}` of its named data is taken"
                )));
            }
            program.add_named_data(key, payload.clone());
        }
        blobs.push((program.add_data(result.blob.clone()), directions));
    }
    for (method, graph) in partitioned.methods().iter().enumerate() {
        let parts = shards.iter().zip(&compiled).zip(&blobs);
        let calls =
            parts.map(|((shard, result), blob)| Call::new(graph, method, shard, result, blob));
        program.add_method(execution_plan(graph, calls.collect()));
    }
    Ok(())
}

fn check_result(shard: &Shard, result: &Preprocessed) -> Result<(), &'static str> {
    if result.backend_id != shard.backend_id {
        return Err("it was partitioned for another backend");
    }
    if result.methods.len() != shard.graphs.len() {
        return Err("it does not have one entry for each method");
    }
    for (graph, method) in shard.graphs.iter().zip(&result.methods) {
        let mut order = method.output_order.clone();
        order.sort_unstable();
        if !order.into_iter().eq(0..graph.outputs().len()) {
            return Err("an output order does not name each output once");
        }
    }
    Ok(())
}

/// A delegate, and its arguments as nodes of the whole method.
struct Call {
    delegate: BackendDelegate,
    args: Vec<NodeId>,
    /// With this, the call is a gather by the runtime, and the blob is the table.
    table: Option<StoredTable>,
}

impl Call {
    fn new(
        whole: &Graph,
        method: usize,
        shard: &Shard,
        result: &Preprocessed,
        (blob, directions): &(DataId, Vec<DataId>),
    ) -> Self {
        let (part, options) = (&shard.graphs[method], &result.methods[method]);
        let outputs = options
            .output_order
            .iter()
            .map(|&index| &part.outputs()[index]);
        let in_whole = |&id: &NodeId| {
            whole
                .find(&part[id].name)
                .expect("a partition keeps its nodes' names")
        };
        Self {
            delegate: BackendDelegate {
                id: result.backend_id.clone(),
                blob: *blob,
                compile_specs: options.compile_specs.clone(),
            },
            args: part.inputs().iter().chain(outputs).map(in_whole).collect(),
            table: host::table(part)
                .filter(|_| result.backend_id == host::BACKEND_ID)
                .map(|node| StoredTable {
                    node: node.clone(),
                    data: *blob,
                    bytes: result.blob.len(),
                    directions: directions.clone(),
                }),
        }
    }
}

fn execution_plan(graph: &Graph, calls: Vec<Call>) -> ExecutionPlan {
    let mut plan = ExecutionPlan::new(graph.name());
    let mut values = HashMap::new();
    for &id in graph.inputs().iter().chain(graph.outputs()) {
        values.insert(
            id,
            plan.add_value(declare(&graph[id].ty, Storage::Unplanned)),
        );
    }
    plan.inputs = graph.inputs().iter().map(|id| values[id]).collect();
    plan.outputs = graph.outputs().iter().map(|id| values[id]).collect();

    let mut planned = BTreeMap::new();
    for (step, call) in calls.iter().enumerate() {
        for &id in call.args.iter().filter(|id| !values.contains_key(id)) {
            let new = Buffer {
                bytes: graph[id].ty.byte_size(),
                first_step: step,
                last_step: step,
            };
            planned.entry(id).or_insert(new).last_step = step;
        }
    }
    let (offsets, arena_size) = memory::plan(&planned.values().copied().collect::<Vec<_>>());
    if !planned.is_empty() {
        plan.arena_sizes.push(arena_size);
    }
    for (id, offset) in planned.into_keys().zip(offsets) {
        let storage = Storage::Planned(Allocation { arena: 0, offset });
        values.insert(id, plan.add_value(declare(&graph[id].ty, storage)));
    }

    for call in calls {
        let args: Vec<usize> = call.args.iter().map(|id| values[id]).collect();
        if let (Some(table), &[indices, rows]) = (&call.table, &args[..]) {
            host::emit(&mut plan, table, [indices, rows], &graph[call.args[1]].ty);
        } else {
            let delegate = plan.delegates.len();
            plan.delegates.push(call.delegate);
            (plan.instructions).push(Instruction::DelegateCall { delegate, args });
        }
    }
    plan
}

pub(super) fn declare(ty: &TensorType, storage: Storage) -> Tensor {
    let scalar_type = match ty.element {
        Element::F32 => ScalarType::F32,
        Element::I32 => ScalarType::I32,
        Element::U8(_) => ScalarType::U8,
        Element::U16(_) => ScalarType::U16,
        Element::Weight(_) => {
            unreachable!("a weight is a constant, and stays inside its partition")
        }
    };
    Tensor::new(scalar_type, ty.shape.clone(), storage)
}
