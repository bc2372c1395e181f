//! Look-ups in a table that the runtime does itself, outside every delegate.

use std::path::Path;

use ptero_program_schema::{DataId, ExecutionPlan, Instruction, Operator, Payload, Storage, Value};

use super::emit::declare;
use super::{DelegateMethod, Partitioner, Preprocess, Preprocessed, Support};
use crate::{Data, Error, Graph, Node, NodeId, Op};

pub(super) const BACKEND_ID: &str = "HostLookUp";

/// Takes one [`Op::Gather`] of a constant table and emits it as ExecuTorch's `aten::embedding`, so
/// the table stays in the mapped file and takes no memory on an accelerator.
#[derive(Clone, Copy, Debug)]
pub struct HostLookUp<'a> {
    node: &'a str,
}

impl<'a> HostLookUp<'a> {
    /// The target for the gather called `node`.
    pub fn of(node: &'a str) -> Self {
        Self { node }
    }
}

impl Partitioner for HostLookUp<'_> {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, graph: &Graph, id: NodeId) -> Result<Support, Error> {
        let node = &graph[id];
        let is_look_up = node.op == Op::Gather && graph[node.inputs[0]].constant().is_some();
        Ok(match is_look_up && node.name == self.node {
            true => Support::Yes,
            false => Support::No(format!("it takes only the look-up `{}`", self.node)),
        })
    }
}

impl Preprocess for HostLookUp<'_> {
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
        let path = work_dir.join("table.bin");
        std::fs::write(&path, bytes).map_err(Error::io("write", &path))?;
        let methods = (graphs.iter()).map(|it| DelegateMethod::in_graph_order(it, Vec::new()));
        let blob = Payload::from_file(&path).map_err(Error::external)?;
        Ok(Preprocessed::new(BACKEND_ID, blob, methods.collect()))
    }
}

pub(super) fn table(part: &Graph) -> Option<&Node> {
    let mut nodes = part.nodes().map(|(_, node)| node);
    nodes.find(|node| node.constant().is_some())
}

/// The look-up in `table`, whose bytes are `data`. `args` are the indices and the result.
pub(super) fn call(
    plan: &mut ExecutionPlan,
    table: &Node,
    data: DataId,
    args: [usize; 2],
) -> Instruction {
    let table = plan.add_value(declare(&table.ty, Storage::Constant(data)));
    // The padding index and two switches, which only training uses.
    let options = [Value::Int(-1), Value::Bool(false), Value::Bool(false)];
    let options = options.map(|value| plan.add_value(value));
    plan.operators.push(Operator {
        name: "aten::embedding".into(),
        overload: "out".into(),
    });
    let [indices, rows] = args;
    Instruction::KernelCall {
        operator: plan.operators.len() - 1,
        args: [&[table, indices][..], &options, &[rows, rows]].concat(),
    }
}
