//! Folds constant factors into the weights before them, and joins constant terms. That is what
//! becomes of a batch norm, a layer scale and the scale of attention.

use std::collections::HashMap;

use ptero_exir::{BinaryOp, Constant, Element, Error, Graph, NodeId, Op, Tensor};

use super::step_name;

const ADD: Op = Op::Binary(BinaryOp::Add);
const MUL: Op = Op::Binary(BinaryOp::Mul);

/// One number for all channels, or one for each. The channels are the last axis.
type ByChannel = Vec<f32>;

/// What a node takes over from later ones.
#[derive(Default)]
struct Folding {
    /// The new second operand of a node.
    operands: HashMap<NodeId, Constant>,
    /// The new bias of a layer norm.
    biases: HashMap<NodeId, Constant>,
    /// The nodes that now give their first operand unchanged.
    folded: Vec<bool>,
}

pub fn fold_scales(graph: &Graph) -> Result<Graph, Error> {
    let mut readers = vec![0; graph.len()];
    let operands = graph.nodes().flat_map(|(_, node)| &node.inputs);
    operands
        .chain(graph.outputs())
        .for_each(|id| readers[id.index()] += 1);
    let mut folding = Folding {
        folded: vec![false; graph.len()],
        ..Folding::default()
    };
    for (id, node) in graph.nodes().filter(|(_, it)| it.op == ADD || it.op == MUL) {
        let values = by_channel(graph, id)?;
        if let Some(values) = values.filter(|_| graph[node.inputs[0]].ty == node.ty) {
            folding.folded[id.index()] = folding.fold(graph, &readers, id, values)?;
        }
    }
    graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        if folding.folded[id.index()] {
            return builder.reshape(&node.name, inputs[0], &node.ty.shape);
        }
        let mut inputs = inputs.to_vec();
        for (position, constants) in [(1, &mut folding.operands), (2, &mut folding.biases)] {
            if let Some(constant) = constants.remove(&id) {
                inputs[position] =
                    builder.constant(&step_name(node, &format!("folded{position}")), constant)?;
            }
        }
        builder.copy(node, &inputs)
    })
}

/// The second operand of `id`, if it is a constant that varies only along the last axis.
fn by_channel(graph: &Graph, id: NodeId) -> Result<Option<ByChannel>, Error> {
    let operand = &graph[graph[id].inputs[1]];
    let is_row = operand.ty.shape.iter().rev().skip(1).all(|&size| size == 1);
    let constant = operand
        .constant()
        .filter(|it| is_row && it.ty().element_count() > 0);
    constant.map(Constant::load_real).transpose()
}

fn combined(a: &[f32], b: &[f32], combine: fn(f32, f32) -> f32) -> Result<Constant, Error> {
    let count = a.len().max(b.len());
    let values = (0..count).map(|at| combine(a[at % a.len()], b[at % b.len()]));
    Ok(Constant::new(Tensor::from_f32([count], values.collect())?))
}

impl Folding {
    /// Moves the constant of node `id` into earlier nodes, and says whether that was possible.
    fn fold(
        &mut self,
        graph: &Graph,
        readers: &[usize],
        id: NodeId,
        values: ByChannel,
    ) -> Result<bool, Error> {
        /// A longer way is rare, and each lazy weight loads the one before it.
        const MAX_STEPS: usize = 16;
        let is_factor = graph[id].op == MUL;
        let combine = if is_factor {
            |a, b| a * b
        } else {
            |a, b| a + b
        };
        let channels = |id: NodeId| graph[id].ty.shape.last();
        // The terms on the way, which a factor scales too.
        let mut terms = Vec::new();
        let mut at = id;
        for _ in 0..MAX_STEPS {
            at = graph[at].inputs[0];
            let node = &graph[at];
            if readers[at.index()] != 1 || node.ty.element != Element::F32 {
                break;
            }
            match &node.op {
                _ if self.folded[at.index()] => continue,
                Op::Reshape if values.len() == 1 || channels(at) == channels(node.inputs[0]) => {
                    continue;
                }
                Op::Transpose { .. } if values.len() == 1 => continue,
                Op::Binary(BinaryOp::Add | BinaryOp::Mul)
                    if graph[node.inputs[0]].ty == node.ty =>
                {
                    let Some(own) = self.row(graph, at)? else {
                        break;
                    };
                    let joined = combined(&own, &values, combine)?;
                    if node.op == graph[id].op {
                        self.operands.insert(at, joined);
                    } else if is_factor {
                        terms.push((at, joined));
                        continue;
                    } else {
                        break;
                    }
                }
                Op::LayerNorm { .. } | Op::RmsNorm { .. }
                    if is_factor || node.inputs.len() == 3 =>
                {
                    let Some(weight) = self.row(graph, at)? else {
                        break;
                    };
                    if let Some(&bias) = node.inputs.get(2) {
                        let Some(bias) = self.biases.get(&at).or(graph[bias].constant()) else {
                            break;
                        };
                        let bias = combined(&bias.load_real()?, &values, combine)?;
                        self.biases.insert(at, bias);
                    }
                    if is_factor {
                        self.operands
                            .insert(at, combined(&weight, &values, combine)?);
                    }
                }
                Op::Linear | Op::Conv2d { .. } if is_factor => {
                    let stored = graph[node.inputs[1]].constant();
                    let Some(weight) = self.operands.get(&at).or(stored) else {
                        break;
                    };
                    self.operands.insert(at, scale_rows(weight, values));
                }
                _ => break,
            }
            self.operands.extend(terms);
            return Ok(true);
        }
        Ok(false)
    }

    fn row(&self, graph: &Graph, id: NodeId) -> Result<Option<ByChannel>, Error> {
        match self.operands.get(&id) {
            Some(changed) => changed.load_real().map(Some),
            None => by_channel(graph, id),
        }
    }
}

fn scale_rows(weight: &Constant, factors: ByChannel) -> Constant {
    weight.map(move |values| {
        let rows = values.chunks_mut(values.len() / factors.len());
        for (row, factor) in rows.zip(&factors) {
            row.iter_mut().for_each(|value| *value *= factor);
        }
        Ok(())
    })
}
