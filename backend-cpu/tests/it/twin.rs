//! Runs graphs on the backend, and compares it with exir's executor.

use std::collections::HashMap;
use std::slice;

use bytemuck::{cast_slice, pod_collect_to_vec};
use ptero_backend_cpu::{CpuBackend, CpuTarget, Isa, Options};
use ptero_exir::{
    BinaryOp, Builder, Data, Element, Graph, Node, NodeId, Op, Tensor, TensorType, UnaryOp,
    WeightFormat, evaluate, lower,
};
use ptero_runtime::{Buffer, Hints, Method, Program};

use super::sketch::Case;

pub fn export(graphs: &[Graph]) -> Vec<u8> {
    let work_dir = tempfile::tempdir().unwrap();
    let program = lower(graphs, &[&CpuTarget::new()], work_dir.path()).unwrap();
    program.to_vec().unwrap()
}

pub fn backend(isa: Isa, threads: usize) -> CpuBackend {
    CpuBackend::new(Options::default().with_isa(isa).with_threads(threads)).unwrap()
}

pub fn bytes(tensor: &Tensor) -> &[u8] {
    match tensor.data() {
        Data::F32(values) => cast_slice(values),
        Data::I32(values) => cast_slice(values),
        Data::U8(codes) => codes,
        Data::U16(codes) => cast_slice(codes),
        Data::Weight(_) => panic!("a weight is no argument"),
    }
}

/// An exported graph.
pub struct Twin<'a> {
    graph: &'a Graph,
    program: Program,
}

impl<'a> Twin<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let program = Program::from_bytes(export(slice::from_ref(graph))).unwrap();
        Self { graph, program }
    }

    pub fn load(&self, backend: &CpuBackend) -> Method {
        Method::load(&self.program, self.graph.name(), &[backend]).unwrap()
    }

    /// Zeroed outputs.
    pub fn buffers(&self) -> Vec<Buffer> {
        let outputs = self.graph.outputs().iter();
        outputs
            .map(|&id| Buffer::zeroed(self.graph[id].ty.byte_size() as usize).unwrap())
            .collect()
    }

    pub fn call(&self, method: &mut Method, inputs: &[Tensor], hints: &Hints) -> Vec<Tensor> {
        let mut buffers = self.buffers();
        let outputs = buffers.iter_mut().map(|buffer| &mut buffer[..]);
        method
            .execute(inputs.iter().map(bytes), outputs, hints)
            .unwrap();
        let tensor = |(&id, buffer): (&NodeId, &Buffer)| {
            let ty = self.graph[id].ty.clone();
            let data = match ty.element {
                Element::F32 => Data::F32(pod_collect_to_vec(buffer)),
                Element::I32 => Data::I32(pod_collect_to_vec(buffer)),
                Element::U16(_) => Data::U16(pod_collect_to_vec(buffer)),
                _ => Data::U8(buffer.to_vec()),
            };
            Tensor::new(ty, data).unwrap()
        };
        let outputs = self.graph.outputs().iter();
        outputs.zip(&buffers).map(tensor).collect()
    }

    pub fn run(&self, backend: &CpuBackend, inputs: &[Tensor]) -> Vec<Tensor> {
        self.call(&mut self.load(backend), inputs, &Hints::default())
    }
}

/// The same graph with every computed node as an output, so that none can be fused away.
pub fn exposed(graph: &Graph) -> Graph {
    let mut builder = Builder::new(graph.name());
    let mut outputs = Vec::new();
    for (_, node) in graph.nodes() {
        let id = builder.copy(node, &node.inputs).unwrap();
        outputs.extend((!node.inputs.is_empty()).then_some(id));
    }
    builder.finish(&outputs).unwrap()
}

/// The codes by which an operator may differ from the executor, which rounds once, to the nearest.
/// The backend loses what the NPU loses.
fn tolerance(node: &Node, operands: &[&Tensor]) -> i32 {
    let scale = |ty: &TensorType| ty.element.encoding().map_or(1.0, |it| it.scale);
    let is_wide = |ty: &TensorType| ty.element.byte_size() == 2;
    let lost = match node.op {
        Op::Linear | Op::Conv2d { .. } | Op::MatMul
            if is_wide(operands[0].ty()) && !is_wide(operands[1].ty()) =>
        {
            let column_scale = match operands[1].data() {
                Data::Weight(weight) => weight.channel_scales.iter().copied().fold(0.0, f32::max),
                _ => scale(operands[1].ty()),
            };
            // Up to 255 units of the sum, and 128 of the zero point's term.
            let unit = match operands[1].ty().element {
                Element::Weight(WeightFormat::Lattice(_)) => 16.0 * column_scale,
                _ => column_scale,
            };
            384.0 * scale(operands[0].ty()) * unit
        }
        Op::Softmax => {
            // Each exponential loses up to 2^-15 of the largest, and so does their sum.
            let width = node.ty.shape[node.ty.shape.len() - 1];
            let largest = evaluate(node, operands).unwrap().into_real();
            let largest = largest.into_iter().fold(0.0, f32::max) + scale(&node.ty);
            largest * (1.0 + width as f32 * largest) / 32768.0
        }
        Op::Binary(BinaryOp::Div) | Op::Unary(UnaryOp::Exp) if is_wide(&node.ty) => {
            let results = evaluate(node, operands).unwrap().into_real();
            results.into_iter().fold(0.0, |most, it| it.abs().max(most)) / 2048.0
        }
        Op::Unary(UnaryOp::Sigmoid) if is_wide(&node.ty) => return 2,
        _ => return i32::from(!node.op.moves_data()),
    };
    1 + (lost / scale(&node.ty)).ceil() as i32
}

fn distance(a: &Tensor, b: &Tensor) -> i32 {
    fn largest<T: Copy + Into<i32>>(a: &[T], b: &[T]) -> i32 {
        let distances = a.iter().zip(b).map(|(&a, &b)| (a.into() - b.into()).abs());
        distances.max().unwrap_or(0)
    }
    match (a.data(), b.data()) {
        (Data::U8(a), Data::U8(b)) => largest(a, b),
        (Data::U16(a), Data::U16(b)) => largest(a, b),
        _ if a == b => 0,
        _ => i32::MAX,
    }
}

/// Checks that each node, run on its own by the scalar kernels, is within its [`tolerance`] of the
/// executor, and that the whole graph gives those very codes however it is run.
pub fn check(case: &Case, label: &str) {
    let Case { graph, inputs } = case;
    let unfused = exposed(graph);
    let results = Twin::new(&unfused).run(&backend(Isa::Scalar, 1), inputs);
    let mut values: HashMap<NodeId, Tensor> = (unfused.outputs().iter().copied().zip(results))
        .chain(graph.inputs().iter().copied().zip(inputs.iter().cloned()))
        .collect();
    for (id, node) in graph.nodes().filter(|(_, node)| node.op != Op::Input) {
        let operands: Vec<_> = node.inputs.iter().map(|input| &values[input]).collect();
        let expected = evaluate(node, &operands).unwrap();
        let tolerance = tolerance(node, &operands);
        let distance = distance(values.entry(id).or_insert(expected.clone()), &expected);
        assert!(
            distance <= tolerance,
            "{label}: {} is {distance} codes off in\n{graph}",
            node.name
        );
    }

    let twin = Twin::new(graph);
    let single = Isa::available().map(|isa| (isa, 1));
    for (isa, threads) in single.chain([(Isa::best(), 2), (Isa::best(), 5)]) {
        let outputs = twin.run(&backend(isa, threads), inputs);
        for (id, output) in graph.outputs().iter().zip(&outputs) {
            assert!(
                output == &values[id],
                "{label}: {} differs with {isa} on {threads} threads in\n{graph}",
                graph[*id].name
            );
        }
    }
}
