//! One sweep through the graph that solves each weight and observes each value.
//!
//! Values are observed with the weights before them already quantized, as the device sees them.

use std::ops::Range;
use std::sync::Arc;

use ndarray::Array2;
use ptero_exir::linalg::Precision;
use ptero_exir::{BinaryOp, Element, NodeId, Op, Tensor, TensorType};

use crate::annotate::weight_of;
use crate::matrix::{add_estimate, estimate, rows_of};
use crate::solver::{Curvature, Hessian, solve};
use crate::sweep::{Sweep, Values, check_finite};
use crate::{Error, Monitor, Prepared, Solver};

/// The batches on their way through the graph.
struct Streams {
    quantized: Vec<Values>,
    /// The same batches with float weights. Empty unless errors are being corrected.
    float: Vec<Values>,
}

impl Prepared<'_> {
    /// Runs `batches`, each holding one tensor for each input of the graph.
    ///
    /// Only one group of weights is in memory at a time, with the values that cross it. The first
    /// call solves the weights; later calls only add to the observed ranges.
    pub fn calibrate(
        &mut self,
        batches: &[Vec<Tensor>],
        monitor: &mut dyn Monitor,
    ) -> Result<(), Error> {
        if batches.is_empty() {
            return Ok(());
        }
        let sweep = Sweep::new(self.graph, Precision::Estimate);
        let quantized = sweep.start(batches)?;
        let corrects = self.solver == Solver::Corrective && self.weights.is_empty();
        let mut streams = Streams {
            float: if corrects {
                quantized.clone()
            } else {
                Vec::new()
            },
            quantized,
        };
        let users = self.graph.users();
        let stretches = sweep.stretches();
        for (index, stretch) in stretches.iter().enumerate() {
            let mut constants = Values::new();
            sweep.load_constants(stretch, &mut constants)?;
            self.observe_constants(&constants)?;
            self.solve_weights(&sweep, stretch, &users, &constants, &streams, monitor)?;
            if index + 1 < stretches.len() {
                for values in &mut streams.float {
                    sweep.run(stretch, &constants, values, &mut |_, _| Ok(()))?;
                }
            }
            for weight in sweep.nodes(stretch).filter_map(|(_, node)| weight_of(node)) {
                constants.remove(&weight);
                let real = self.weights[&weight].load_real()?;
                constants.insert(
                    weight,
                    Arc::new(Tensor::from_f32(self.graph[weight].ty.shape.clone(), real)?),
                );
            }
            for values in &mut streams.quantized {
                sweep.run(stretch, &constants, values, &mut |id, value| {
                    self.observe(id, value)
                })?;
            }
            monitor.progress((index + 1) as f64 / stretches.len() as f64);
        }
        Ok(())
    }

    fn observe_constants(&mut self, constants: &Values) -> Result<(), Error> {
        constants
            .iter()
            .try_for_each(|(&id, value)| self.observe(id, value))
    }

    fn observe(&mut self, id: NodeId, value: &Tensor) -> Result<(), Error> {
        let node = &self.graph[id];
        if let (Some(group), false) = (self.annotations.group_of[id.index()], node.op.moves_data())
        {
            // In pieces that stay in the cache between the two looks.
            for piece in value.to_real().chunks(1 << 13) {
                check_finite(&node.name, piece)?;
                self.observers[group].observe(piece);
            }
        }
        Ok(())
    }

    fn solve_weights(
        &mut self,
        sweep: &Sweep,
        stretch: &Range<usize>,
        users: &[Vec<NodeId>],
        constants: &Values,
        streams: &Streams,
        monitor: &mut dyn Monitor,
    ) -> Result<(), Error> {
        let graph = self.graph;
        // The projections that read one value share its statistics.
        let mut shared: Option<(NodeId, Curvature, Option<Array2<f32>>)> = None;
        for (id, node) in sweep.nodes(stretch) {
            let Some(weight) = weight_of(node).filter(|weight| !self.weights.contains_key(weight))
            else {
                continue;
            };
            let format = self.annotations.formats[&weight][0];
            let ty = TensorType::new(Element::Weight(format), graph[weight].ty.shape.clone());
            if let Some(solved) = monitor.recall(&graph[weight].name, &ty) {
                self.weights.insert(weight, solved);
                continue;
            }
            let real = constants[&weight].to_real();
            check_finite(&graph[weight].name, &real)?;
            let channels = graph[weight].ty.shape[0];
            let original = rows_of(&real, real.len() / channels.max(1));
            let input = node.inputs[0];
            let has_statistics = node.op == Op::Linear
                && self.solver != Solver::Nearest
                && streams.quantized[0].contains_key(&input);
            let residual = residual_beside(sweep, users, id).filter(|residual| {
                streams
                    .float
                    .first()
                    .is_some_and(|values| values.contains_key(residual))
            });

            let solved = if !has_statistics {
                solve(
                    original,
                    None,
                    &Curvature::uniform(original.ncols()),
                    format,
                )
            } else if let Some(residual) = residual {
                let (curvature, pull) = streams.writer_statistics(input, residual, original);
                solve(
                    original,
                    Some(&|rows| pull.slice(ndarray::s![rows, ..]).to_owned()),
                    &curvature,
                    format,
                )
            } else {
                let (_, curvature, drift) =
                    match shared.take().filter(|(known, ..)| *known == input) {
                        Some(known) => shared.insert(known),
                        None => {
                            let (curvature, drift) =
                                streams.reader_statistics(input, original.ncols());
                            shared.insert((input, curvature, drift))
                        }
                    };
                let pull = drift.as_ref().map(|drift| {
                    move |rows: Range<usize>| {
                        estimate(original.slice(ndarray::s![rows, ..]), drift.view())
                    }
                });
                solve(
                    original,
                    pull.as_ref().map(|pull| pull as _),
                    curvature,
                    format,
                )
            };
            let tensor = solved.into_tensor(&graph[weight].ty.shape)?;
            self.weights
                .insert(weight, monitor.keep(&graph[weight].name, tensor)?);
        }
        Ok(())
    }
}

/// The value that the output of `linear` is added to, if that is its only use.
fn residual_beside(sweep: &Sweep, users: &[Vec<NodeId>], linear: NodeId) -> Option<NodeId> {
    let graph = sweep.graph;
    let &[sum] = users[linear.index()].as_slice() else {
        return None;
    };
    let other = graph[sum]
        .inputs
        .iter()
        .copied()
        .find(|&input| input != linear)?;
    (graph[sum].op == Op::Binary(BinaryOp::Add) && graph[other].ty == graph[linear].ty)
        .then_some(other)
}

impl Streams {
    /// With `X̃` the quantized stream's `input` and `X` the float one's: the curvature `X̃ᵀX̃`, and
    /// `(X - X̃)ᵀX̃` if there is a float stream.
    fn reader_statistics(&self, input: NodeId, columns: usize) -> (Curvature, Option<Array2<f32>>) {
        let mut hessian = Hessian::new(columns);
        let mut drift = (!self.float.is_empty()).then(|| Array2::zeros((columns, columns)));
        for (batch, values) in self.quantized.iter().enumerate() {
            let seen = values[&input].to_real();
            let seen = rows_of(&seen, columns);
            hessian.add(seen);
            if let Some(drift) = &mut drift {
                let missing = &rows_of(&self.float[batch][&input].to_real(), columns) - &seen;
                add_estimate(drift.view_mut(), missing.t(), seen);
            }
        }
        (hessian.factor(), drift)
    }

    /// For a weight that writes to a residual stream: the curvature, and `EᵀX̃`, where `E` is all
    /// that the quantized stream lacks after the addition.
    ///
    /// Rows count by the inverse size of the stream, since the norms that read it see only relative
    /// error. Otherwise a few tokens with massive activations would decide everything.
    fn writer_statistics(
        &self,
        input: NodeId,
        residual: NodeId,
        weight: ndarray::ArrayView2<f32>,
    ) -> (Curvature, Array2<f32>) {
        let (channels, columns) = weight.dim();
        let mut hessian = Hessian::new(columns);
        let mut pull = Array2::zeros((channels, columns));
        for (values, float) in self.quantized.iter().zip(&self.float) {
            let mut seen = rows_of(&values[&input].to_real(), columns).to_owned();
            let stream = float[&residual].to_real();
            let stream = rows_of(&stream, channels);
            let mut lacking = &stream - &rows_of(&values[&residual].to_real(), channels);
            let missing = &rows_of(&float[&input].to_real(), columns) - &seen;
            add_estimate(lacking.view_mut(), missing.view(), weight.t());

            let typical_gain =
                weight.iter().step_by(97).map(|w| w * w).sum::<f32>() * 97.0 / columns as f32;
            for ((mut x, mut error), row) in seen
                .rows_mut()
                .into_iter()
                .zip(lacking.rows_mut())
                .zip(stream.rows())
            {
                let size = (row.dot(&row) + typical_gain * x.dot(&x)).sqrt().max(1e-6);
                x /= size;
                error /= size;
            }
            hessian.add(seen.view());
            add_estimate(pull.view_mut(), lacking.t(), seen.view());
        }
        (hessian.factor(), pull)
    }
}
