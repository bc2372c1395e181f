//! The one forward and one backward pass that measure every weight.

use std::collections::HashMap;
use std::ops::Range;

use ndarray::{Array2, Axis};
use ptero_exir::linalg::{Precision, Update};
use ptero_exir::{Graph, NodeId, Op, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use super::budget::Weight;
use super::gradient::Gradients;
use super::probe::{Probe, Reading};
use super::{Guidance, Sensitivity};
use crate::annotate::{Annotations, annotate};
use crate::matrix::rows_of;
use crate::observer::extremes;
use crate::sweep::{Sweep, Values};
use crate::{Config, Error, Monitor, Rules, Solver};

/// One batch on its way back.
struct Backward<'g> {
    /// The values that enter each stretch that is still to come.
    checkpoints: Vec<Values>,
    gradients: Gradients<'g>,
    random: ChaCha8Rng,
    /// The tokens that a shared table looked up, and the gradients of their rows.
    looked_up: Option<(Vec<f32>, Vec<f32>)>,
}

struct Measurement<'g> {
    sweep: Sweep<'g>,
    annotations: Annotations,
    wants_guides: bool,
}

pub(super) fn measure(
    graph: &Graph,
    rules: &dyn Rules,
    config: &Config,
    batches: &[Vec<Tensor>],
    wants_guides: bool,
    monitor: &mut dyn Monitor,
) -> Result<Sensitivity, Error> {
    let job = Measurement {
        sweep: Sweep::new(graph, Precision::Estimate),
        annotations: annotate(graph, rules, config)?,
        wants_guides: wants_guides && config.solver != Solver::Nearest,
    };
    let (mut weights, mut guidance) = (Vec::new(), Guidance::default());
    if graph.outputs().is_empty() || !graph.nodes().any(|(id, _)| job.is_open(id)) {
        return Ok(Sensitivity { weights, guidance });
    }
    if batches.is_empty() {
        let node = graph[graph.outputs()[0]].name.clone();
        return Err(Error::NotCalibrated { node });
    }
    let stretches = job.sweep.narrow_stretches();
    let mut streams = job.forward(batches, &stretches, monitor)?;

    let steps = config.activations.max_code() as f32 / config.headroom;
    let noise = rules.sum_error(config.activations) / steps;
    let price = |(id, probe): (NodeId, Probe), further: Option<&Array2<f32>>| {
        let weight = graph[id].inputs[1];
        let formats = &job.annotations.formats[&weight];
        let priced = Weight {
            node: graph[id].name.clone(),
            count: graph[weight].ty.element_count(),
            candidates: probe.price(formats, noise, further.map(Array2::view)),
        };
        (id, priced)
    };
    let (mut priced, mut head) = (Vec::new(), Vec::new());
    for stretch in stretches.iter().rev() {
        let mut due = Vec::new();
        for (id, mut probe) in job.probes(stretch, &mut streams)? {
            if let Some(guide) = probe.guide.take() {
                let name = &graph[id].name;
                let kept = monitor.keep(&format!("{name}.guide"), guide.into_tensor()?)?;
                guidance.guides.insert(name.clone(), kept);
            }
            // The pass reaches the look-up last.
            match job.annotations.is_shared_head(id) {
                true => head.push((id, probe)),
                false => due.push((id, probe)),
            }
        }
        priced.par_extend(due.into_par_iter().map(|it| price(it, None)));
        monitor.progress(1.0 - 0.75 * stretch.start as f64 / graph.len() as f64);
    }
    guidance.look_up = job.look_up_curvature(&streams, &head);
    priced.par_extend((head.into_par_iter()).map(|it| price(it, guidance.look_up.as_ref())));
    priced.sort_by_key(|(id, _)| *id);
    weights.extend(priced.into_iter().map(|(_, weight)| weight));
    Ok(Sensitivity { weights, guidance })
}

impl<'g> Measurement<'g> {
    /// Whether the node is a `Linear` with a choice of formats.
    fn is_open(&self, id: NodeId) -> bool {
        let node = &self.sweep.graph[id];
        node.op == Op::Linear && self.annotations.formats[&node.inputs[1]].len() > 1
    }

    /// Keeps only what crosses into each stretch; the rest is computed again on the way back.
    fn forward(
        &self,
        batches: &[Vec<Tensor>],
        stretches: &[Range<usize>],
        monitor: &mut dyn Monitor,
    ) -> Result<Vec<Backward<'g>>, Error> {
        let (sweep, graph) = (&self.sweep, self.sweep.graph);
        let look_up = self.annotations.shared.as_ref().map(|it| it.look_up);
        let start = |(seed, values)| Backward {
            checkpoints: vec![values],
            gradients: Gradients::new(graph, Precision::Estimate, look_up),
            random: ChaCha8Rng::seed_from_u64(seed),
            looked_up: None,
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
        let (sweep, graph) = (&self.sweep, self.sweep.graph);
        let mut values = stream.checkpoints.pop().expect("one for each stretch");
        let mut tape = values.clone();
        tape.extend(constants.clone());
        sweep.run(stretch, constants, &mut values, &mut |id, value| {
            tape.insert(id, value.clone());
            Ok(())
        })?;
        let mut readings = Vec::new();
        for (id, node) in sweep.nodes(stretch).rev() {
            if id == graph.outputs()[0] {
                let gradient = label_gradient(&tape[&id], &mut stream.random);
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
                    && !self.annotations.is_shared_head(id);
                let (inputs, gradient) = (
                    tape[&node.inputs[0]].to_real(),
                    rows_of(&gradient, shape[0]),
                );
                readings.push((id, Reading::new(&inputs, gradient, is_guided)));
            } else if node.op == Op::Gather {
                stream.looked_up = Some((tape[&node.inputs[1]].to_real().into_owned(), gradient));
                continue;
            }
            stream.gradients.propagate(id, gradient, &tape)?;
            tape.remove(&id);
        }
        Ok(readings)
    }

    /// The curvature that the look-up adds to a shared head's, in parts of that. Only the rare
    /// tokens count for its size, as theirs are the rows that get few bits.
    fn look_up_curvature(
        &self,
        streams: &[Backward],
        head: &[(NodeId, Probe)],
    ) -> Option<Array2<f32>> {
        let (graph, shared) = (self.sweep.graph, self.annotations.shared.as_ref()?);
        let rare = &head.iter().filter(|it| it.0 != shared.pieces[0]);
        let of_head: f32 = rare.clone().map(|(_, probe)| probe.inputs.trace()).sum();
        let common = &graph[graph[shared.pieces[0]].inputs[1]].ty.shape;
        let (mut gram, mut of_look_up) = (Array2::zeros((common[1], common[1])), 0.0);
        for (tokens, gradient) in streams.iter().flat_map(|it| &it.looked_up) {
            let mut rows = rows_of(gradient, common[1]).to_owned();
            for (mut row, &token) in rows.axis_iter_mut(Axis(0)).zip(tokens) {
                let squares = row.dot(&row).max(f32::MIN_POSITIVE);
                of_look_up += if token as usize >= common[0] {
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
        let factor = of_look_up / of_head / gram.diag().sum();
        factor.is_finite().then(|| gram * factor)
    }
}

/// The gradient of the cross-entropy for one label drawn from each row's own distribution.
fn label_gradient(logits: &Tensor, random: &mut impl Rng) -> Vec<f32> {
    let mut gradient = logits.to_real().into_owned();
    let classes = logits.shape().last().map_or(1, |&classes| classes.max(1));
    let draws: Vec<f32> = gradient.chunks(classes).map(|_| random.random()).collect();
    (gradient.par_chunks_exact_mut(classes).zip(draws)).for_each(|(row, mut left)| {
        let (_, peak) = extremes(row, (row[0], row[0]));
        // Vanishing probabilities become zero, since denormal numbers slow the products after this.
        for x in row.iter_mut() {
            *x = if *x - peak < -20.0 {
                0.0
            } else {
                (*x - peak).exp()
            };
        }
        let total = ndarray::aview1(row).sum();
        row.iter_mut().for_each(|x| *x /= total);
        let label = row.iter().position(|probability| {
            left -= probability;
            left < 0.0
        });
        row[label.unwrap_or(row.len() - 1)] -= 1.0;
    });
    gradient
}
