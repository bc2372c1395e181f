//! Chooses the steps for each node.

use super::fuse::{self, FusedAttention, Role};
use super::{Kernel, Place, Rows, Step, Tensor, rows};
use crate::net::{Element, Net, Node, Op};
use crate::ops::copy::{Concat, Rearrange};
use crate::ops::elementwise::{Binary, Combine, Convert, Sigmoid, Storage};
use crate::ops::linear::{Linear, Projection};
use crate::ops::matmul::MatMul;
use crate::ops::product::Factors;
use crate::ops::rowwise::{RmsNorm, Softmax};
use crate::ops::window::Windows;

struct Lowering<'a> {
    nodes: &'a [Node],
    rows: Vec<Rows>,
    /// Each node's result.
    results: Vec<Tensor>,
    steps: Vec<Step>,
    slots: usize,
}

/// The steps, in which every intermediate tensor has its own slot, and the number of slots.
pub fn lower(net: &Net, logits: Option<usize>) -> (Vec<Step>, usize) {
    let mut lowering = Lowering {
        nodes: &net.nodes,
        rows: rows::analyze(net, logits),
        results: vec![Tensor::EMPTY; net.nodes.len()],
        steps: Vec::new(),
        slots: 0,
    };
    // Fused linear nodes read constants that are declared after the first of them.
    let mut inputs = 0;
    for (node, result) in net.nodes.iter().zip(&mut lowering.results) {
        let place = match node.op {
            Op::Input => Place::Input(inputs),
            Op::Constant { offset } => Place::Constant { offset },
            _ => continue,
        };
        inputs += usize::from(node.op == Op::Input);
        let bytes = node.bytes();
        *result = Tensor { place, bytes };
    }

    let mut outputs: Vec<(usize, usize)> = net.outputs.iter().copied().zip(0..).collect();
    outputs.sort_unstable();
    let mut outputs = outputs.into_iter().peekable();
    for (id, role) in fuse::roles(net).into_iter().enumerate() {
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
        let projection =
            |&id: &usize| Projection::new(nodes[weight(id)].layout(), from, nodes[id].encoding());
        let kernel = Kernel::Linear(Linear {
            rows: first.len() / first.width(),
            width: nodes[first.inputs[1]].len() / first.width(),
            from,
            projections: group.iter().map(projection).collect(),
        });
        let weights = group.iter().map(|&id| self.results[weight(id)]);
        let inputs = [input].into_iter().chain(weights).collect();
        let rows = group
            .iter()
            .fold(self.rows[group[0]], |rows, &id| rows.union(self.rows[id]));
        self.arithmetic(kernel, inputs, group, rows);
    }

    fn linears(&mut self, group: &[usize]) {
        let input = self.widened(self.nodes[group[0]].inputs[0]);
        self.project(input, group);
    }

    fn attention(&mut self, id: usize, fused: FusedAttention) {
        let mut inputs = vec![self.widened(fused.queries), self.widened(fused.mask)];
        inputs.extend(
            fused
                .parts
                .map(|part| part.map_or(Tensor::EMPTY, |id| self.results[id])),
        );
        let rows = self.rows[id].along(self.nodes[id].shape.len() - 2);
        self.arithmetic(
            Kernel::Attention(Box::new(fused.kernel)),
            inputs,
            &[id],
            rows,
        );
    }

    fn node(&mut self, id: usize) {
        let (nodes, rows) = (self.nodes, self.rows[id]);
        let node = &nodes[id];
        let Some(input) = node.inputs.first().map(|&input| &nodes[input]) else {
            return;
        };
        let operands: Vec<Tensor> = node
            .inputs
            .iter()
            .map(|&input| self.results[input])
            .collect();
        if is_identity(node, input) {
            self.results[id] = operands[0];
        } else if let Some(kernel) = storage_kernel(nodes, node) {
            self.results[id] = self.step(kernel, operands, node.bytes(), rows);
        } else if let Op::Conv2d { stride, padding } = node.op {
            let weight = &nodes[node.inputs[1]];
            let kernel = Kernel::Unfold {
                windows: windows(
                    input,
                    node,
                    [weight.shape[1], weight.shape[2]],
                    stride,
                    padding,
                ),
                zero: input.encoding().zero,
            };
            let bytes = 2 * (node.len() / node.width()) * (weight.len() / node.width());
            let image = self.widened(node.inputs[0]);
            let unfolded = self.step(kernel, vec![image], bytes, rows);
            self.project(unfolded, &[id]);
        } else {
            let mut inputs = vec![self.widened(node.inputs[0])];
            inputs.extend(node.inputs.get(1).map(|&second| match node.op {
                Op::MatMul => operands[1],
                _ => self.widened(second),
            }));
            self.arithmetic(arithmetic_kernel(nodes, node), inputs, &[id], rows);
        }
    }
}

/// Whether `node` has the same bytes as its first input.
fn is_identity(node: &Node, input: &Node) -> bool {
    match &node.op {
        Op::Reshape => true,
        Op::Convert => node.element == input.element,
        Op::Slice { .. } | Op::Concat { .. } => node.shape == input.shape,
        Op::Transpose { permutation } => permutation
            .iter()
            .filter(|&&axis| input.shape[axis] > 1)
            .is_sorted(),
        _ => false,
    }
}

/// The kernel of an operator that works on tensors as they are stored.
fn storage_kernel(nodes: &[Node], node: &Node) -> Option<Kernel> {
    let (input, element_size) = (&nodes[node.inputs[0]], node.element.size());
    Some(match node.op {
        Op::Convert | Op::Relu => Kernel::Convert(Convert {
            from: storage(input),
            to: storage(node),
            rectify: node.op == Op::Relu,
        }),
        Op::Gather => Kernel::Gather {
            row_bytes: node.width() * element_size,
        },
        Op::Transpose { ref permutation } => Kernel::Rearrange {
            copy: Rearrange::transpose(&input.shape, &node.shape, permutation),
            element_size,
        },
        Op::Slice { axis, start } => Kernel::Rearrange {
            copy: Rearrange::slice(&input.shape, &node.shape, axis, start),
            element_size,
        },
        Op::Concat { axis } => {
            let width =
                |&part: &usize| nodes[part].shape[axis..].iter().product::<usize>() * element_size;
            Kernel::Concat(Concat {
                widths: node.inputs.iter().map(width).collect(),
            })
        }
        _ => return None,
    })
}

fn arithmetic_kernel(nodes: &[Node], node: &Node) -> Kernel {
    let (a, b) = (
        &nodes[node.inputs[0]],
        &nodes[node.inputs[node.inputs.len() - 1]],
    );
    let (from, other, to) = (a.encoding(), b.encoding(), node.encoding());
    let binary = |combine| Kernel::Binary(Binary::new(combine, [&a.shape, &b.shape], &node.shape));
    match node.op {
        Op::Add => binary(Combine::add(from, other, 1.0, to)),
        Op::Sub => binary(Combine::add(from, other, -1.0, to)),
        Op::Mul => binary(Combine::multiply(from, other, to)),
        Op::Sigmoid => Kernel::Sigmoid(Sigmoid { from, to }),
        Op::Softmax => Kernel::Softmax(Softmax::new(node.width(), from, to)),
        Op::RmsNorm { epsilon } => Kernel::RmsNorm(RmsNorm {
            width: node.width(),
            epsilon,
            from: [from, other],
            to,
        }),
        Op::MaxPool { window, stride } => Kernel::MaxPool(windows(a, node, window, stride, [0, 0])),
        Op::AveragePool { window, stride } => {
            Kernel::AveragePool(windows(a, node, window, stride, [0, 0]), [from, to])
        }
        Op::MatMul => {
            let groups: usize = b.shape[..b.shape.len() - 2].iter().product();
            Kernel::MatMul(MatMul {
                factors: Factors {
                    left: from,
                    right: other,
                    to,
                },
                rows: node.len() / node.width() / groups,
                depth: a.width(),
                columns: node.width(),
            })
        }
        _ => unreachable!("the other operators are lowered elsewhere"),
    }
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
