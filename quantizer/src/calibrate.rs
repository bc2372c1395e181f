//! One sweep through the graph that solves each weight and observes each value.
//!
//! Values are observed with the weights before them already quantized, as the device sees them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use ptero_exir::{BinaryOp, Element, Graph, NodeId, Op, Tensor, TensorType};
use ptero_linalg::Precision;
use rayon::prelude::*;

use crate::annotate::weight_of;
use crate::coarse_sums::ordinary_size;
use crate::matrix::rows_of;
use crate::solver::{FactoredHessian, Guide, solve};
use crate::statistics::Statistics;
use crate::sweep::{Sweep, Values, check_finite};
use crate::watchers::Extremes;
use crate::{Error, Monitor, Prepared, Solver};

/// A weight that is yet to be solved.
struct Job {
    /// The node that reads it.
    node: NodeId,
    weight: NodeId,
    source: Source,
}

/// Where a weight's statistics come from. Weights with the same source share them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    None,
    Input(NodeId),
    /// The input of a weight that is part of an embedding table too, and so must stay where it is.
    Tied(NodeId),
    /// The input, the residual stream that the output is added to, and their sum.
    Writer([NodeId; 3]),
}

impl Prepared {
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
        let graph = self.graph.clone();
        let sweep = Sweep::new(&graph, Precision::Estimate);
        let mut quantized = sweep.start(batches)?;
        let corrects = self.solver == Solver::Corrective && self.weights.is_empty();
        let mut float = if corrects {
            quantized.clone()
        } else {
            Vec::new()
        };
        let mut extremes: Vec<Extremes> = batches.iter().map(|_| Extremes::default()).collect();
        let mut of_constants = Extremes::default();
        let users = graph.users();
        let stretches = sweep.stretches();
        for (index, stretch) in stretches.iter().enumerate() {
            let mut constants = Values::new();
            sweep.load_constants(stretch, &mut constants)?;
            for (&id, value) in &constants {
                self.observe(id, value, &mut of_constants)?;
            }
            let jobs = self.jobs(&sweep, stretch, &users, &quantized[0], corrects, monitor);
            let is_last = index + 1 == stretches.len();
            let exact = advance_float(&sweep, stretch, &constants, &mut float, &jobs, is_last)?;
            self.solve_weights(&jobs, &constants, [&quantized, &exact], monitor)?;
            drop(exact);
            for weight in sweep.nodes(stretch).filter_map(|(_, node)| weight_of(node)) {
                constants.remove(&weight);
                let real = self.weights[&weight].load_real()?;
                let shape = self.graph[weight].ty.shape.clone();
                constants.insert(weight, Arc::new(Tensor::from_f32(shape, real)?));
            }
            let run = |(batch, (values, extremes)): &mut (usize, (&mut Values, &mut Extremes))| {
                let mut sizes = Vec::new();
                sweep.run(stretch, &constants, values, &mut |id, value| {
                    if *batch == 0 && self.may_need_offsets(id) {
                        sizes.push((id, ordinary_size(value)));
                    }
                    self.observe(id, value, extremes)
                })?;
                Ok(sizes)
            };
            let pairs = quantized.iter_mut().zip(&mut extremes);
            let mut pairs = Vec::from_iter(pairs.enumerate());
            let sizes = match self.observers.need_order() {
                true => pairs.iter_mut().map(run).collect::<Result<_, Error>>()?,
                false => sweep.for_each(stretch, &mut pairs, run)?,
            };
            self.output_sizes.extend(sizes.concat());
            monitor.progress((index + 1) as f64 / stretches.len() as f64);
        }
        let norms = self
            .graph
            .nodes()
            .filter(|(_, it)| matches!(it.op, Op::RmsNorm { .. }));
        let streams = norms.filter_map(|(_, it)| self.annotations.group_of[it.inputs[0].index()]);
        let streams = Vec::from_iter(streams);
        for alike in by_inputs_in_use(batches, extremes) {
            self.observers.admit(&alike, &streams);
        }
        self.observers.admit(&[of_constants], &[]);
        Ok(())
    }

    /// An output keeps its name, and so gets no node after it.
    fn may_need_offsets(&self, id: NodeId) -> bool {
        self.annotations.has_coarse_sums
            && self.graph[id].op == Op::Linear
            && !self.graph.outputs().contains(&id)
    }

    fn observe(&self, id: NodeId, value: &Tensor, pending: &mut Extremes) -> Result<(), Error> {
        let node = &self.graph[id];
        match self.annotations.group_of[id.index()] {
            Some(_) if node.op.moves_data() || self.annotations.is_tied_table(id) => Ok(()),
            Some(group) => self
                .observers
                .observe(group, &node.name, &value.to_real(), pending),
            None => Ok(()),
        }
    }

    /// The weights of `stretch` that neither an earlier call nor `monitor` has. `known` are the
    /// values that enter it.
    fn jobs(
        &mut self,
        sweep: &Sweep,
        stretch: &Range<usize>,
        users: &[Vec<NodeId>],
        known: &Values,
        corrects: bool,
        monitor: &mut dyn Monitor,
    ) -> Vec<Job> {
        let graph = sweep.graph;
        let mut jobs = Vec::<Job>::new();
        for (id, node) in sweep.nodes(stretch) {
            let is_new = |weight: &NodeId| {
                !self.weights.contains_key(weight) && jobs.iter().all(|it| it.weight != *weight)
            };
            let Some(weight) = weight_of(node).filter(is_new) else {
                continue;
            };
            let format = self.annotations.formats[&weight][0];
            let ty = TensorType::new(Element::Weight(format), graph[weight].ty.shape.clone());
            if let Some(solved) = monitor.recall(&graph[weight].name, &ty) {
                self.weights.insert(weight, solved);
                continue;
            }
            let input = node.inputs[0];
            let addition = addition_after(graph, users, id).filter(|[residual, sum]| {
                corrects && known.contains_key(residual) && stretch.contains(&sum.index())
            });
            let has_statistics = node.op == Op::Linear
                && self.solver != Solver::Nearest
                && known.contains_key(&input);
            let source = match addition {
                _ if !has_statistics => Source::None,
                _ if self.annotations.is_tied_piece(id) => Source::Tied(input),
                Some([residual, sum]) => Source::Writer([input, residual, sum]),
                None => Source::Input(input),
            };
            jobs.push(Job {
                node: id,
                weight,
                source,
            });
        }
        jobs
    }

    fn solve_weights(
        &mut self,
        jobs: &[Job],
        constants: &Values,
        streams: [&[Values]; 2],
        monitor: &mut dyn Monitor,
    ) -> Result<(), Error> {
        let graph = self.graph.clone();
        let mut statistics = HashMap::new();
        for job in jobs {
            let entry = statistics.entry(job.source);
            entry.or_insert_with(|| self.statistics(job, streams));
        }
        let solve = |job: &Job| {
            let (real, node) = (constants[&job.weight].to_real(), &graph[job.weight]);
            check_finite(&node.name, &real)?;
            let original = rows_of(&real, real.len() / node.ty.shape[0].max(1));
            let format = self.annotations.formats[&job.weight][0];
            let solved = match &statistics[&job.source] {
                Some(known) => {
                    let guide = self.guidance.guides.get(&job.node);
                    let guide = guide.map(Guide::load).transpose()?;
                    let target = |rows| known.target(original, rows);
                    solve(original.dim(), &target, &known.hessian, guide, format)
                }
                None => {
                    let target = |rows| original.slice(ndarray::s![rows, ..]).to_owned();
                    let uniform = FactoredHessian::uniform(original.ncols());
                    solve(original.dim(), &target, &uniform, None, format)
                }
            };
            Ok(solved.into_tensor(&node.ty.shape)?)
        };
        let solved: Result<Vec<Tensor>, Error> = jobs.par_iter().map(solve).collect();
        for (job, tensor) in jobs.iter().zip(solved?) {
            let kept = monitor.keep(&graph[job.weight].name, tensor)?;
            self.weights.insert(job.weight, kept);
        }
        Ok(())
    }

    fn statistics(&self, job: &Job, streams: [&[Values]; 2]) -> Option<Statistics> {
        let shape = &self.graph[job.weight].ty.shape;
        match job.source {
            Source::None => None,
            Source::Input(input) => Some(Statistics::of_readers(streams, input, shape[1], None)),
            Source::Tied(input) => {
                let embedding = self.guidance.embedding.as_ref().map(|it| it.view());
                let alone = [streams[0], &[]];
                Some(Statistics::of_readers(alone, input, shape[1], embedding))
            }
            Source::Writer(ids) => Some(Statistics::of_writer(streams, ids, (shape[0], shape[1]))),
        }
    }
}

/// Groups the batches by which of their inputs are all zeros. One that uses a further input, such as
/// a picture's rows, may have far larger values than the others without being astray.
fn by_inputs_in_use(batches: &[Vec<Tensor>], extremes: Vec<Extremes>) -> Vec<Vec<Extremes>> {
    let is_used = |input: &Tensor| input.to_real().iter().any(|&value| value != 0.0);
    let mut groups: BTreeMap<Vec<bool>, Vec<Extremes>> = BTreeMap::new();
    for (batch, own) in batches.iter().zip(extremes) {
        let used = batch.iter().map(is_used).collect();
        groups.entry(used).or_default().push(own);
    }
    groups.into_values().collect()
}

/// Takes the `float` stream through `stretch`, and returns those of its values that `jobs` need.
fn advance_float(
    sweep: &Sweep,
    stretch: &Range<usize>,
    constants: &Values,
    float: &mut [Values],
    jobs: &[Job],
    is_last: bool,
) -> Result<Vec<Values>, Error> {
    let is_sum = |job: &Job, id| matches!(job.source, Source::Writer([.., sum]) if sum == id);
    let has_writer = jobs.iter().any(|it| matches!(it.source, Source::Writer(_)));
    sweep.for_each(stretch, float, |values| {
        let mut needed = values.clone();
        needed.retain(|&id, _| jobs.iter().any(|it| it.source == Source::Input(id)));
        if has_writer || !is_last {
            sweep.run(stretch, constants, values, &mut |id, value| {
                if jobs.iter().any(|job| is_sum(job, id)) {
                    needed.insert(id, value.clone());
                }
                Ok(())
            })?;
        }
        Ok(needed)
    })
}

/// The value that the output of `linear` is added to, and the sum, if that is its only use.
fn addition_after(graph: &Graph, users: &[Vec<NodeId>], linear: NodeId) -> Option<[NodeId; 2]> {
    let &[sum] = users[linear.index()].as_slice() else {
        return None;
    };
    let other = *graph[sum].inputs.iter().find(|&&input| input != linear)?;
    (graph[sum].op == Op::Binary(BinaryOp::Add) && graph[other].ty == graph[linear].ty)
        .then_some([other, sum])
}
