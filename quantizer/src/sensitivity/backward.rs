//! The one forward and one backward pass that measure every weight.

use std::collections::HashMap;
use std::ops::Range;

use ndarray::{Array2, Axis};
use ptero_exir::{NodeId, Op, Tensor, TensorType};
use ptero_linalg::{Precision, Update};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::budget::Weight;
use super::gradient::Gradients;
use super::probe::{Probe, Reading};
use super::{Guidance, Measure, Sensitivity};
use crate::annotate::Annotations;
use crate::coarse_sums::NOISE_UNITS;
use crate::matrix::rows_of;
use crate::sweep::{Sweep, Values};
use crate::{Error, Monitor, Solver, Width};

/// One batch on its way back.
struct Backward<'g> {
    /// The values that enter each stretch that is still to come.
    checkpoints: Vec<Values>,
    gradients: Gradients<'g>,
    random: ChaCha8Rng,
    /// The tokens that a tied table gathered, and the gradients of their rows.
    gathered: Option<(Vec<f32>, Vec<f32>)>,
}

struct Measurement<'g> {
    sweep: Sweep<'g>,
    annotations: &'g Annotations,
    measures: &'g [(NodeId, Measure)],
    /// The most rows that a measured value has.
    rows: usize,
    wants_guides: bool,
}

fn row_count(ty: &TensorType) -> usize {
    ty.shape.iter().rev().skip(1).product::<usize>().max(1)
}

pub(super) fn price_weights(
    sensitivity: &Sensitivity,
    batches: &[Vec<Tensor>],
    measures: &[(NodeId, Measure)],
    monitor: &mut dyn Monitor,
) -> Result<(Vec<Weight>, Guidance), Error> {
    let graph = &*sensitivity.graph;
    let config = &sensitivity.config;
    let rows = measures.iter().map(|&(id, _)| row_count(&graph[id].ty));
    let job = Measurement {
        sweep: Sweep::new(graph, Precision::Estimate),
        annotations: &sensitivity.annotations,
        measures,
        rows: rows.max().unwrap_or(1),
        wants_guides: config.solver != Solver::Nearest,
    };
    let mut guidance = Guidance::default();
    let Some((_, open)) = graph.nodes().find(|&(id, _)| job.is_open(id)) else {
        return Ok((Vec::new(), guidance));
    };
    let node = open.name.clone();
    if measures.is_empty() {
        let reason = "has several formats to choose from, and no output is measured";
        return Err(Error::Unsuitable { node, reason });
    }
    if batches.is_empty() {
        return Err(Error::NotCalibrated { node });
    }
    let stretches = job.sweep.narrow_stretches();
    let mut streams = job.forward(batches, &stretches, monitor)?;

    let steps = config.activations.max_code() as f32 / config.headroom;
    let is_coarse = job.annotations.has_coarse_sums && config.activations == Width::U16;
    let noise = if is_coarse { NOISE_UNITS / steps } else { 0.0 };
    let rows = job.rows * batches.len();
    let price = |(id, probe): (NodeId, Probe), further: Option<&Array2<f32>>| {
        let weight = graph[id].inputs[1];
        let formats = &job.annotations.formats[&weight];
        let priced = Weight {
            node: graph[id].name.clone(),
            count: graph[weight].ty.element_count(),
            candidates: probe.price(formats, rows, noise, further.map(Array2::view)),
        };
        (id, priced)
    };
    let mut priced = Vec::new();
    let mut tied = Vec::new();
    for stretch in stretches.iter().rev() {
        let mut due = Vec::new();
        for (id, mut probe) in job.probes(stretch, &mut streams)? {
            if let Some(guide) = probe.guide.take() {
                let name = &graph[id].name;
                let kept = monitor.keep(&format!("{name}.guide"), guide.into_tensor()?)?;
                guidance.guides.insert(id, kept);
            }
            // The pass reaches the embedding last.
            match job.annotations.is_tied_piece(id) {
                true => tied.push((id, probe)),
                false => due.push((id, probe)),
            }
        }
        priced.par_extend(due.into_par_iter().map(|it| price(it, None)));
        monitor.progress(1.0 - 0.75 * stretch.start as f64 / graph.len() as f64);
    }
    guidance.embedding = job.embedding_hessian(&streams, &tied);
    priced.par_extend(
        tied.into_par_iter()
            .map(|it| price(it, guidance.embedding.as_ref())),
    );
    priced.sort_by_key(|(id, _)| *id);
    let weights = priced.into_iter().map(|(_, weight)| weight).collect();
    Ok((weights, guidance))
}

impl<'g> Measurement<'g> {
    /// Whether the node is a `Linear` with a choice of formats.
    fn is_open(&self, id: NodeId) -> bool {
        let node = &self.sweep.graph[id];
        node.op == Op::Linear && self.annotations.formats[&node.inputs[1]].len() > 1
    }

    fn tied_gather(&self) -> Option<NodeId> {
        self.annotations.tied.as_ref().map(|it| it.gather)
    }

    /// Keeps only what crosses into each stretch; the rest is computed again on the way back.
    fn forward(
        &self,
        batches: &[Vec<Tensor>],
        stretches: &[Range<usize>],
        monitor: &mut dyn Monitor,
    ) -> Result<Vec<Backward<'g>>, Error> {
        let sweep = &self.sweep;
        let graph = sweep.graph;
        let start = |(seed, values)| Backward {
            checkpoints: vec![values],
            gradients: Gradients::new(graph, Precision::Estimate, self.tied_gather()),
            random: ChaCha8Rng::seed_from_u64(seed),
            gathered: None,
        };
        let mut streams: Vec<Backward> = (0..).zip(sweep.start(batches)?).map(start).collect();
        for (index, stretch) in stretches[..stretches.len() - 1].iter().enumerate() {
            let mut constants = Values::new();
            sweep.load_constants(stretch, &mut constants)?;
            sweep.for_each(stretch, &mut streams, |stream| {
                let mut values = stream.checkpoints[index].clone();
                sweep.run(stretch, &constants, &mut values, &mut |_, _| Ok(()))?;
                stream.checkpoints.push(values);
                Ok(())
            })?;
            monitor.progress(0.25 * stretch.end as f64 / graph.len() as f64);
        }
        Ok(streams)
    }

    /// Takes every batch back through `stretch`.
    fn probes(
        &self,
        stretch: &Range<usize>,
        streams: &mut [Backward],
    ) -> Result<Vec<(NodeId, Probe)>, Error> {
        let mut constants = Values::new();
        self.sweep.load_constants(stretch, &mut constants)?;
        let back = |stream: &mut Backward| self.backward(stretch, &constants, stream);
        let mut readings: HashMap<NodeId, Vec<Reading>> = HashMap::new();
        for (id, reading) in (self.sweep.for_each(stretch, streams, back)?.into_iter()).flatten() {
            readings.entry(id).or_default().push(reading);
        }
        let probe = |(id, readings): (NodeId, Vec<Reading>)| {
            let weight = &constants[&self.sweep.graph[id].inputs[1]];
            (id, Probe::new(&readings, weight))
        };
        let mut probes: Vec<_> = readings.into_par_iter().map(probe).collect();
        probes.sort_by_key(|(id, _)| *id);
        Ok(probes)
    }

    fn backward(
        &self,
        stretch: &Range<usize>,
        constants: &Values,
        stream: &mut Backward,
    ) -> Result<Vec<(NodeId, Reading)>, Error> {
        let sweep = &self.sweep;
        let graph = sweep.graph;
        let mut values = stream.checkpoints.pop().expect("one for each stretch");
        let mut tape = values.clone();
        tape.extend(constants.clone());
        sweep.run(stretch, constants, &mut values, &mut |id, value| {
            tape.insert(id, value.clone());
            Ok(())
        })?;
        let mut readings = Vec::new();
        for (id, node) in sweep.nodes(stretch).rev() {
            for (_, measure) in self.measures.iter().filter(|(measured, _)| *measured == id) {
                let mut gradient = measure.sample_gradient(&tape[&id], &mut stream.random);
                // Each measure is a mean over its own rows.
                let factor = (self.rows as f32 / row_count(&node.ty) as f32).sqrt();
                if factor != 1.0 {
                    gradient.iter_mut().for_each(|it| *it *= factor);
                }
                stream.gradients.add(id, gradient);
            }
            let Some(gradient) = stream.gradients.take(id) else {
                continue;
            };
            if self.is_open(id) {
                let shape = &graph[node.inputs[1]].ty.shape;
                // The channels of a wide projection are gated apart, and hardly coupled.
                let is_guided = self.wants_guides
                    && 2 * shape[0] <= 3 * shape[1]
                    && !self.annotations.is_tied_piece(id);
                let (inputs, gradient) = (
                    tape[&node.inputs[0]].to_real(),
                    rows_of(&gradient, shape[0]),
                );
                readings.push((id, Reading::new(&inputs, gradient, is_guided)));
            } else if Some(id) == self.tied_gather() {
                stream.gathered = Some((tape[&node.inputs[1]].to_real().into_owned(), gradient));
                continue;
            }
            stream.gradients.propagate(id, gradient, &tape)?;
            tape.remove(&id);
        }
        Ok(readings)
    }

    /// The Hessian that a tied table's gather adds to its weights', in parts of that. The first
    /// piece holds the common rows. Only the others count for its size, as they get few bits.
    fn embedding_hessian(
        &self,
        streams: &[Backward],
        probes: &[(NodeId, Probe)],
    ) -> Option<Array2<f32>> {
        let graph = self.sweep.graph;
        let tied = self.annotations.tied.as_ref()?;
        let rare = &probes.iter().filter(|it| it.0 != tied.pieces[0]);
        let of_weights: f32 = rare.clone().map(|(_, probe)| probe.inputs.trace()).sum();
        let common = &graph[graph[tied.pieces[0]].inputs[1]].ty.shape;
        let mut gram = Array2::zeros((common[1], common[1]));
        let mut of_gather = 0.0;
        for (tokens, gradient) in streams.iter().flat_map(|it| &it.gathered) {
            let mut rows = rows_of(gradient, common[1]).to_owned();
            for (mut row, &token) in rows.axis_iter_mut(Axis(0)).zip(tokens) {
                let squares = row.dot(&row).max(f32::MIN_POSITIVE);
                of_gather += if token as usize >= common[0] {
                    squares
                } else {
                    0.0
                };
                row /= squares.sqrt();
            }
            Precision::Estimate.gram_lower(gram.view_mut(), rows.view(), 1.0, Update::Accumulate);
        }
        // So few gradients show only the strongest directions.
        let mean = gram.diag().mean()?;
        gram.diag_mut().mapv_inplace(|entry| entry + mean / 2.0);
        let factor = of_gather / of_weights / gram.diag().sum();
        factor.is_finite().then(|| gram * factor)
    }
}
