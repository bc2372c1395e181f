//! Reverse-mode derivatives of the operators, with respect to activations.

use std::collections::HashMap;
use std::sync::Arc;

use ndarray::{ArrayD, ArrayViewD, Axis, Slice};
use ptero_exir::{
    BinaryOp, Composite, Graph, Node, NodeId, Op, ReduceKind, Tensor, UnaryOp, evaluate,
};
use ptero_linalg::{Precision, Update};

use super::window_gradient::{conv_gradient, pad_gradient, pool_gradient};
use crate::Error;
use crate::matrix::{add_product, rows_of, rows_of_mut};
use crate::sweep::Values;

/// The gradients of one batch that have not been passed on yet.
pub(super) struct Gradients<'g> {
    graph: &'g Graph,
    /// Whether a weight lies upstream of each node; other gradients are of no use.
    follows_weight: Vec<bool>,
    pending: HashMap<NodeId, Vec<f32>>,
    precision: Precision,
}

impl<'g> Gradients<'g> {
    /// The gradient of `source` is wanted too, as that of a `Linear` is.
    pub fn new(graph: &'g Graph, precision: Precision, source: Option<NodeId>) -> Self {
        let mut follows_weight = vec![false; graph.len()];
        for (id, node) in graph.nodes() {
            follows_weight[id.index()] = node.op == Op::Linear
                || Some(id) == source
                || node
                    .inputs
                    .iter()
                    .any(|input| follows_weight[input.index()]);
        }
        Self {
            graph,
            follows_weight,
            pending: HashMap::new(),
            precision,
        }
    }

    pub fn add(&mut self, id: NodeId, gradient: Vec<f32>) {
        match self.pending.get_mut(&id) {
            Some(sum) => sum
                .iter_mut()
                .zip(gradient)
                .for_each(|(sum, part)| *sum += part),
            None => drop(self.pending.insert(id, gradient)),
        }
    }

    pub fn take(&mut self, id: NodeId) -> Option<Vec<f32>> {
        self.pending.remove(&id)
    }

    /// Passes the gradient of node `id` on to its operands. `tape` has the forward values.
    pub fn propagate(
        &mut self,
        id: NodeId,
        gradient: Vec<f32>,
        tape: &Values,
    ) -> Result<(), Error> {
        for (position, &input) in self.graph[id].inputs.iter().enumerate() {
            if self.follows_weight[input.index()] && !gradient.is_empty() {
                let part = self.operand_gradient(id, position, &gradient, tape)?;
                self.add(input, part);
            }
        }
        Ok(())
    }

    fn operand_gradient(
        &self,
        id: NodeId,
        position: usize,
        gradient: &[f32],
        tape: &Values,
    ) -> Result<Vec<f32>, Error> {
        let node = &self.graph[id];
        let shape_of = |position: usize| self.graph[node.inputs[position]].ty.shape.as_slice();
        let operand = |position: usize| tape[&node.inputs[position]].to_real();
        let shaped = shaped(gradient, &node.ty.shape);
        let width = node.ty.shape.last().copied().unwrap_or(1);
        let times = |factors: &[f32], map: fn(f32) -> f32| {
            gradient
                .iter()
                .zip(factors)
                .map(|(g, &y)| g * map(y))
                .collect()
        };
        Ok(match (&node.op, position) {
            (Op::Reshape | Op::Convert, _) => gradient.to_vec(),
            (Op::Linear, 0) => {
                let columns = shape_of(1)[1];
                let mut result = vec![0.0; gradient.len() / width * columns];
                let (out, weight) = (rows_of_mut(&mut result, columns), operand(1));
                let (gradient, weight) = (rows_of(gradient, width), rows_of(&weight, columns));
                self.precision
                    .gemm(out, gradient, weight, 1.0, Update::Overwrite);
                result
            }
            (Op::MatMul, _) => matmul_gradient(
                gradient,
                [&operand(0), &operand(1)],
                [shape_of(0), shape_of(1)],
                position,
            ),
            (Op::Binary(BinaryOp::Sub), 1) => summed_to(shaped.mapv(|g| -g), shape_of(1)),
            (Op::Binary(BinaryOp::Add | BinaryOp::Sub), _) => {
                summed_to(shaped.to_owned(), shape_of(position))
            }
            (Op::Binary(BinaryOp::Mul), _) => summed_to(
                &shaped * &self::shaped(&operand(1 - position), shape_of(1 - position)),
                shape_of(position),
            ),
            (Op::Binary(BinaryOp::Div), _) => {
                let over_divisor = &shaped / &self::shaped(&operand(1), shape_of(1));
                let whole = match position {
                    0 => over_divisor,
                    _ => -over_divisor * self::shaped(&tape[&id].to_real(), &node.ty.shape),
                };
                summed_to(whole, shape_of(position))
            }
            (Op::Unary(UnaryOp::Exp), _) => times(&tape[&id].to_real(), |y| y),
            (Op::Unary(UnaryOp::Log), _) => times(&operand(0), f32::recip),
            (Op::Unary(UnaryOp::Sqrt), _) => times(&tape[&id].to_real(), |y| 0.5 / y.max(1e-6)),
            (Op::Unary(UnaryOp::Rsqrt), _) => times(&tape[&id].to_real(), |y| -0.5 * y.powi(3)),
            (Op::Unary(UnaryOp::Sin), _) => times(&operand(0), f32::cos),
            (Op::Unary(UnaryOp::Cos), _) => times(&operand(0), |x| -x.sin()),
            (Op::Unary(UnaryOp::Abs), _) => times(&operand(0), f32::signum),
            (Op::Unary(UnaryOp::Sign | UnaryOp::Floor), _) => vec![0.0; gradient.len()],
            (Op::Unary(UnaryOp::Sigmoid), _) => times(&tape[&id].to_real(), |y| y * (1.0 - y)),
            (Op::Unary(UnaryOp::Relu), _) => times(&tape[&id].to_real(), |y| f32::from(y > 0.0)),
            (Op::Softmax, _) => softmax_gradient(gradient, &tape[&id].to_real(), width),
            (Op::RmsNorm { epsilon }, 0) => {
                norm_gradient(gradient, &operand(0), &operand(1), *epsilon)
            }
            (Op::LayerNorm { epsilon }, 0) => {
                // A layer norm is an RMS norm of centred rows, and centring is its own transpose.
                let inputs = centred(operand(0).into_owned(), width);
                centred(
                    norm_gradient(gradient, &inputs, &operand(1), *epsilon),
                    width,
                )
            }
            (Op::Reduce { kind, .. }, _) => reduce_gradient(
                *kind,
                shaped,
                self::shaped(&operand(0), shape_of(0)),
                self::shaped(&tape[&id].to_real(), &node.ty.shape),
            ),
            (&Op::Conv2d { stride, padding }, 0) => {
                conv_gradient(shaped, shape_of(0), &tape[&node.inputs[1]], stride, padding)
            }
            (
                &Op::Pool {
                    kind,
                    window,
                    stride,
                },
                _,
            ) => pool_gradient(shaped, &tape[&node.inputs[0]], kind, window, stride),
            (Op::Pad { mode, widths }, _) => pad_gradient(gradient, shape_of(0), *mode, widths)?,
            (&Op::Composite(composite), _) => {
                self.body_gradient(node, composite, position, gradient, tape)?
            }
            (Op::Transpose { permutation }, _) => {
                let mut inverse = vec![0; permutation.len()];
                permutation
                    .iter()
                    .enumerate()
                    .for_each(|(axis, &source)| inverse[source] = axis);
                flat(
                    shaped
                        .permuted_axes(inverse)
                        .as_standard_layout()
                        .into_owned(),
                )
            }
            (&Op::Slice { axis, start, end }, _) => {
                let mut padded = ArrayD::zeros(shape_of(0));
                padded
                    .slice_axis_mut(Axis(axis), Slice::from(start..end))
                    .assign(&shaped);
                flat(padded)
            }
            (&Op::Concat { axis }, _) => {
                let start: usize = (0..position).map(|earlier| shape_of(earlier)[axis]).sum();
                flat(
                    shaped
                        .slice_axis(
                            Axis(axis),
                            Slice::from(start..start + shape_of(position)[axis]),
                        )
                        .to_owned(),
                )
            }
            (
                op @ (Op::Input
                | Op::Constant(_)
                | Op::Linear
                | Op::Conv2d { .. }
                | Op::LayerNorm { .. }
                | Op::RmsNorm { .. }
                | Op::Gather),
                _,
            ) => {
                return Err(Error::NotDifferentiable {
                    node: node.name.clone(),
                    op: op.name(),
                });
            }
        })
    }

    /// Runs the body of the composite `node` aweight, and takes `gradient` back to one of its inputs.
    fn body_gradient(
        &self,
        node: &Node,
        composite: Composite,
        position: usize,
        gradient: &[f32],
        outer: &Values,
    ) -> Result<Vec<f32>, Error> {
        let operands: Vec<&Arc<Tensor>> = node.inputs.iter().map(|input| &outer[input]).collect();
        let shapes: Vec<&[usize]> = operands.iter().map(|operand| operand.shape()).collect();
        let body = composite.body(&shapes)?;
        let inputs = body.inputs().iter().copied();
        let mut tape: Values = inputs.zip(operands.iter().copied().cloned()).collect();
        let steps = || body.nodes().filter(|(_, step)| step.op != Op::Input);
        for (id, step) in steps() {
            let values: Vec<&Tensor> = step.inputs.iter().map(|input| &*tape[input]).collect();
            tape.insert(id, Arc::new(evaluate(step, &values)?));
        }
        let source = body.inputs()[position];
        let mut gradients = Gradients::new(&body, self.precision, Some(source));
        gradients.add(body.outputs()[0], gradient.to_vec());
        for (id, _) in steps().rev() {
            if let Some(gradient) = gradients.take(id) {
                gradients.propagate(id, gradient, &tape)?;
            }
        }
        let unread = || vec![0.0; body[source].ty.element_count() as usize];
        Ok(gradients.take(source).unwrap_or_else(unread))
    }
}

fn shaped<'a>(values: &'a [f32], shape: &[usize]) -> ArrayViewD<'a, f32> {
    ArrayViewD::from_shape(shape, values).expect("a value has its node's shape")
}

fn flat(array: ArrayD<f32>) -> Vec<f32> {
    if array.is_standard_layout() {
        array.into_raw_vec_and_offset().0
    } else {
        array.iter().copied().collect()
    }
}

/// Undoes broadcasting from `shape`.
fn summed_to(mut gradient: ArrayD<f32>, shape: &[usize]) -> Vec<f32> {
    while gradient.ndim() > shape.len() {
        gradient = gradient.sum_axis(Axis(0));
    }
    for (axis, &size) in shape.iter().enumerate() {
        if gradient.shape()[axis] != size {
            gradient = gradient.sum_axis(Axis(axis)).insert_axis(Axis(axis));
        }
    }
    flat(gradient)
}

fn matmul_gradient(
    gradient: &[f32],
    [a, b]: [&[f32]; 2],
    [a_shape, b_shape]: [&[usize]; 2],
    position: usize,
) -> Vec<f32> {
    let (k, n) = (a_shape[a_shape.len() - 1], b_shape[b_shape.len() - 1]);
    let mut result = vec![0.0; [a, b][position].len()];
    let Some(groups) = b.len().checked_div(k * n) else {
        return result;
    };
    // The heads of a group are consecutive, so they form one tall matrix.
    let size = result.len() / groups;
    for (group, part) in result.chunks_exact_mut(size).enumerate() {
        let of_group = |values: &'_ [f32]| {
            group * (values.len() / groups)..(group + 1) * (values.len() / groups)
        };
        let gradient = rows_of(&gradient[of_group(gradient)], n);
        match position {
            0 => add_product(
                rows_of_mut(part, k),
                gradient,
                rows_of(&b[of_group(b)], n).t(),
            ),
            _ => add_product(
                rows_of_mut(part, n),
                rows_of(&a[of_group(a)], k).t(),
                gradient,
            ),
        }
    }
    result
}

fn centred(mut values: Vec<f32>, width: usize) -> Vec<f32> {
    for row in values.chunks_exact_mut(width) {
        let mean = row.iter().sum::<f32>() / width as f32;
        row.iter_mut().for_each(|value| *value -= mean);
    }
    values
}

fn reduce_gradient(
    kind: ReduceKind,
    gradient: ArrayViewD<f32>,
    input: ArrayViewD<f32>,
    output: ArrayViewD<f32>,
) -> Vec<f32> {
    let shares = match kind {
        ReduceKind::Sum => ArrayD::ones(input.shape()),
        ReduceKind::Mean => {
            ArrayD::from_elem(input.shape(), output.len() as f32 / input.len() as f32)
        }
        // Equal extremes share the gradient.
        ReduceKind::Max | ReduceKind::Min => {
            let is_extreme = (&input - &output).mapv(|gap| f32::from(gap == 0.0));
            let counts = summed_to(is_extreme.clone(), output.shape());
            is_extreme / shaped(&counts, output.shape())
        }
    };
    flat(shares * gradient)
}

fn softmax_gradient(gradient: &[f32], probabilities: &[f32], width: usize) -> Vec<f32> {
    let mut result = Vec::with_capacity(gradient.len());
    for (g, p) in rows_of(gradient, width)
        .rows()
        .into_iter()
        .zip(probabilities.chunks_exact(width))
    {
        let mean = g.dot(&ndarray::aview1(p));
        result.extend(g.iter().zip(p).map(|(g, p)| p * (g - mean)));
    }
    result
}

fn norm_gradient(gradient: &[f32], inputs: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let width = weight.len();
    let mut result = Vec::with_capacity(gradient.len());
    for (g, x) in rows_of(gradient, width)
        .rows()
        .into_iter()
        .zip(rows_of(inputs, width).rows())
    {
        let g = &g * &ndarray::aview1(weight);
        let mean_square = x.dot(&x) / width as f32 + epsilon;
        let parallel = g.dot(&x) / width as f32 / mean_square;
        let inverse = mean_square.sqrt().recip();
        result.extend(g.iter().zip(x).map(|(g, x)| (g - parallel * x) * inverse));
    }
    result
}

#[cfg(test)]
mod tests {
    use ptero_exir::{Builder, Constant, Element, PadMode, PoolKind, execute};
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::sweep::Sweep;

    type Random<'a> = dyn FnMut(&[usize]) -> Tensor + 'a;
    /// Adds operators after a value of `[3, 8]`, and gives their result.
    type Network = fn(&mut Builder, NodeId, &mut Random) -> Result<NodeId, ptero_exir::Error>;

    fn transformer(
        g: &mut Builder,
        first: NodeId,
        random: &mut Random,
    ) -> Result<NodeId, ptero_exir::Error> {
        let normed = g.rms_norm("norm", first, Constant::new(random(&[8])), 1e-3)?;
        let wide = g.linear("wide", normed, Constant::new(random(&[8, 8])))?;
        let split = g.reshape("split", wide, &[3, 4, 2])?;
        let heads = g.transpose("heads", split, &[1, 0, 2])?;
        let groups = g.slice("groups", heads, 0, 1..3)?;
        let keys = g.transpose("keys", groups, &[0, 2, 1])?;
        let scores = g.apply("scores", Op::MatMul, &[heads, keys])?;
        let probabilities = g.apply("probabilities", Op::Softmax, &[scores])?;
        let column = g.slice("column", first, 1, 2..3)?;
        let sigmoid = g.sigmoid("sigmoid", column)?;
        let gelu = g.composite("gelu", Composite::Gelu, sigmoid, Element::F32)?;
        let gated = g.mul("gated", probabilities, gelu)?;
        let shifted = g.sub("shifted", gated, column)?;
        let positive = g.apply("positive", Op::Unary(UnaryOp::Relu), &[shifted])?;
        g.concat("joined", &[positive, heads], 2)
    }

    fn reductions(
        g: &mut Builder,
        first: NodeId,
        random: &mut Random,
    ) -> Result<NodeId, ptero_exir::Error> {
        let weight = Constant::new(random(&[8]));
        let normed = g.layer_norm("norm", first, weight, Constant::new(random(&[8])), 1e-3)?;
        let largest = g.reduce("largest", ReduceKind::Max, normed, &[1])?;
        let shifted = g.sub("shifted", normed, largest)?;
        let powers = g.exp("powers", shifted)?;
        let total = g.reduce("total", ReduceKind::Sum, powers, &[1])?;
        let shares = g.div("shares", normed, total)?;
        let unit = g.composite(
            "unit",
            Composite::L2Norm { epsilon: 1e-3 },
            shares,
            Element::F32,
        )?;
        let mean = g.reduce("mean", ReduceKind::Mean, unit, &[0])?;
        let least = g.reduce("least", ReduceKind::Min, first, &[0])?;
        g.concat("joined", &[mean, least, shares], 0)
    }

    fn windows(
        g: &mut Builder,
        first: NodeId,
        random: &mut Random,
    ) -> Result<NodeId, ptero_exir::Error> {
        let mut x = g.reshape("image", first, &[1, 3, 2, 4])?;
        for mode in [PadMode::Reflect, PadMode::Edge, PadMode::Zero] {
            x = g.pad(
                &format!("{mode:?}"),
                mode,
                x,
                &[[0, 0], [1, 0], [1, 1], [0, 0]],
            )?;
        }
        for (group_inputs, stride) in [(2, [1, 2]), (1, [1, 1]), (4, [1, 1])] {
            let weight = Constant::new(random(&[4, 3, 2, group_inputs]));
            let weight = g.constant(&format!("weight{group_inputs}"), weight)?;
            let op = Op::Conv2d {
                stride,
                padding: [1, 0],
            };
            x = g.apply(&format!("conv{group_inputs}"), op, &[x, weight])?;
        }
        for kind in [PoolKind::Max, PoolKind::Average] {
            let op = Op::Pool {
                kind,
                window: [3, 1],
                stride: [1, 1],
            };
            x = g.apply(&format!("{kind:?}"), op, &[x])?;
        }
        Ok(x)
    }

    /// Between them, the three networks have every differentiable operator.
    #[test]
    fn gradients_match_finite_differences() {
        for network in [transformer as Network, reductions, windows] {
            check(network);
        }
    }

    fn check(network: Network) {
        let mut generator = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let mut random = |shape: &[usize]| {
            let values =
                (0..shape.iter().product()).map(|_: usize| generator.random_range(-1.0..1.0));
            Tensor::from_f32(shape, values.collect()).unwrap()
        };
        let mut g = Builder::new("network");
        let x = g.input("x", Element::F32, &[3, 8]).unwrap();
        let identity = (0..64).map(|i| f32::from(i % 9 == 0)).collect();
        let identity = Constant::new(Tensor::from_f32([8, 8], identity).unwrap());
        let first = g.linear("first", x, identity).unwrap();
        let output = network(&mut g, first, &mut random).unwrap();
        let graph = g.finish(&[output]).unwrap();
        let x = random(&[3, 8]);
        let direction = random(&graph[output].ty.shape).into_real();

        let sweep = Sweep::new(&graph, Precision::Full);
        let mut tape = Values::new();
        let mut batches = sweep.start(&[vec![x.clone()]]).unwrap();
        sweep.load_constants(&(0..graph.len()), &mut tape).unwrap();
        let mut record = |id, value: &Arc<Tensor>| {
            tape.insert(id, value.clone());
            Ok(())
        };
        sweep
            .run_all(&(0..graph.len()), &mut batches, &mut record)
            .unwrap();
        let mut gradients = Gradients::new(&graph, Precision::Full, None);
        gradients.add(graph.outputs()[0], direction.clone());
        for (id, _) in graph.nodes().rev().take_while(|&(id, _)| id != first) {
            if let Some(gradient) = gradients.take(id) {
                gradients.propagate(id, gradient, &tape).unwrap();
            }
        }

        for (index, derivative) in gradients.take(first).unwrap().into_iter().enumerate() {
            let loss = |step: f32| -> f32 {
                let mut moved = x.to_real().into_owned();
                moved[index] += step;
                let output =
                    execute(&graph, vec![Tensor::from_f32([3, 8], moved).unwrap()]).unwrap();
                output[0]
                    .to_real()
                    .iter()
                    .zip(&direction)
                    .map(|(y, d)| y * d)
                    .sum()
            };
            let expected = (loss(1e-3) - loss(-1e-3)) / 2e-3;
            assert!(
                (derivative - expected).abs() < 5e-3,
                "{index}: {derivative} against {expected}"
            );
        }
    }
}
