//! Chooses the steps for each node.

use std::collections::HashMap;

use super::fuse::{self, FusedAttention, FusedBias, Role};
use super::{Kernel, Place, Rows, Step, Tensor, rows};
use crate::net::{Element, Net, Node, Op, PadMode, ReduceKind};
use crate::ops::copy::{Concat, Pad, Rearrange};
use crate::ops::elementwise::{Binary, Combine, Convert, Sigmoid, Storage};
use crate::ops::grouped::GroupedConv;
use crate::ops::linear::{Linear, MAX_PROJECTIONS, Projection};
use crate::ops::matmul::MatMul;
use crate::ops::product::Factors;
use crate::ops::rowwise::{LayerNorm, Reduce, RmsNorm, Softmax};
use crate::ops::window::Windows;

struct Lowering<'a> {
    nodes: &'a [Node],
    rows: Vec<Rows>,
    biases: HashMap<usize, FusedBias>,
    /// Each node's result.
    results: Vec<Tensor>,
    steps: Vec<Step>,
    slots: usize,
}

/// The steps, in which every intermediate tensor has its own slot, and the number of slots.
pub fn lower(net: &Net, logits: Option<usize>) -> (Vec<Step>, usize) {
    let (roles, biases) = fuse::roles(net);
    let mut lowering = Lowering {
        biases,
        nodes: &net.nodes,
        rows: rows::analyze(net, logits),
        results: vec![Tensor::EMPTY; net.nodes.len()],
        steps: Vec::new(),
        slots: 0,
    };
    // Fused linear nodes read constants that are declared after the first of them.
    let mut inputs = 0;
    for (node, result) in net.nodes.iter().zip(&mut lowering.results) {
        let place = if let Op::Constant { offset } = node.op {
            Place::Constant { offset }
        } else if node.op == Op::Input {
            inputs += 1;
            Place::Input(inputs - 1)
        } else {
            continue;
        };
        let bytes = node.bytes();
        *result = Tensor { place, bytes };
    }

    let mut outputs: Vec<(usize, usize)> = net.outputs.iter().copied().zip(0..).collect();
    outputs.sort_unstable();
    let mut outputs = outputs.into_iter().peekable();
    for (id, role) in roles.into_iter().enumerate() {
        match role {
            Role::Alone if net.nodes[id].len() > 0 => lowering.node(id),
            Role::Alone | Role::Absorbed => {}
            Role::Linears(group) => lowering.linears(&group),
            Role::Attention(fused) => lowering.attention(id, *fused),
        }
        while let Some((_, index)) = outputs.next_if(|&(output, _)| output == id) {
            lowering.output(id, index);
        }
    }
    (lowering.steps, lowering.slots)
}

fn storage(node: &Node) -> Storage {
    match node.element {
        Element::Code(encoding) if node.element.size() == 1 => Storage::U8(encoding),
        Element::Code(encoding) => Storage::U16(encoding),
        _ => Storage::F32,
    }
}

fn convert(from: Storage, to: Storage) -> Kernel {
    let rectify = false;
    Kernel::Convert(Convert { from, to, rectify })
}

impl Lowering<'_> {
    fn slot(&mut self, bytes: usize) -> Tensor {
        self.slots += 1;
        let place = Place::Slot(self.slots - 1);
        Tensor { place, bytes }
    }

    fn push(&mut self, kernel: Kernel, inputs: Vec<Tensor>, outputs: Vec<Tensor>, rows: Rows) {
        self.steps.push(Step {
            kernel,
            inputs,
            outputs,
            rows,
            upcoming: Default::default(),
        });
    }

    /// Adds a step that writes `bytes` to a new slot.
    fn step(&mut self, kernel: Kernel, inputs: Vec<Tensor>, bytes: usize, rows: Rows) -> Tensor {
        let output = self.slot(bytes);
        self.push(kernel, inputs, vec![output], rows);
        output
    }

    fn output(&mut self, id: usize, index: usize) {
        let source = self.results[id];
        let place = Place::Output(index);
        self.push(
            Kernel::Copy,
            vec![source],
            vec![Tensor { place, ..source }],
            self.rows[id],
        );
    }

    /// A node's codes, stored as `u16`.
    fn widened(&mut self, id: usize) -> Tensor {
        match (storage(&self.nodes[id]), self.results[id]) {
            (from @ Storage::U8(encoding), codes) if codes.bytes > 0 => {
                let kernel = convert(from, Storage::U16(encoding));
                self.step(kernel, vec![codes], 2 * codes.bytes, self.rows[id])
            }
            (_, codes) => codes,
        }
    }

    /// Adds a step that computes the nodes `ids` as `u16`, and narrows those of eight bits.
    fn arithmetic(&mut self, kernel: Kernel, inputs: Vec<Tensor>, ids: &[usize], rows: Rows) {
        let outputs: Vec<Tensor> = ids
            .iter()
            .map(|&id| self.slot(2 * self.nodes[id].len()))
            .collect();
        self.push(kernel, inputs, outputs.clone(), rows);
        for (&id, codes) in ids.iter().zip(outputs) {
            self.results[id] = match storage(&self.nodes[id]) {
                to @ Storage::U8(encoding) => {
                    let kernel = convert(Storage::U16(encoding), to);
                    self.step(kernel, vec![codes], codes.bytes / 2, self.rows[id])
                }
                _ => codes,
            };
        }
    }

    /// Multiplies `input` with the weight of each node in `group`.
    fn project(&mut self, input: Tensor, group: &[usize]) {
        let nodes = self.nodes;
        let (first, weight) = (&nodes[group[0]], |id: usize| nodes[id].inputs[1]);
        let from = nodes[first.inputs[0]].encoding();
        let biases = Vec::from_iter(group.iter().map(|id| self.biases.get(id).copied()));
        let projection = |(&id, bias): (&usize, &Option<FusedBias>)| {
            let mut projection =
                Projection::new(nodes[weight(id)].layout(), from, nodes[id].encoding());
            projection.addition = bias.map(|it| it.addition);
            projection
        };
        let kernel = Kernel::Linear(Linear {
            rows: first.len() / first.width(),
            width: nodes[first.inputs[1]].len() / first.width(),
            from,
            projections: group.iter().zip(&biases).map(projection).collect(),
        });
        let weights = group.iter().map(|&id| self.results[weight(id)]);
        let mut inputs = Vec::from_iter([input].into_iter().chain(weights));
        let mut results = group.to_vec();
        for (index, fused) in biases.into_iter().enumerate() {
            if let Some(FusedBias { sum, bias, .. }) = fused {
                inputs.resize(1 + MAX_PROJECTIONS + index, Tensor::EMPTY);
                inputs.push(self.widened(bias));
                results[index] = sum;
            }
        }
        let rows = group
            .iter()
            .fold(self.rows[group[0]], |rows, &id| rows.union(self.rows[id]));
        self.arithmetic(kernel, inputs, &results, rows);
    }

    fn linears(&mut self, group: &[usize]) {
        let input = self.widened(self.nodes[group[0]].inputs[0]);
        self.project(input, group);
    }

    fn attention(&mut self, id: usize, fused: FusedAttention) {
        let mut inputs = vec![self.widened(fused.queries)];
        inputs.push(fused.mask.map_or(Tensor::EMPTY, |id| self.widened(id)));
        let optional = fused.parts.into_iter().chain([fused.cap_table]);
        inputs.extend(optional.map(|part| part.map_or(Tensor::EMPTY, |id| self.results[id])));
        let rows = self.rows[id].along(self.nodes[id].shape.len() - 2);
        self.arithmetic(
            Kernel::Attention(Box::new(fused.kernel)),
            inputs,
            &[id],
            rows,
        );
    }

    /// Moves the reduced axes to the end, and then reduces rows.
    fn reduce(&mut self, id: usize, kind: ReduceKind, axes: &[usize]) {
        let node = &self.nodes[id];
        let source = &self.nodes[node.inputs[0]];
        let kept = (0..source.shape.len()).filter(|axis| !axes.contains(axis));
        let permutation: Vec<usize> = kept.chain(axes.iter().copied()).collect();
        let mut codes = self.widened(node.inputs[0]);
        if !keeps_order(&permutation, source) {
            let shape: Vec<usize> = permutation.iter().map(|&axis| source.shape[axis]).collect();
            let kernel = Kernel::Rearrange {
                copy: Rearrange::transpose(&source.shape, &shape, &permutation),
                element_size: 2,
            };
            codes = self.step(kernel, vec![codes], codes.bytes, Rows::default());
        }
        let kernel = Kernel::Reduce(Reduce {
            kind,
            width: source.len() / node.len(),
            from: source.encoding(),
            to: node.encoding(),
        });
        self.arithmetic(kernel, vec![codes], &[id], self.rows[id]);
    }

    /// Takes one step for each axis that grows.
    fn pad(&mut self, id: usize, mode: PadMode, widths: &[[usize; 2]]) {
        let node = &self.nodes[id];
        let shape = &self.nodes[node.inputs[0]].shape;
        let zero = match storage(node) {
            Storage::F32 => [0; 2],
            Storage::U8(encoding) => [encoding.zero as u8; 2],
            Storage::U16(encoding) => encoding.zero.to_ne_bytes(),
        };
        let mut result = self.results[node.inputs[0]];
        let mut run = node.element.size();
        for (axis, &widths) in widths.iter().enumerate().rev() {
            let size = shape[axis];
            if widths != [0, 0] {
                let kernel = Kernel::Pad(Pad {
                    mode,
                    widths,
                    size,
                    run,
                    zero,
                });
                let bytes = shape[..axis].iter().product::<usize>() * node.shape[axis] * run;
                result = self.step(kernel, vec![result], bytes, Rows::default());
            }
            run *= node.shape[axis];
        }
        self.results[id] = result;
    }

    fn node(&mut self, id: usize) {
        let (nodes, rows) = (self.nodes, self.rows[id]);
        let node = &nodes[id];
        let Some((&first, &last)) = node.inputs.first().zip(node.inputs.last()) else {
            return;
        };
        let (a, b) = (&nodes[first], &nodes[last]);
        let (element_size, same_shape) = (node.element.size(), node.shape == a.shape);
        let codes = || [a, b, node].map(Node::encoding);
        let binary =
            |combine| Kernel::Binary(Binary::new(combine, [&a.shape, &b.shape], &node.shape));
        let add = |sign| {
            binary(Combine::add(
                a.encoding(),
                b.encoding(),
                sign,
                node.encoding(),
            ))
        };
        let form = match node.op {
            Op::Input | Op::Constant { .. } | Op::Linear => {
                unreachable!("these have their own steps")
            }
            Op::Reshape => Form::SameBytes,
            Op::Convert if node.element == a.element => Form::SameBytes,
            Op::Slice { .. } | Op::Concat { .. } if same_shape => Form::SameBytes,
            Op::Transpose { ref permutation } if keeps_order(permutation, a) => Form::SameBytes,
            Op::Convert | Op::Relu => Form::Stored(Kernel::Convert(Convert {
                from: storage(a),
                to: storage(node),
                rectify: node.op == Op::Relu,
            })),
            Op::Gather => Form::Stored(Kernel::Gather {
                row_bytes: node.width() * element_size,
            }),
            Op::GatherCodes => Form::Stored(Kernel::GatherCodes {
                row_bytes: node.width(),
                layouts: node.inputs[1..]
                    .iter()
                    .map(|&it| nodes[it].layout())
                    .collect(),
            }),
            Op::Transpose { ref permutation } => Form::Stored(Kernel::Rearrange {
                copy: Rearrange::transpose(&a.shape, &node.shape, permutation),
                element_size,
            }),
            Op::Slice { axis, start } => Form::Stored(Kernel::Rearrange {
                copy: Rearrange::slice(&a.shape, &node.shape, axis, start),
                element_size,
            }),
            Op::Concat { axis } => {
                let width = |&part: &usize| {
                    nodes[part].shape[axis..].iter().product::<usize>() * element_size
                };
                let widths = node.inputs.iter().map(width).collect();
                Form::Stored(Kernel::Concat(Concat { widths }))
            }
            // Each window is one pixel, so the image is its own rows.
            Op::Conv2d { stride: [1, 1], .. } if b.shape[1..3] == [1, 1] => {
                return self.linears(&[id]);
            }
            Op::Conv2d { stride, padding } => {
                let kernel = Kernel::Unfold {
                    windows: windows(a, node, [b.shape[1], b.shape[2]], stride, padding),
                    zero: a.encoding().zero,
                };
                let bytes = 2 * (node.len() / node.width()) * (b.len() / node.width());
                let image = self.widened(first);
                let unfolded = self.step(kernel, vec![image], bytes, rows);
                return self.project(unfolded, &[id]);
            }
            Op::GroupedConv2d { stride, padding } => {
                let kernel = Kernel::GroupedConv(GroupedConv {
                    windows: windows(a, node, [b.shape[1], b.shape[2]], stride, padding),
                    layout: b.layout(),
                    group_inputs: b.width(),
                    from: a.encoding(),
                    to: node.encoding(),
                    unpacked: Default::default(),
                });
                let inputs = vec![self.widened(first), self.results[last]];
                return self.arithmetic(kernel, inputs, &[id], rows);
            }
            Op::Reduce { kind, ref axes } => return self.reduce(id, kind, axes),
            Op::Pad { mode, ref widths } => return self.pad(id, mode, widths),
            Op::MatMul => {
                let [left, right, to] = codes();
                let groups: usize = b.shape[..b.shape.len() - 2].iter().product();
                let kernel = Kernel::MatMul(MatMul {
                    factors: Factors { left, right, to },
                    rows: node.len() / node.width() / groups,
                    depth: a.width(),
                    columns: node.width(),
                });
                let inputs = vec![self.widened(first), self.results[last]];
                return self.arithmetic(kernel, inputs, &[id], rows);
            }
            Op::Add => Form::Wide(add(1.0)),
            Op::Sub => Form::Wide(add(-1.0)),
            Op::Mul => {
                let [from, other, to] = codes();
                Form::Wide(binary(Combine::multiply(from, other, to)))
            }
            Op::Div => {
                let [from, other, to] = codes();
                Form::Wide(binary(Combine::divide(from, other, to)))
            }
            Op::Sigmoid => {
                let [from, _, to] = codes();
                Form::Wide(Kernel::Sigmoid(Sigmoid { from, to }))
            }
            Op::LookUp => Form::Wide(Kernel::LookUp),
            Op::Softmax => Form::Wide(Kernel::Softmax(Softmax::new(
                node.width(),
                a.encoding(),
                node.encoding(),
            ))),
            Op::RmsNorm { epsilon } => Form::Wide(Kernel::RmsNorm(RmsNorm {
                width: node.width(),
                epsilon,
                from: [a, b].map(Node::encoding),
                to: node.encoding(),
            })),
            Op::LayerNorm { epsilon } => Form::Wide(Kernel::LayerNorm(LayerNorm {
                width: node.width(),
                epsilon,
                from: [a, &nodes[node.inputs[1]], b].map(Node::encoding),
                to: node.encoding(),
            })),
            Op::MaxPool { window, stride } => {
                Form::Wide(Kernel::MaxPool(windows(a, node, window, stride, [0, 0])))
            }
            Op::AveragePool { window, stride } => Form::Wide(Kernel::AveragePool(
                windows(a, node, window, stride, [0, 0]),
                [a, node].map(Node::encoding),
            )),
        };
        match form {
            Form::SameBytes => self.results[id] = self.results[first],
            Form::Stored(kernel) => {
                let operands = node.inputs.iter().map(|&it| self.results[it]).collect();
                self.results[id] = self.step(kernel, operands, node.bytes(), rows);
            }
            Form::Wide(kernel) => {
                let operands = node.inputs.iter().map(|&it| self.widened(it)).collect();
                self.arithmetic(kernel, operands, &[id], rows);
            }
        }
    }
}

/// How a node is computed.
enum Form {
    /// It has the bytes of its first input.
    SameBytes,
    /// By a kernel that works on tensors as they are stored.
    Stored(Kernel),
    /// By a kernel that works on `u16`.
    Wide(Kernel),
}

fn keeps_order(permutation: &[usize], input: &Node) -> bool {
    let moved = permutation.iter().filter(|&&axis| input.shape[axis] > 1);
    moved.is_sorted()
}

fn windows(
    image: &Node,
    out: &Node,
    window: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
) -> Windows {
    Windows {
        image: [image.shape[1], image.shape[2]],
        channels: image.width(),
        window,
        stride,
        padding,
        positions: [out.shape[1], out.shape[2]],
    }
}
