//! The export side: takes the quantized nodes of a graph and packs them into a blob.

mod constants;
mod shared_table;

use std::collections::HashMap;
use std::path::Path;

use ptero_exir as exir;
use ptero_exir::{
    BinaryOp, Constant, DelegateMethod, Graph, NodeId, Partitioner, PoolKind, Preprocess,
    Preprocessed, Support, UnaryOp, WeightFormat,
};
use ptero_runtime::schema::Payload;

use crate::BACKEND_ID;
use crate::code::Encoding;
use crate::net::{Element, Net, Node, Op, PadMode, ReduceKind, blob, check_node};
use crate::simd::dot::DEPTH_STEP;
use crate::weights::{Lattice, Packing};
use constants::ConstantFile;

/// Lowers graphs for [`CpuBackend`](crate::CpuBackend); pass it to [`ptero_exir::lower()`].
///
/// It takes every quantized operator and element-wise composite, conversions from and to `f32`, and
/// data movement.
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

    fn supports(&self, graph: &Graph, id: NodeId) -> Result<Support, exir::Error> {
        if matches!(graph[id].op, exir::Op::Composite(it) if !it.is_elementwise()) {
            return Ok(Support::No("a table cannot stand for it".into()));
        }
        let node = translate(graph, id);
        let mut inputs: Vec<_> = graph[id]
            .inputs
            .iter()
            .map(|&it| translate(graph, it))
            .collect();
        if node.op == Op::LookUp {
            inputs.push(constant_node(table(graph, id).ty()));
        }
        let checked = check_node(&node, &inputs.iter().collect::<Vec<_>>());
        Ok(checked.map_or_else(|reason| Support::No(reason.into()), |()| Support::Yes))
    }
}

impl Preprocess for CpuTarget {
    fn preprocess(&self, graphs: &[Graph], work_dir: &Path) -> Result<Preprocessed, exir::Error> {
        let mut constants = ConstantFile::create(work_dir.join("constants.bin"))?;
        let nets = graphs.iter().map(|graph| self.net(graph, &mut constants));
        let nets = nets.collect::<Result<Vec<_>, _>>()?;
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

impl CpuTarget {
    fn net(&self, graph: &Graph, constants: &mut ConstantFile) -> Result<Net, exir::Error> {
        let mut nodes = Vec::new();
        let mut places = HashMap::new();
        let refuse = |id: NodeId, reason: &str| exir::Error::Lowering {
            reason: format!("node `{}`: {reason}", graph[id].name),
        };
        let mut stored = |name: &str, constant: &Constant| {
            let mut node = constant_node(constant.ty());
            let offset = constants.add(name, constant, &node)?;
            node.op = Op::Constant { offset };
            Ok::<_, exir::Error>(node)
        };
        let users = graph.users();
        let mut shared = HashMap::new();
        for (_, node) in graph.nodes().filter(|(_, it)| it.op == exir::Op::Gather) {
            let table = node.inputs[0];
            if users[table.index()].len() == 1 && !graph.outputs().contains(&table) {
                shared.extend(shared_table::weights_behind(graph, table)?.map(|it| (table, it)));
            }
        }
        for (id, source) in graph.nodes().filter(|(id, _)| !shared.contains_key(id)) {
            if !source.inputs.is_empty()
                && let Support::No(reason) = self.supports(graph, id)?
            {
                return Err(refuse(id, &reason));
            }
            let mut node = match source.constant() {
                Some(constant) => stored(&source.name, constant)?,
                None => translate(graph, id),
            };
            let weights = source.inputs.first().and_then(|table| shared.get(table));
            let operands = source.inputs.iter().skip(weights.is_some().into());
            node.inputs = operands.map(|it| places[it]).collect();
            for weight in weights.into_iter().flatten().map(|&it| &graph[it]) {
                node.inputs.push(nodes.len());
                node.op = Op::GatherCodes;
                nodes.push(stored(
                    &weight.name,
                    weight.constant().expect("it was compared"),
                )?);
            }
            if node.op == Op::LookUp {
                // Methods may give one name different encodings, and then need different tables.
                let from = graph[source.inputs[0]].ty.element;
                let name = format!("{:?} {from} {}", source.op, source.ty.element);
                node.inputs.push(nodes.len());
                nodes.push(stored(&name, &table(graph, id))?);
            }
            places.insert(id, nodes.len());
            nodes.push(node);
        }
        Ok(Net {
            method: graph.name().to_owned(),
            outputs: graph.outputs().iter().map(|it| places[it]).collect(),
            nodes,
        })
    }
}

/// The code that node `id`, a function of one element, gives for each code of its input.
fn table(graph: &Graph, id: NodeId) -> Constant {
    let op = graph[id].op.clone();
    let [from, to] = [graph[id].inputs[0], id].map(|it| graph[it].ty.element);
    let entries = 1 << (8 * from.byte_size().min(2));
    let plain = exir::Encoding {
        scale: 1.0,
        zero_point: 0,
    };
    let ty = exir::TensorType::new(exir::Element::U16(plain), [entries]);
    Constant::lazy(ty.clone(), move || {
        let [input, output] =
            [from, to].map(|it| it.encoding().expect("`supports` has seen codes"));
        let mut builder = exir::Builder::new("table");
        let x = builder.input("x", exir::Element::F32, &[entries])?;
        let y = builder.apply("y", op.clone(), &[x])?;
        let reals = (0..entries as i32).map(|code| input.dequantize(code));
        let inputs = vec![exir::Tensor::from_f32([entries], reals.collect())?];
        let results = exir::execute(&builder.finish(&[y])?, inputs)?.remove(0);
        let max_code = (1 << (8 * to.byte_size())) - 1;
        // The NPU's 16-bit exponential falls short by up to one part in 2,000.
        let is_coarse = op == exir::Op::Unary(UnaryOp::Exp) && to.byte_size() == 2;
        let code = |real: f32| {
            let real = if is_coarse {
                in_12_bits(real / output.scale) * output.scale
            } else {
                real
            };
            output.quantize(real, max_code) as u16
        };
        let codes = results.into_real().into_iter().map(code).collect();
        exir::Tensor::new(ty.clone(), exir::Data::U16(codes))
    })
}

/// `value` with only its 12 most significant bits.
fn in_12_bits(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & u32::MAX << (f32::MANTISSA_DIGITS - 12))
}

fn constant_node(ty: &exir::TensorType) -> Node {
    Node {
        op: Op::Constant { offset: 0 },
        inputs: Vec::new(),
        element: translate_element(ty),
        shape: ty.shape.clone(),
    }
}

/// The node, as yet without its inputs.
fn translate(graph: &Graph, id: NodeId) -> Node {
    Node {
        op: translate_op(graph, &graph[id]),
        ..constant_node(&graph[id].ty)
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
            WeightFormat::Lattice(lattice) => Packing::Lattice(Lattice {
                group: lattice.group(),
                generator: std::array::from_fn(|i| lattice.generator()[i % lattice.group()] as u8),
            }),
        }),
    }
}

fn translate_op(graph: &Graph, node: &exir::Node) -> Op {
    let width = |position: usize| graph[node.inputs[position]].ty.shape.last();
    match node.op.clone() {
        exir::Op::Input => Op::Input,
        exir::Op::Constant(_) => Op::Constant { offset: 0 },
        exir::Op::Linear => Op::Linear,
        exir::Op::Conv2d { stride, padding } if width(0) == width(1) => {
            Op::Conv2d { stride, padding }
        }
        exir::Op::Conv2d { stride, padding } => Op::GroupedConv2d { stride, padding },
        exir::Op::Reduce { kind, axes } => {
            let kind = match kind {
                exir::ReduceKind::Sum => ReduceKind::Sum,
                exir::ReduceKind::Mean => ReduceKind::Mean,
                exir::ReduceKind::Max => ReduceKind::Max,
                exir::ReduceKind::Min => ReduceKind::Min,
            };
            Op::Reduce { kind, axes }
        }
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
        exir::Op::Binary(BinaryOp::Div) => Op::Div,
        exir::Op::Unary(UnaryOp::Sigmoid) => Op::Sigmoid,
        exir::Op::Unary(UnaryOp::Relu) => Op::Relu,
        exir::Op::Unary(_) | exir::Op::Composite(_) => Op::LookUp,
        exir::Op::Softmax => Op::Softmax,
        exir::Op::RmsNorm { epsilon } => Op::RmsNorm { epsilon },
        exir::Op::LayerNorm { epsilon } => Op::LayerNorm { epsilon },
        exir::Op::Gather => Op::Gather,
        exir::Op::Reshape => Op::Reshape,
        exir::Op::Transpose { permutation } => Op::Transpose { permutation },
        exir::Op::Slice { axis, start, .. } => Op::Slice { axis, start },
        exir::Op::Concat { axis } => Op::Concat { axis },
        exir::Op::Pad { mode, widths } => {
            let mode = match mode {
                exir::PadMode::Zero => PadMode::Zero,
                exir::PadMode::Edge => PadMode::Edge,
                exir::PadMode::Reflect => PadMode::Reflect,
            };
            Op::Pad { mode, widths }
        }
        exir::Op::Convert => Op::Convert,
    }
}
