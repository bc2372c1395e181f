//! The inner loops: scale search and rounding with error feedback, for one tile of output channels.
//!
//! A tile is held transposed, one [`Lanes`] for each input channel, so every loop runs across
//! output channels and vectorizes.

use std::array::from_fn;
use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, s};
use ptero_exir::WeightFormat;

use super::Curvature;
use crate::matrix::add_product;

/// Output channels in a tile.
pub(super) const LANES: usize = 64;
type Lanes = [f32; LANES];

/// Columns that receive feedback in one matrix product. A multiple of every block size.
const PANEL: usize = 128;
const LARGEST_MULTIPLIER: f32 = 16.0;
/// The share of a channel's largest weight that its largest multiplier covers.
const BLOCK_CLIPPING: f32 = 0.95;
/// The multipliers tried for a block, relative to the one that just avoids clipping.
const MULTIPLIER_TRIALS: [f32; 5] = [0.0, -1.0, -2.0, -3.0, 1.0];

/// The result for a tile, by output channel, in the weight's own column order.
pub(super) struct Rounded {
    pub codes: Vec<i16>,
    pub scales: Vec<f32>,
    pub multipliers: Vec<u8>,
    pub losses: Vec<f32>,
}

struct Tile<'a> {
    curvature: &'a Curvature,
    code_range: (f32, f32),
    weights: Vec<Lanes>,
    /// For each column, the errors of the columns already rounded, weighted by the factor.
    feedback: Vec<Lanes>,
    codes: Vec<Lanes>,
    errors: Vec<Lanes>,
}

pub(super) fn round(rows: ArrayView2<f32>, curvature: &Curvature, format: WeightFormat) -> Rounded {
    struct Work<'a, 'b>(ArrayView2<'a, f32>, &'b Curvature, WeightFormat);
    impl pulp::WithSimd for Work<'_, '_> {
        type Output = Rounded;

        // Inlined into a function that has the CPU's vector features switched on.
        #[inline(always)]
        fn with_simd<S: pulp::Simd>(self, _: S) -> Rounded {
            round_tile(self.0, self.1, self.2)
        }
    }
    pulp::Arch::new().dispatch(Work(rows, curvature, format))
}

#[inline(always)]
fn round_tile(rows: ArrayView2<f32>, curvature: &Curvature, format: WeightFormat) -> Rounded {
    let (channels, columns) = rows.dim();
    let mut tile = Tile::new(rows, curvature, format);
    let (block, scales) = match format {
        WeightFormat::PerChannel { bits: 4 } => (16, tile.clipping_steps()),
        WeightFormat::PerChannel { .. } => (16, tile.covering_steps(&tile.weights)),
        WeightFormat::Block { size } => {
            let shrink = BLOCK_CLIPPING / LARGEST_MULTIPLIER;
            (
                size,
                tile.covering_steps(&tile.weights).map(|step| step * shrink),
            )
        }
    };
    let has_multipliers = matches!(format, WeightFormat::Block { .. });
    let blocks_per_row = if has_multipliers { columns / block } else { 0 };
    let mut multipliers = vec![0; channels * blocks_per_row];
    let mut losses = [0.0; LANES];
    for panel in pieces(0..columns, PANEL.next_multiple_of(block)) {
        tile.gather_feedback(panel.clone(), panel.end..columns);
        for run in pieces(panel.clone(), block) {
            tile.gather_feedback(run.clone(), run.end..panel.end);
            let mut steps = scales;
            if has_multipliers {
                let chosen = tile.best_multipliers(run.clone(), &scales);
                for lane in 0..channels {
                    multipliers[lane * blocks_per_row + curvature.order[run.start] / block] =
                        chosen[lane] as u8;
                }
                steps = from_fn(|lane| chosen[lane] * scales[lane]);
            }
            let loss = tile.round_run(run, &steps);
            losses = from_fn(|lane| losses[lane] + loss[lane]);
        }
    }
    let mut codes = vec![0; channels * columns];
    for (&column, lanes) in curvature.order.iter().zip(&tile.codes) {
        for (lane, &code) in lanes[..channels].iter().enumerate() {
            codes[lane * columns + column] = code as i16;
        }
    }
    Rounded {
        codes,
        scales: scales[..channels].to_vec(),
        multipliers,
        losses: losses[..channels].to_vec(),
    }
}

/// `range` in pieces of `size`, last piece first.
fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range
        .clone()
        .step_by(size)
        .rev()
        .map(move |start| start..range.end.min(start + size))
}

#[inline(always)]
fn nearest(value: f32, (lowest, highest): (f32, f32)) -> f32 {
    // Adding and removing 1.5 * 2^23 rounds to an integer, also on CPUs with no instruction for it.
    const SHIFT: f32 = 12_582_912.0;
    let above = if value > lowest { value } else { lowest };
    let within = if above < highest { above } else { highest };
    (within + SHIFT) - SHIFT
}

impl<'a> Tile<'a> {
    #[inline(always)]
    fn new(rows: ArrayView2<f32>, curvature: &'a Curvature, format: WeightFormat) -> Self {
        let blank = vec![[0.0; LANES]; rows.ncols()];
        let mut weights = blank.clone();
        for (lanes, &column) in weights.iter_mut().zip(&curvature.order) {
            lanes
                .iter_mut()
                .zip(rows.column(column))
                .for_each(|(lane, &weight)| *lane = weight);
        }
        let (lowest, highest) = format.code_range();
        let code_range = (lowest as f32, highest as f32);
        Self {
            curvature,
            code_range,
            weights,
            feedback: blank.clone(),
            codes: blank.clone(),
            errors: blank,
        }
    }

    /// The smallest steps that clip none of `columns` by more than rounding would move them.
    #[inline(always)]
    fn covering_steps(&self, columns: &[Lanes]) -> Lanes {
        let (down, up) = (
            1.0 / (self.code_range.0 - 0.25),
            1.0 / (self.code_range.1 + 0.25),
        );
        // A channel of zeros still needs a scale that backends can compute with.
        let mut steps = [1e-8; LANES];
        for column in columns {
            for lane in 0..LANES {
                let needed = column[lane] * if column[lane] < 0.0 { down } else { up };
                steps[lane] = if needed > steps[lane] {
                    needed
                } else {
                    steps[lane]
                };
            }
        }
        steps
    }

    /// The steps that give the least error when outliers may be clipped.
    #[inline(always)]
    fn clipping_steps(&self) -> Lanes {
        let covering = self.covering_steps(&self.weights);
        let (mut best, mut least) = (covering, [f32::INFINITY; LANES]);
        for trial in 0..24 {
            let shrink = 0.95_f32.powi(trial);
            let steps = covering.map(|step| step * shrink);
            let inverse = steps.map(f32::recip);
            let mut loss = [0.0; LANES];
            for (position, column) in self.weights.iter().enumerate() {
                let pivot = self.curvature.pivot(position);
                for lane in 0..LANES {
                    let error = pivot
                        * (column[lane]
                            - nearest(column[lane] * inverse[lane], self.code_range) * steps[lane]);
                    loss[lane] += error * error;
                }
            }
            keep_better((&mut best, &mut least), (&steps, &loss));
        }
        // Feedback spreads the values that are rounded a little wider than the weights themselves.
        let spread = if self.curvature.factor.is_some() {
            1.03
        } else {
            1.0
        };
        best.map(|step| step * spread)
    }

    /// Tries several multipliers on a block, each with the feedback inside the block.
    #[inline(always)]
    fn best_multipliers(&mut self, run: Range<usize>, scales: &Lanes) -> Lanes {
        let covering = self.covering_steps(&self.weights[run.clone()]);
        let (mut best, mut least) = ([LARGEST_MULTIPLIER; LANES], [f32::INFINITY; LANES]);
        for offset in MULTIPLIER_TRIALS {
            let trial: Lanes = from_fn(|lane| {
                let covers = nearest(
                    covering[lane] / scales[lane] + 0.3,
                    (1.0, LARGEST_MULTIPLIER),
                );
                nearest(covers + offset, (1.0, LARGEST_MULTIPLIER))
            });
            let loss = self.round_run(run.clone(), &from_fn(|lane| trial[lane] * scales[lane]));
            keep_better((&mut best, &mut least), (&trial, &loss));
        }
        best
    }

    /// Rounds the columns of `run`, last to first, and returns the loss.
    #[inline(always)]
    fn round_run(&mut self, run: Range<usize>, steps: &Lanes) -> Lanes {
        let inverse = steps.map(f32::recip);
        let mut loss = [0.0; LANES];
        for position in run.clone().rev() {
            let mut feedback = self.feedback[position];
            if let Some(factor) = &self.curvature.factor {
                for done in position + 1..run.end {
                    let (coupling, errors) = (factor[[done, position]], &self.errors[done]);
                    for lane in 0..LANES {
                        feedback[lane] += coupling * errors[lane];
                    }
                }
            }
            let pivot = self.curvature.pivot(position);
            let softness = pivot.recip();
            let (weights, codes, errors) = (
                &self.weights[position],
                &mut self.codes[position],
                &mut self.errors[position],
            );
            for lane in 0..LANES {
                codes[lane] = nearest(
                    (weights[lane] + feedback[lane] * softness) * inverse[lane],
                    self.code_range,
                );
                errors[lane] = weights[lane] - codes[lane] * steps[lane];
                let left = errors[lane] * pivot + feedback[lane];
                loss[lane] += left * left;
            }
        }
        loss
    }

    /// Adds to the feedback of the columns `to` the errors of the finished columns `from`.
    fn gather_feedback(&mut self, to: Range<usize>, from: Range<usize>) {
        let (Some(factor), false) = (&self.curvature.factor, from.is_empty()) else {
            return;
        };
        let couplings = factor.slice(s![from.clone(), to.clone()]);
        add_product(
            ArrayViewMut2::from(&mut self.feedback[to]),
            couplings.t(),
            ArrayView2::from(&self.errors[from]),
        );
    }
}

#[inline(always)]
fn keep_better((best, least): (&mut Lanes, &mut Lanes), (trial, loss): (&Lanes, &Lanes)) {
    for lane in 0..LANES {
        if loss[lane] < least[lane] {
            (best[lane], least[lane]) = (trial[lane], loss[lane]);
        }
    }
}
