//! Mixed precision: measures what each format would cost each weight, and spends a budget of bits
//! where it buys most.
//!
//! To second order, an error `ΔW` raises the KL divergence of the output by `½ Σ (gᵀ ΔW x)²` over
//! rows, where `x` is the layer's input and `g` is the gradient at its output for labels drawn from
//! the model itself. One backward pass gives `g` for all layers.

mod budget;
mod gradient;

use std::collections::HashMap;

use ndarray::{Array1, ArrayView2, Axis, s};
use ptero_exir::linalg::Precision;
use ptero_exir::{Graph, NodeId, Op, Tensor, WeightFormat};
use rand::{Rng, SeedableRng};

use crate::annotate::annotate;
use crate::matrix::rows_of;
use crate::solver::{Hessian, solve};
use crate::sweep::{Sweep, Values};
use crate::{Config, Error, MinMaxObserver, Monitor, Observer, Override, Rules, Width};
use budget::{Candidate, Weight};
use gradient::Gradients;

/// The format picked for one weight.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The `Linear` node that reads the weight.
    pub node: String,
    /// The format.
    pub format: WeightFormat,
    /// The KL divergence that rounding this weight alone is expected to cause.
    pub expected_kl: f64,
}

impl From<&Choice> for Override {
    fn from(choice: &Choice) -> Self {
        Self::weights(&choice.node, choice.format)
    }
}

/// Picks among [`Config::weights`] for every `Linear` with more than one format open to it, so that
/// those weights take at most `bits` each on average, scales included. If nothing is that small,
/// each gets its smallest format. Add the choices to [`Config::overrides`].
///
/// The graph's first output must be logits along its last axis.
pub fn choose_formats(
    graph: &Graph,
    rules: &dyn Rules,
    config: &Config,
    bits: f64,
    batches: &[Vec<Tensor>],
    monitor: &mut dyn Monitor,
) -> Result<Vec<Choice>, Error> {
    let mut open = annotate(graph, rules, config)?.formats;
    open.retain(|_, formats| formats.len() > 1);
    let Some(&logits) = graph.outputs().first().filter(|_| !open.is_empty()) else {
        return Ok(Vec::new());
    };
    if batches.is_empty() {
        return Err(Error::NotCalibrated {
            node: graph[logits].name.clone(),
        });
    }
    let sweep = Sweep::new(graph, Precision::Estimate);
    let stretches = sweep.narrow_stretches();

    // Forward, keeping only what crosses into each stretch; the rest is computed again on the way back.
    let mut checkpoints = vec![sweep.start(batches)?];
    for stretch in &stretches[..stretches.len() - 1] {
        let mut streams = checkpoints[checkpoints.len() - 1].clone();
        sweep.run_all(stretch, &mut streams, &mut |_, _| Ok(()))?;
        checkpoints.push(streams);
        monitor.progress(0.25 * stretch.end as f64 / graph.len() as f64);
    }

    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let mut gradients: Vec<Gradients> = batches
        .iter()
        .map(|_| Gradients::new(graph, Precision::Estimate))
        .collect();
    let mut weights = Vec::new();
    for (stretch, streams) in stretches.iter().zip(checkpoints).rev() {
        let mut constants = Values::new();
        sweep.load_constants(stretch, &mut constants)?;
        let mut probes: HashMap<NodeId, Probe> = HashMap::new();
        for (mut values, gradients) in streams.into_iter().zip(&mut gradients) {
            let mut tape: Values = values
                .clone()
                .into_iter()
                .chain(constants.clone())
                .collect();
            sweep.run(stretch, &constants, &mut values, &mut |id, value| {
                tape.insert(id, value.clone());
                Ok(())
            })?;
            for (id, node) in sweep.nodes(stretch).rev() {
                if id == logits {
                    gradients.add(id, label_gradient(&tape[&id], &mut random));
                }
                let Some(gradient) = gradients.take(id) else {
                    continue;
                };
                if node.op == Op::Linear && open.contains_key(&node.inputs[1]) {
                    let shape = &graph[node.inputs[1]].ty.shape;
                    let probe = probes
                        .entry(id)
                        .or_insert_with(|| Probe::new(shape[0], shape[1]));
                    probe.add(
                        rows_of(&tape[&node.inputs[0]].to_real(), shape[1]),
                        rows_of(&gradient, shape[0]),
                    );
                }
                gradients.propagate(id, gradient, &tape)?;
            }
        }
        for (id, node) in sweep.nodes(stretch).rev() {
            if let Some(probe) = probes.remove(&id) {
                let weight = node.inputs[1];
                let steps = config.activations.max_code() as f32 / config.headroom;
                let noise = rules.sum_error(config.activations) / steps;
                let candidates = probe.price(&constants[&weight], &open[&weight], noise);
                weights.push(Weight {
                    node: node.name.clone(),
                    count: graph[weight].ty.element_count(),
                    candidates,
                });
            }
        }
        monitor.progress(1.0 - 0.75 * stretch.start as f64 / graph.len() as f64);
    }
    weights.reverse();
    Ok(budget::spend(&weights, bits))
}

/// The gradient of the cross-entropy for one label drawn from each row's own distribution.
fn label_gradient(logits: &Tensor, random: &mut impl Rng) -> Vec<f32> {
    let mut gradient = logits.to_real().into_owned();
    for row in gradient.chunks_exact_mut(logits.shape().last().map_or(1, |&classes| classes.max(1)))
    {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        // Vanishing probabilities become zero, since denormal numbers slow the products after this.
        row.iter_mut().for_each(|x| {
            *x = if *x - peak < -20.0 {
                0.0
            } else {
                (*x - peak).exp()
            }
        });
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|x| *x /= total);
        let mut left: f32 = random.random();
        let label = row.iter().position(|probability| {
            left -= probability;
            left < 0.0
        });
        row[label.unwrap_or(row.len() - 1)] -= 1.0;
    }
    gradient
}

/// The curvature of the divergence around one weight, as a product of an input and an output side.
struct Probe {
    inputs: Hessian,
    outputs: Array1<f32>,
    extremes: MinMaxObserver,
    rows: usize,
}

impl Probe {
    fn new(channels: usize, columns: usize) -> Self {
        Self {
            inputs: Hessian::new(columns),
            outputs: Array1::zeros(channels),
            extremes: MinMaxObserver::default(),
            rows: 0,
        }
    }

    fn add(&mut self, inputs: ArrayView2<f32>, gradient: ArrayView2<f32>) {
        let squares = gradient.mapv(|g| g * g);
        let row_sizes = squares
            .sum_axis(Axis(1))
            .mapv(f32::sqrt)
            .insert_axis(Axis(1));
        self.inputs.add((&inputs * &row_sizes).view());
        self.outputs += &squares.sum_axis(Axis(0));
        self.extremes.observe(inputs.as_slice().unwrap_or_default());
        self.rows += inputs.nrows();
    }

    /// Rounds a sample of the weight's rows in each format. `noise` is the backend's error in a
    /// sum, in units of the input's range times the weight's scale.
    fn price(self, weight: &Tensor, formats: &[WeightFormat], noise: f32) -> Vec<Candidate> {
        const SAMPLED_ROWS: usize = 128;
        let (real, columns) = (weight.to_real(), weight.shape()[1]);
        let stride = self.outputs.len().div_ceil(SAMPLED_ROWS).max(1);
        let (rows, shares) = (rows_of(&real, columns), self.outputs.slice(s![..;stride]));
        let curvature = self.inputs.factor();
        let (low, high) = self.extremes.range(Width::U16, false).unwrap_or_default();
        let noise = (noise * (high - low)).powi(2) * self.outputs.sum();
        let price = |&format: &WeightFormat| {
            let solved = solve(rows.slice(s![..;stride, ..]), None, &curvature, format);
            let each = solved.losses.iter().zip(solved.scales());
            let losses = Array1::from_iter(each.map(|(loss, scale)| loss + noise * scale * scale));
            let loss = if shares.sum() > 0.0 {
                losses.dot(&shares) / shares.sum()
            } else {
                0.0
            };
            Candidate {
                format,
                bits: format.bits_per_weight(columns),
                kl: 0.5 * f64::from(loss) / self.rows as f64,
            }
        };
        formats.iter().map(price).collect()
    }
}
