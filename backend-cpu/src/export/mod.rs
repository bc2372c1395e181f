//! The export side: takes the quantized nodes of a graph and packs them into a blob.

mod constants;

use std::path::Path;

use ptero_exir as exir;
use ptero_exir::{
    BinaryOp, DelegateMethod, Graph, NodeId, Partitioner, PoolKind, Preprocess, Preprocessed,
    Support, UnaryOp, WeightFormat,
};
use ptero_runtime::schema::Payload;

use crate::BACKEND_ID;
use crate::code::Encoding;
use crate::net::{Element, Net, Node, Op, blob, check_node};
use crate::simd::dot::DEPTH_STEP;
use crate::weights::Packing;
use constants::ConstantFile;

/// Lowers graphs for [`CpuBackend`](crate::CpuBackend); pass it to [`ptero_exir::lower()`].
///
/// It takes every quantized operator, conversions from and to `f32`, and data movement.
///
/// ```
/// use ptero_backend_cpu::{CpuBackend, CpuTarget, Options};
/// use ptero_exir::{Builder, Element, Encoding, lower};
/// use ptero_runtime::{Method, OwnedTensor, Program};
///
/// let halves = Element::U16(Encoding { scale: 0.5, zero_point: 0 });
/// let mut builder = Builder::new("square");
/// let x = builder.input("x", halves, &[3])?;
/// let y = builder.mul("y", x, x)?;
///
/// let work_dir = tempfile::tempdir()?;
/// let program = lower(&[builder.finish(&[y])?], &[&CpuTarget::new()], work_dir.path())?;
/// let program = Program::from_bytes(program.to_vec()?)?;
///
/// let backend = CpuBackend::new(Options::default())?;
/// let mut method = Method::load(&program, "square", &[&backend])?;
/// let outputs = method.run(&[OwnedTensor::new([3], &[2_u16, 4, 6])?])?;
/// assert_eq!(outputs[0].as_slice::<u16>()?, [2, 8, 18]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CpuTarget;

impl CpuTarget {
    /// The target. It has no options, as one file serves every CPU.
    pub fn new() -> Self {
        Self
    }
}

impl Partitioner for CpuTarget {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<Support, exir::Error> {
        let inputs: Vec<Node> = graph[node]
            .inputs
            .iter()
            .map(|&input| translate(&graph[input]))
            .collect();
        Ok(
            match check_node(&translate(&graph[node]), &inputs.iter().collect::<Vec<_>>()) {
                Ok(()) => Support::Yes,
                Err(reason) => Support::No(reason.to_owned()),
            },
        )
    }
}

impl Preprocess for CpuTarget {
    fn preprocess(&self, graphs: &[Graph], work_dir: &Path) -> Result<Preprocessed, exir::Error> {
        let mut constants = ConstantFile::create(work_dir.join("constants.bin"))?;
        let mut nets = Vec::new();
        for graph in graphs {
            let mut nodes = Vec::with_capacity(graph.len());
            for (id, source) in graph.nodes() {
                if !source.inputs.is_empty()
                    && let Support::No(reason) = self.supports(graph, id)?
                {
                    let reason = format!("node `{}`: {reason}", source.name);
                    return Err(exir::Error::Lowering { reason });
                }
                let mut node = translate(source);
                if let Some(constant) = source.constant() {
                    let offset = constants.add(&source.name, constant, &node)?;
                    node.op = Op::Constant { offset };
                }
                nodes.push(node);
            }
            nets.push(Net {
                method: graph.name().to_owned(),
                nodes,
                outputs: graph.outputs().iter().map(|id| id.index()).collect(),
            });
        }
        let head = blob::encode(&nets).ok_or_else(|| exir::Error::Lowering {
            reason: "the graphs take more than 16 MiB; cut them into more shards".to_owned(),
        })?;
        let blob = Payload::from(head).chain(constants.finish()?);
        let methods = graphs
            .iter()
            .map(|graph| DelegateMethod::in_graph_order(graph, Vec::new()));
        Ok(Preprocessed::new(BACKEND_ID, blob, methods.collect()))
    }
}

fn translate(node: &exir::Node) -> Node {
    Node {
        op: translate_op(&node.op),
        inputs: node.inputs.iter().map(|id| id.index()).collect(),
        element: translate_element(&node.ty),
        shape: node.ty.shape.clone(),
    }
}

fn translate_element(ty: &exir::TensorType) -> Element {
    let code = |encoding: exir::Encoding, max| {
        Element::Code(Encoding {
            scale: encoding.scale,
            zero: encoding.zero_point as u16,
            max,
        })
    };
    match ty.element {
        exir::Element::F32 => Element::F32,
        exir::Element::I32 => Element::I32,
        exir::Element::U8(encoding) => code(encoding, u8::MAX.into()),
        exir::Element::U16(encoding) => code(encoding, u16::MAX),
        exir::Element::Weight(format) => Element::Weight(match format {
            WeightFormat::PerChannel { bits: 4 } => Packing::Nibbles {
                block: ty
                    .shape
                    .iter()
                    .skip(1)
                    .product::<usize>()
                    .next_multiple_of(DEPTH_STEP),
            },
            WeightFormat::Block { size } if size.is_multiple_of(DEPTH_STEP) => {
                Packing::Nibbles { block: size }
            }
            // Blocks that end within a line are multiplied out.
            WeightFormat::Block { .. } | WeightFormat::PerChannel { bits: 8 } => Packing::Bytes,
            WeightFormat::PerChannel { .. } => Packing::Words,
        }),
    }
}

fn translate_op(op: &exir::Op) -> Op {
    match op.clone() {
        exir::Op::Input => Op::Input,
        exir::Op::Constant(_) => Op::Constant { offset: 0 },
        exir::Op::Linear => Op::Linear,
        exir::Op::Conv2d { stride, padding } => Op::Conv2d { stride, padding },
        exir::Op::Pool {
            kind,
            window,
            stride,
        } => match kind {
            PoolKind::Max => Op::MaxPool { window, stride },
            PoolKind::Average => Op::AveragePool { window, stride },
        },
        exir::Op::MatMul => Op::MatMul,
        exir::Op::Binary(BinaryOp::Add) => Op::Add,
        exir::Op::Binary(BinaryOp::Sub) => Op::Sub,
        exir::Op::Binary(BinaryOp::Mul) => Op::Mul,
        exir::Op::Unary(UnaryOp::Sigmoid) => Op::Sigmoid,
        exir::Op::Unary(UnaryOp::Relu) => Op::Relu,
        exir::Op::Softmax => Op::Softmax,
        exir::Op::RmsNorm { epsilon } => Op::RmsNorm { epsilon },
        exir::Op::Gather => Op::Gather,
        exir::Op::Reshape => Op::Reshape,
        exir::Op::Transpose { permutation } => Op::Transpose { permutation },
        exir::Op::Slice { axis, start, .. } => Op::Slice { axis, start },
        exir::Op::Concat { axis } => Op::Concat { axis },
        exir::Op::Convert => Op::Convert,
    }
}
