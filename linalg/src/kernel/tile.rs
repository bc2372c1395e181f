//! Multiplies two packed panels, in tiles whose sums stay in registers.

#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use bytemuck::{Pod, cast_slice};
use ndarray::{ArrayViewMut2, Axis};

use super::Form;

/// The words of two panels, and what the sums of each of their lanes are multiplied with.
pub(super) struct Panels<'a, const ROWS: usize, const COLUMNS: usize> {
    pub form: Form,
    pub left: &'a [[f32; ROWS]],
    pub left_steps: &'a [f32; ROWS],
    pub right: &'a [[f32; COLUMNS]],
    pub right_steps: &'a [f32; COLUMNS],
    pub adds: bool,
}

impl<const ROWS: usize, const COLUMNS: usize> Panels<'_, ROWS, COLUMNS> {
    /// Writes or adds to `out` the product with `VECTORS` registers of the right panel, from the
    /// one numbered `skipped` on.
    #[inline(always)]
    pub fn multiply<V: Pod, const LANES: usize, const TILE_ROWS: usize, const VECTORS: usize>(
        &self,
        mut out: ArrayViewMut2<f32>,
        skipped: usize,
        add_product: &impl Fn(V, f32, V) -> V,
    ) {
        let right: &[V] = cast_slice(self.right.as_flattened());
        let column_steps = &self.right_steps.as_chunks::<LANES>().0[skipped..][..VECTORS];
        let tiles = out.axis_chunks_iter_mut(Axis(0), TILE_ROWS);
        for (mut out, first) in tiles.zip((0..).step_by(TILE_ROWS)) {
            prefetch(&out);
            let mut sums = [[V::zeroed(); VECTORS]; TILE_ROWS];
            for (left, right) in self.left.iter().zip(right.chunks_exact(COLUMNS / LANES)) {
                for (sums, &left) in sums.iter_mut().zip(&left[first..][..TILE_ROWS]) {
                    for (sum, &right) in sums.iter_mut().zip(&right[skipped..][..VECTORS]) {
                        *sum = add_product(*sum, left, right);
                    }
                }
            }
            // The copy leaves the loop above its registers.
            let finished = sums;
            let rows = out.outer_iter_mut().zip(&self.left_steps[first..]);
            for ((row, &row_step), sums) in rows.zip(&finished) {
                let row = row.into_slice().expect("a job's rows are contiguous");
                let sums = cast_slice(sums).as_chunks::<LANES>().0;
                for ((out, sums), steps) in row.chunks_mut(LANES).zip(sums).zip(column_steps) {
                    if let Some(whole) = out.first_chunk_mut() {
                        *whole = self.updated(*whole, *sums, steps, row_step);
                    } else {
                        let mut old = [0.0; LANES];
                        old[..out.len()].copy_from_slice(out);
                        out.copy_from_slice(
                            &self.updated(old, *sums, steps, row_step)[..out.len()],
                        );
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn updated<const LANES: usize>(
        &self,
        old: [f32; LANES],
        mut sums: [f32; LANES],
        column_steps: &[f32; LANES],
        row_step: f32,
    ) -> [f32; LANES] {
        let old = if self.adds { old } else { [0.0; LANES] };
        for lane in 0..LANES {
            if self.form == Form::Int16 {
                sums[lane] = sums[lane].to_bits().cast_signed() as f32 * column_steps[lane];
            }
            sums[lane] = sums[lane].mul_add(row_step, old[lane]);
        }
        sums
    }
}

/// Fetches a tile of the result while its sums are computed.
#[inline(always)]
fn prefetch(out: &ArrayViewMut2<f32>) {
    for row in 0..out.nrows() as isize {
        let start = out.as_ptr().wrapping_offset(row * out.strides()[0]);
        for column in (0..out.ncols() + 15).step_by(16) {
            prefetch_line(start.wrapping_add(column));
        }
    }
}

#[inline(always)]
pub(super) fn prefetch_line(at: *const f32) {
    // SAFETY: every x86-64 CPU has the instruction, and it takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(at.cast()) };
}
