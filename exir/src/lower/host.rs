//! Gathers from a table that the runtime does itself, outside every delegate.

use std::path::Path;

use ptero_program_schema::{DataId, ExecutionPlan, Payload, Storage, Value};

use super::emit::declare;
use super::{DelegateMethod, Partitioner, Preprocess, Preprocessed, Support, packed_table};
use crate::{Data, Error, Graph, Node, NodeId, Op, TensorType};

pub(super) const BACKEND_ID: &str = "HostGather";

/// Takes one [`Op::Gather`] of a constant table and emits it as ExecuTorch's `aten::embedding`, so
/// the table stays in the mapped file and takes no memory on an accelerator. Rows of 8-bit codes
/// whose low four bits are zero, or that lie on a [`Lattice`](crate::Lattice), take only their bits.
#[derive(Clone, Copy, Debug)]
pub struct HostGather<'a> {
    node: &'a str,
}

impl<'a> HostGather<'a> {
    /// The target for the gather called `node`.
    pub fn of(node: &'a str) -> Self {
        Self { node }
    }
}

impl Partitioner for HostGather<'_> {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, graph: &Graph, id: NodeId) -> Result<Support, Error> {
        let node = &graph[id];
        let is_gather = node.op == Op::Gather && graph[node.inputs[0]].constant().is_some();
        Ok(match is_gather && node.name == self.node {
            true => Support::Yes,
            false => Support::No(format!("it takes only the gather `{}`", self.node)),
        })
    }
}

impl Preprocess for HostGather<'_> {
    fn preprocess(&self, graphs: &[Graph], work_dir: &Path) -> Result<Preprocessed, Error> {
        let constant = graphs.first().and_then(table).and_then(Node::constant);
        let missing = || Error::lowering(format!("`{}` has no table", self.node));
        let tensor = constant.ok_or_else(missing)?.load()?;
        let bytes: &[u8] = match tensor.data() {
            Data::F32(values) => bytemuck::cast_slice(values),
            Data::U8(codes) => codes,
            Data::U16(codes) => bytemuck::cast_slice(codes),
            Data::I32(_) | Data::Weight(_) => return Err(missing()),
        };
        let mut pieces = match (tensor.data(), tensor.shape()) {
            (Data::U8(codes), &[_, width]) => packed_table::pack(codes, width),
            _ => None,
        };
        let strips = pieces.as_mut().map(|it| std::mem::take(&mut it.strips));
        let path = work_dir.join("table.bin");
        std::fs::write(&path, strips.as_deref().unwrap_or(bytes))
            .map_err(Error::io("write", &path))?;
        let methods = (graphs.iter()).map(|it| DelegateMethod::in_graph_order(it, Vec::new()));
        let blob = Payload::from_file(&path).map_err(Error::external)?;
        let mut result = Preprocessed::new(BACKEND_ID, blob, methods.collect());
        let directions = pieces.into_iter().flat_map(|it| it.directions);
        result
            .named_data
            .extend(directions.map(|it| (String::new(), it.into())));
        Ok(result)
    }
}

pub(super) fn table(part: &Graph) -> Option<&Node> {
    let mut nodes = part.nodes().map(|(_, node)| node);
    nodes.find(|node| node.constant().is_some())
}

/// A table as it lies in the program.
pub(super) struct StoredTable {
    pub node: Node,
    pub data: DataId,
    pub bytes: u64,
    /// Empty unless the table is [packed](packed_table).
    pub directions: Vec<DataId>,
}

/// Adds the gather to `plan`. `args` are the indices and the result.
pub(super) fn emit(
    plan: &mut ExecutionPlan,
    table: &StoredTable,
    args: [usize; 2],
    rows: &TensorType,
) {
    if !table.directions.is_empty() {
        return packed_table::emit(plan, table, args, rows);
    }
    let whole = plan.add_value(declare(&table.node.ty, Storage::Constant(table.data)));
    embedding(plan, whole, args);
}

pub(super) fn embedding(plan: &mut ExecutionPlan, table: usize, [indices, rows]: [usize; 2]) {
    // The padding index and two switches, which only training uses.
    let options = [Value::Int(-1), Value::Bool(false), Value::Bool(false)];
    let options = options.map(|value| plan.add_value(value));
    let args = [&[table, indices][..], &options].concat();
    call(plan, ["aten::embedding", "out"], args, rows);
}

pub(super) fn call(plan: &mut ExecutionPlan, name: [&str; 2], mut args: Vec<usize>, out: usize) {
    let [name, overload] = name;
    args.extend([out, out]);
    plan.add_kernel_call(name, overload, args);
}
