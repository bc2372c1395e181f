//! Lets output channels take up each other's errors, as YAQA does.
//!
//! With `G = L Lᵀ` the Hessian of the measured loss at a layer's output, the error that counts
//! is `‖Lᵀ (W - Q) ·‖²`. Tiles of channels are rounded from last to first, each after moving to
//! offset the errors of those before it.

use ndarray::{Array2, ArrayView2, Axis, s};
use ptero_exir::{Constant, Tensor};
use ptero_linalg::{Precision, Update, cholesky, solve_lower};
use rayon::prelude::*;

use super::FactoredHessian;
use super::rounding::{LANES, Rounded, Tile};
use crate::matrix::product;

/// How far each channel moves for an error in each channel of a later tile, both in [`order`].
pub(crate) struct Guide {
    couplings: Array2<f32>,
}

/// The channel at each position. Neighbours, which belong to one head of attention and are coupled
/// most, go to different tiles.
fn order(channels: usize) -> Vec<usize> {
    let tiles = channels.div_ceil(LANES);
    let mut order: Vec<usize> = (0..channels).collect();
    order.sort_by_key(|channel| channel % tiles);
    order
}

impl Guide {
    /// From gradients at the layer's output, one in each row. Also gives the share of the error
    /// that is expected to remain.
    pub fn new(gradients: ArrayView2<f32>) -> Option<(Self, f32)> {
        let (samples, channels) = gradients.dim();
        let (order, mut ordered) = (order(channels), Array2::zeros((samples, channels)));
        // A few tokens have most of the gradient, and would leave the others unheard.
        for (mut out, row) in ordered.rows_mut().into_iter().zip(gradients.rows()) {
            let weight = row.dot(&row).max(f32::MIN_POSITIVE).powf(-0.25);
            (out.iter_mut().zip(&order)).for_each(|(out, &channel)| *out = weight * row[channel]);
        }
        let mut factor = Array2::zeros((channels, channels));
        Precision::Estimate.gram_lower(factor.view_mut(), ordered.view(), 1.0, Update::Overwrite);
        let mean = factor.diag().mean()?;
        // With less damping, the couplings fit the calibration text and not the model.
        let damping = 0.02 + 2.5 * channels as f32 / samples as f32;
        let damp = |entry| entry + damping * f32::midpoint(entry, mean);
        factor.diag_mut().mapv_inplace(damp);
        let (whole, mut left) = (factor.diag().sum(), 0.0);
        cholesky(factor.view_mut()).ok()?;
        for start in (0..channels).step_by(LANES) {
            let end = channels.min(start + LANES);
            let (own, below) =
                factor.multi_slice_mut((s![start..end, start..end], s![end.., start..end]));
            left += own.iter().map(|entry| entry * entry).sum::<f32>();
            // With both axes reversed, the transpose is lower triangular too.
            let transposed = below.reversed_axes().slice_move(s![..;-1, ..]);
            solve_lower(own.t().slice(s![..;-1, ..;-1]), transposed);
        }
        Some((Self { couplings: factor }, left / whole))
    }

    pub fn into_tensor(self) -> Result<Tensor, ptero_exir::Error> {
        let shape = self.couplings.shape().to_vec();
        Tensor::from_f32(shape, self.couplings.into_raw_vec_and_offset().0)
    }

    pub fn load(kept: &Constant) -> Result<Self, ptero_exir::Error> {
        let size = kept.ty().shape[0];
        let couplings = Array2::from_shape_vec((size, size), kept.load_real()?).expect("a square");
        Ok(Self { couplings })
    }

    /// Rounds every row of `target`.
    pub(super) fn round(
        &self,
        target: ArrayView2<f32>,
        hessian: &FactoredHessian,
        format: ptero_exir::WeightFormat,
    ) -> Vec<Rounded> {
        let (channels, order) = (target.nrows(), order(target.nrows()));
        let new_tile = |rows| Tile::new(target.select(Axis(0), rows).view(), hessian, format);
        let mut tiles: Vec<Tile> = order.par_chunks(LANES).map(new_tile).collect();
        let blank = |panel: std::ops::Range<usize>| {
            let errors = Array2::<f32>::zeros((panel.len(), channels));
            (panel, errors)
        };
        let mut panels: Vec<_> = tiles[0].panels().map(blank).collect();

        // A tile's panel waits for the same panel of the tile before, so a diagonal runs at once.
        let count = tiles.len();
        for diagonal in 0..count + panels.len() - 1 {
            let waiting = tiles
                .iter_mut()
                .enumerate()
                .skip(count.saturating_sub(diagonal + 1));
            let due = panels.iter_mut().skip((diagonal + 1).saturating_sub(count));
            let cells: Vec<_> = waiting.zip(due).collect();
            (cells.into_par_iter()).for_each(|((index, tile), (panel, errors))| {
                let own = index * LANES..channels.min((index + 1) * LANES);
                let couplings = self.couplings.slice(s![own.end.., own.clone()]);
                let shift = product(errors.slice(s![.., own.end..]), couplings);
                tile.shift(panel.clone(), shift.view());
                tile.round_panel(panel.clone());
                let left = &tile.errors(panel.clone()) - &shift;
                errors.slice_mut(s![.., own]).assign(&left);
            });
        }
        let rounded: Vec<Vec<Rounded>> = tiles.into_par_iter().map(Tile::finish).collect();
        let mut rows: Vec<_> = order
            .into_iter()
            .zip(rounded.into_iter().flatten())
            .collect();
        rows.sort_unstable_by_key(|(channel, _)| *channel);
        rows.into_iter().map(|(_, row)| row).collect()
    }
}
