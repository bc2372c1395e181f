//! Runs many batches through a graph stretch by stretch, so that only the weights of one stretch
//! and the values that cross its ends are in memory.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use ptero_exir::{Constant, Graph, NodeId, Op, Tensor, evaluate_with};
use ptero_linalg::Precision;

use rayon::prelude::*;

use crate::Error;
use crate::matrix::vectorized;

/// A table of this size is loaded with no other.
const LARGE_TABLE_BYTES: u64 = 1 << 26;
/// Weights of this size end a stretch even where much crosses.
const MOST_NARROW_BYTES: u64 = 1 << 29;

/// The values of one batch that later nodes still need, or the constants of one stretch.
pub(crate) type Values = HashMap<NodeId, Arc<Tensor>>;

/// Sees each computed value.
pub(crate) type Watch<'a> = dyn FnMut(NodeId, &Arc<Tensor>) -> Result<(), Error> + 'a;

pub(crate) struct Sweep<'g> {
    pub graph: &'g Graph,
    /// For each node, the position of its last reader, or its own if it has none.
    last_use: Vec<usize>,
    precision: Precision,
}

impl<'g> Sweep<'g> {
    pub fn new(graph: &'g Graph, precision: Precision) -> Self {
        let mut last_use: Vec<usize> = (0..graph.len()).collect();
        for (id, node) in graph.nodes() {
            node.inputs
                .iter()
                .for_each(|input| last_use[input.index()] = id.index());
        }
        Self {
            graph,
            last_use,
            precision,
        }
    }

    /// Binds each batch to the graph's inputs.
    pub fn start(&self, batches: &[Vec<Tensor>]) -> Result<Vec<Values>, Error> {
        let types = || self.graph.inputs().iter().map(|&id| &self.graph[id].ty);
        let bind = |batch: &Vec<Tensor>| {
            if !batch.iter().map(Tensor::ty).eq(types()) {
                let expected = types()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(", ");
                return Err(Error::BadBatch { expected });
            }
            Ok(self
                .graph
                .inputs()
                .iter()
                .copied()
                .zip(batch.iter().cloned().map(Arc::new))
                .collect())
        };
        batches.iter().map(bind).collect()
    }

    /// The nodes at these positions.
    pub fn nodes(
        &self,
        stretch: &Range<usize>,
    ) -> impl DoubleEndedIterator<Item = (NodeId, &'g ptero_exir::Node)> + use<'g> {
        self.graph.nodes().skip(stretch.start).take(stretch.len())
    }

    /// Cuts the graph before each `Linear` whose input no earlier `Linear` has read, and before each
    /// gather from a large table.
    pub fn stretches(&self) -> Vec<Range<usize>> {
        let mut seen = std::collections::HashSet::new();
        let is_large = |table: NodeId| self.graph[table].ty.byte_size() >= LARGE_TABLE_BYTES;
        let cuts = self.graph.nodes().filter(|(_, node)| {
            node.op == Op::Linear && seen.insert(node.inputs[0])
                || node.op == Op::Gather && is_large(node.inputs[0])
        });
        self.cut_at(cuts.map(|(id, _)| id.index()))
    }

    /// Cuts the graph between its weights where few bytes cross: for a transformer, where only the
    /// residual stream does.
    pub fn narrow_stretches(&self) -> Vec<Range<usize>> {
        let mut change = vec![0_i128; self.graph.len() + 1];
        for (id, node) in self
            .graph
            .nodes()
            .filter(|(_, node)| node.constant().is_none())
        {
            change[id.index() + 1] += i128::from(node.ty.byte_size());
            change[self.last_use[id.index()] + 1] -= i128::from(node.ty.byte_size());
        }
        let crossing: Vec<i128> = change
            .iter()
            .scan(0, |sum, change| {
                *sum += change;
                Some(*sum)
            })
            .collect();
        let stretches = self.stretches();
        let narrowest = |stretch: &Range<usize>| {
            (stretch.start + 1..=stretch.end).min_by_key(|&position| crossing[position])
        };
        let cuts: Vec<usize> = stretches[1.min(stretches.len() - 1)..stretches.len() - 1]
            .iter()
            .filter_map(narrowest)
            .collect();
        let mut sizes: Vec<i128> = cuts.iter().map(|&cut| crossing[cut]).collect();
        sizes.sort_unstable();
        let limit = sizes.get(sizes.len() / 3).copied().unwrap_or(0);
        let mut kept = Vec::new();
        for cut in cuts {
            let nodes = self.nodes(&(kept.last().copied().unwrap_or(0)..cut));
            let constants = nodes.filter_map(|(_, node)| node.constant());
            let bytes: u64 = constants.map(|it| it.ty().byte_size()).sum();
            if crossing[cut] <= limit || bytes > MOST_NARROW_BYTES {
                kept.push(cut);
            }
        }
        self.cut_at(kept.into_iter())
    }

    fn cut_at(&self, cuts: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let bounds: Vec<usize> = [0]
            .into_iter()
            .chain(cuts)
            .chain([self.graph.len()])
            .collect();
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    /// Adds to `constants` those that `stretch` reads and that are not there yet.
    pub fn load_constants(
        &self,
        stretch: &Range<usize>,
        constants: &mut Values,
    ) -> Result<(), Error> {
        let inputs = self.nodes(stretch).flat_map(|(_, node)| &node.inputs);
        let missing: HashMap<_, _> = (inputs.filter(|id| !constants.contains_key(id)))
            .filter_map(|&id| Some((id, self.graph[id].constant()?)))
            .collect();
        let load = |(id, constant): (NodeId, &Constant)| Ok((id, constant.load()?));
        let loaded: Result<Vec<_>, Error> = missing.into_par_iter().map(load).collect();
        constants.extend(loaded?);
        Ok(())
    }

    /// Calls `work` on each batch, on as many at once as the values of `stretch` leave room for.
    pub fn for_each<B: Send, T: Send>(
        &self,
        stretch: &Range<usize>,
        batches: &mut [B],
        work: impl Fn(&mut B) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        const ROOM_BYTES: u64 = 1 << 28;
        let computed = self
            .nodes(stretch)
            .filter(|(_, it)| it.constant().is_none());
        let largest = computed.map(|(_, node)| node.ty.byte_size()).max();
        let at_once = (ROOM_BYTES / largest.unwrap_or(0).max(1)).clamp(1, 1 << 16) as usize;
        let mut results = Vec::new();
        for group in batches.chunks_mut(at_once) {
            let outcomes: Vec<_> = group.par_iter_mut().map(&work).collect();
            for outcome in outcomes {
                results.push(outcome?);
            }
        }
        Ok(results)
    }

    /// Takes one batch through `stretch`, dropping each value after its last use.
    pub fn run(
        &self,
        stretch: &Range<usize>,
        constants: &Values,
        values: &mut Values,
        watch: &mut Watch,
    ) -> Result<(), Error> {
        for (id, node) in self
            .nodes(stretch)
            .filter(|(_, node)| node.constant().is_none())
        {
            if node.op != Op::Input {
                let mut spent = self.take_spent(id, values);
                let operand = |input| match spent.take() {
                    Some(first) => Cow::Owned(first),
                    None => {
                        Cow::Borrowed(&**values.get(input).unwrap_or_else(|| &constants[input]))
                    }
                };
                // Attention's products are too shallow to gain much from integers.
                let precision = match node.op == Op::Linear {
                    true => self.precision,
                    false => Precision::Full,
                };
                let operands = node.inputs.iter().map(operand).collect();
                let output = evaluate_with(node, operands, precision)?;
                values.insert(id, Arc::new(output));
            }
            watch(id, &values[&id])?;
            for used in node
                .inputs
                .iter()
                .chain([&id])
                .filter(|used| self.last_use[used.index()] == id.index())
            {
                values.remove(used);
            }
        }
        Ok(())
    }

    /// The first operand of `id`, if nothing else needs it, so that its memory serves again.
    fn take_spent(&self, id: NodeId, values: &mut Values) -> Option<Tensor> {
        let (first, rest) = self.graph[id].inputs.split_first()?;
        let is_spent = self.last_use[first.index()] == id.index()
            && !rest.contains(first)
            && Arc::strong_count(values.get(first)?) == 1;
        is_spent
            .then(|| values.remove(first))
            .flatten()
            .map(Arc::unwrap_or_clone)
    }

    /// Takes every batch through the `nodes`, one stretch at a time.
    pub fn run_all(
        &self,
        nodes: &Range<usize>,
        batches: &mut [Values],
        watch: &mut Watch,
    ) -> Result<(), Error> {
        for stretch in self.stretches() {
            let part = stretch.start.max(nodes.start)..stretch.end.min(nodes.end);
            let mut constants = Values::new();
            self.load_constants(&part, &mut constants)?;
            for values in batches.iter_mut() {
                self.run(&part, &constants, values, watch)?;
            }
        }
        Ok(())
    }
}

/// Fails if a value holds infinity or NaN.
pub(crate) fn check_finite(name: &str, values: &[f32]) -> Result<(), Error> {
    if vectorized(
        #[inline(always)]
        || (values.iter()).fold(true, |all, value| all & value.is_finite()),
    ) {
        return Ok(());
    }
    Err(Error::NotFinite {
        node: name.to_owned(),
    })
}
