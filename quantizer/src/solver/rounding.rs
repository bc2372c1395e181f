//! The inner loops: scale search and rounding with error feedback, for one tile of output channels.
//!
//! A tile is held transposed, one [`Lanes`] for each input channel, so every loop runs across
//! output channels and vectorizes.

use std::array::from_fn;
use std::ops::Range;

use ndarray::{ArrayView2, ArrayViewMut2, s};
use ptero_exir::{Lattice, WeightFormat};

use super::FactoredHessian;
use crate::matrix::{add_product, vectorized};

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
const COARSE_STEP: f32 = Lattice::COARSE_STEP as f32;
/// The range of a lattice's coarse codes, and of its shifts.
const NIBBLE: (f32, f32) = (-8.0, 7.0);
const LARGEST_GROUP: usize = 8;

/// The result for an output channel, in the weight's own column order.
pub(super) struct Rounded {
    pub codes: Vec<i16>,
    pub scale: f32,
    pub multipliers: Vec<u8>,
    pub loss: f32,
}

pub(super) struct Tile<'a> {
    hessian: &'a FactoredHessian,
    channels: usize,
    code_range: (f32, f32),
    lattice: Option<Lattice>,
    /// The columns that share a multiplier, or without multipliers, that are rounded in one go.
    block: usize,
    scales: Lanes,
    /// By block, in the weight's own order. Empty if the format has none.
    multipliers: Vec<Lanes>,
    weights: Vec<Lanes>,
    /// For each column, the errors of the columns already rounded, weighted by the factor.
    feedback: Vec<Lanes>,
    codes: Vec<Lanes>,
    errors: Vec<Lanes>,
    losses: Lanes,
}

impl<'a> Tile<'a> {
    /// Takes up to [`LANES`] rows, and chooses their scales.
    pub fn new(rows: ArrayView2<f32>, hessian: &'a FactoredHessian, format: WeightFormat) -> Self {
        let (channels, columns) = rows.dim();
        let blank = vec![[0.0; LANES]; columns];
        let mut weights = blank.clone();
        for (lanes, &column) in weights.iter_mut().zip(&hessian.order) {
            (lanes.iter_mut().zip(rows.column(column))).for_each(|(lane, &weight)| *lane = weight);
        }
        let (block, blocks) = match format {
            WeightFormat::PerChannel { .. } | WeightFormat::Lattice(_) => (16, 0),
            WeightFormat::Block { size } => (size, columns / size),
        };
        let (lowest, highest) = format.code_range();
        let mut tile = Self {
            hessian,
            channels,
            code_range: (lowest as f32, highest as f32),
            lattice: match format {
                WeightFormat::Lattice(lattice) => Some(lattice),
                WeightFormat::PerChannel { .. } | WeightFormat::Block { .. } => None,
            },
            block,
            scales: [0.0; LANES],
            multipliers: vec![[0.0; LANES]; blocks],
            weights,
            feedback: blank.clone(),
            codes: blank.clone(),
            errors: blank,
            losses: [0.0; LANES],
        };
        tile.scales = vectorized(
            #[inline(always)]
            || match format {
                WeightFormat::PerChannel { bits: 4 } => tile.clipping_steps(1.0),
                // Its points are as dense as those of a plain grid with this spacing.
                WeightFormat::Lattice(lattice) => {
                    tile.clipping_steps(COARSE_STEP.powf(1.0 - 1.0 / lattice.group() as f32))
                }
                WeightFormat::PerChannel { .. } => tile.covering_steps(&tile.weights),
                WeightFormat::Block { .. } => (tile.covering_steps(&tile.weights))
                    .map(|step| step * BLOCK_CLIPPING / LARGEST_MULTIPLIER),
            },
        );
        tile
    }

    /// The ranges of columns, in the order in which they must be rounded.
    pub fn panels(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..self.weights.len(), PANEL.next_multiple_of(self.block))
    }

    /// Moves the values of `panel`, by a row of `shift` for each column.
    pub fn shift(&mut self, panel: Range<usize>, shift: ArrayView2<f32>) {
        let weights = ArrayViewMut2::from(&mut self.weights[panel]);
        let mut used = weights.slice_move(s![.., ..self.channels]);
        used += &shift;
    }

    pub fn round_panel(&mut self, panel: Range<usize>) {
        self.gather_feedback(panel.clone(), panel.end..self.weights.len());
        for run in pieces(panel.clone(), self.block) {
            self.gather_feedback(run.clone(), run.end..panel.end);
            vectorized(
                #[inline(always)]
                || {
                    let mut steps = self.scales;
                    if !self.multipliers.is_empty() {
                        let chosen = self.best_multipliers(run.clone(), &steps);
                        self.multipliers[self.hessian.order[run.start] / self.block] = chosen;
                        steps = from_fn(|lane| chosen[lane] * steps[lane]);
                    }
                    let loss = match self.lattice {
                        Some(lattice) => self.round_to_lattice(run, lattice),
                        None => self.round_run(run, &steps),
                    };
                    self.losses = from_fn(|lane| self.losses[lane] + loss[lane]);
                },
            );
        }
    }

    /// What rounding took from the values of `panel`, in a row for each column.
    pub fn errors(&self, panel: Range<usize>) -> ArrayView2<'_, f32> {
        ArrayView2::from(&self.errors[panel]).slice_move(s![.., ..self.channels])
    }

    pub fn finish(self) -> Vec<Rounded> {
        let mut narrow = vec![[0; LANES]; self.codes.len()];
        for (&column, lanes) in self.hessian.order.iter().zip(&self.codes) {
            narrow[column] = lanes.map(|code| code as i16);
        }
        let row = |lane: usize| Rounded {
            codes: narrow.iter().map(|it| it[lane]).collect(),
            scale: self.scales[lane],
            multipliers: self.multipliers.iter().map(|it| it[lane] as u8).collect(),
            loss: self.losses[lane],
        };
        (0..self.channels).map(row).collect()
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
fn within(value: f32, (lowest, highest): (f32, f32)) -> f32 {
    let above = if value > lowest { value } else { lowest };
    if above < highest { above } else { highest }
}

#[inline(always)]
fn nearest(value: f32, range: (f32, f32)) -> f32 {
    // Adding and removing 1.5 * 2^23 rounds to an integer, also on CPUs with no instruction for it.
    const SHIFT: f32 = 12_582_912.0;
    (within(value, range) + SHIFT) - SHIFT
}

impl Tile<'_> {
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

    /// The steps that give the least error when outliers may be clipped, and codes are `spacing` apart.
    #[inline(always)]
    fn clipping_steps(&self, spacing: f32) -> Lanes {
        let covering = self.covering_steps(&self.weights).map(|it| it * spacing);
        let range = (
            self.code_range.0 / spacing,
            (self.code_range.1 + 1.0) / spacing - 1.0,
        );
        let (mut best, mut least) = (covering, [f32::INFINITY; LANES]);
        for trial in 0..24 {
            let shrink = 0.95_f32.powi(trial);
            let steps = covering.map(|step| step * shrink);
            let inverse = steps.map(f32::recip);
            let mut loss = [0.0; LANES];
            for (position, column) in self.weights.iter().enumerate() {
                let pivot = self.hessian.pivot(position);
                for lane in 0..LANES {
                    let error = pivot
                        * (column[lane]
                            - nearest(column[lane] * inverse[lane], range) * steps[lane]);
                    loss[lane] += error * error;
                }
            }
            keep_better((&mut best, &mut least), (&steps, &loss));
        }
        // Feedback spreads the values that are rounded a little wider than the weights themselves.
        let spread = if self.hessian.factor.is_some() {
            1.03
        } else {
            1.0
        };
        best.map(|step| step * spread / spacing)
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
        let (inverse, range) = (steps.map(f32::recip), self.code_range);
        let mut loss = [0.0; LANES];
        for position in run.clone().rev() {
            let feedback =
                self.with_errors(self.feedback[position], position, position + 1..run.end);
            let round = |_, code| nearest(code, range);
            self.round_column(position, &feedback, [steps, &inverse], &mut loss, round);
        }
        loss
    }

    /// Like [`round_run`](Self::round_run). Each group tries all of its shifts.
    #[inline(always)]
    fn round_to_lattice(&mut self, run: Range<usize>, lattice: Lattice) -> Lanes {
        let (steps, mut loss) = (self.scales, [0.0; LANES]);
        let steps = [&steps, &steps.map(f32::recip)];
        let mut outside = [[0.0; LANES]; LARGEST_GROUP];
        for group in pieces(run.clone(), lattice.group()) {
            for (feedback, position) in outside.iter_mut().zip(group.clone()) {
                *feedback = self.with_errors(self.feedback[position], position, group.end..run.end);
            }
            let (mut best, mut least) = ([0.0; LANES], [f32::INFINITY; LANES]);
            for shift in NIBBLE.0 as i8..=NIBBLE.1 as i8 {
                let trial = [shift.into(); LANES];
                let loss = self.round_group(group.clone(), lattice, &outside, steps, &trial);
                keep_better((&mut best, &mut least), (&trial, &loss));
            }
            let own = self.round_group(group, lattice, &outside, steps, &best);
            loss = from_fn(|lane| loss[lane] + own[lane]);
        }
        loss
    }

    /// Rounds a group with these `shifts`. `outside` is its feedback from the columns before it.
    #[inline(always)]
    fn round_group(
        &mut self,
        group: Range<usize>,
        lattice: Lattice,
        outside: &[Lanes],
        steps: [&Lanes; 2],
        shifts: &Lanes,
    ) -> Lanes {
        // The point nearest to a value in this range still fits a byte.
        const REACH: (f32, f32) = (-120.4, 119.4);
        let mut loss = [0.0; LANES];
        for (position, &outside) in group.clone().zip(outside).rev() {
            let feedback = self.with_errors(outside, position, position + 1..group.end);
            let factor = f32::from(lattice.generator()[self.hessian.order[position] % group.len()]);
            let round = |lane: usize, code| {
                let offset = factor * shifts[lane];
                let coarse = nearest((within(code, REACH) - offset) / COARSE_STEP, NIBBLE);
                coarse * COARSE_STEP + offset
            };
            self.round_column(position, &feedback, steps, &mut loss, round);
        }
        loss
    }

    /// The `feedback` of the column at `position`, with that of the columns `done`.
    #[inline(always)]
    fn with_errors(&self, mut feedback: Lanes, position: usize, done: Range<usize>) -> Lanes {
        if let Some(factor) = &self.hessian.factor {
            for done in done {
                let (coupling, errors) = (factor[[done, position]], &self.errors[done]);
                for lane in 0..LANES {
                    feedback[lane] += coupling * errors[lane];
                }
            }
        }
        feedback
    }

    /// `round` gives a lane's code, from the one that it would best have.
    #[inline(always)]
    fn round_column(
        &mut self,
        position: usize,
        feedback: &Lanes,
        [steps, inverse]: [&Lanes; 2],
        loss: &mut Lanes,
        round: impl Fn(usize, f32) -> f32,
    ) {
        let pivot = self.hessian.pivot(position);
        let (softness, weights) = (pivot.recip(), &self.weights[position]);
        let (mut codes, mut errors) = ([0.0; LANES], [0.0; LANES]);
        for lane in 0..LANES {
            let wanted = (weights[lane] + feedback[lane] * softness) * inverse[lane];
            codes[lane] = round(lane, wanted);
            errors[lane] = weights[lane] - codes[lane] * steps[lane];
            let left = errors[lane] * pivot + feedback[lane];
            loss[lane] += left * left;
        }
        (self.codes[position], self.errors[position]) = (codes, errors);
    }

    /// Adds to the feedback of the columns `to` the errors of the finished columns `from`.
    fn gather_feedback(&mut self, to: Range<usize>, from: Range<usize>) {
        let (Some(factor), false) = (&self.hessian.factor, from.is_empty()) else {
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
