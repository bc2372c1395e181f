//! Cuts a product into blocks that stay in the caches.

use std::arch::x86_64::__m512;
use std::cell::Cell;
use std::iter::repeat;
use std::ops::Range;

use bytemuck::{Pod, cast_slice_mut};
use ndarray::{ArrayView2, Axis, s};

use super::panel::{Transpose, pack};
use super::tile::Panels;
use super::{Form, Job, Update};

/// The words along the inner axis of a block.
const DEPTH: usize = 256;
/// The rows that are packed at a time, and then serve all columns. A multiple of every strip.
const BAND: usize = 1536;

thread_local! {
    /// Room for the packed operands. The type only aligns it.
    static MEMORY: Cell<Vec<__m512>> = const { Cell::new(Vec::new()) };
}

/// The sizes that suit an instruction set. `PANELS` panels of `COLUMNS` columns stay in the L2
/// cache, and a strip of `ROWS` rows in L1. A tile has `TILE_ROWS` rows of `VECTORS` registers.
pub(super) struct Blocks<
    const LANES: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const PANELS: usize,
    const TILE_ROWS: usize,
    const VECTORS: usize,
>;

impl<
    const LANES: usize,
    const ROWS: usize,
    const COLUMNS: usize,
    const PANELS: usize,
    const TILE_ROWS: usize,
    const VECTORS: usize,
> Blocks<LANES, ROWS, COLUMNS, PANELS, TILE_ROWS, VECTORS>
{
    /// `add_product(sums, word, words)` multiplies one word with a register of words in `form`.
    #[inline(always)]
    pub fn run<V: Pod>(
        form: Form,
        job: &mut Job,
        transpose: impl Transpose<V, LANES>,
        add_product: impl Fn(V, f32, V) -> V,
    ) {
        let mut memory = MEMORY.take();
        let band_strips = job.out.nrows().min(BAND).div_ceil(ROWS);
        let lanes = band_strips * ROWS + PANELS * COLUMNS + 2 * ROWS.max(COLUMNS);
        let room = memory.len().max(lanes * DEPTH / 16);
        memory.resize(room, bytemuck::Zeroable::zeroed());
        let all = cast_slice_mut::<_, f32>(&mut memory);
        let (right, rest) = all.split_at_mut(PANELS * COLUMNS * DEPTH);
        let (staging, left) = rest.split_at_mut(2 * ROWS.max(COLUMNS) * DEPTH);
        let (left, right) = (
            left.as_chunks_mut::<ROWS>().0,
            right.as_chunks_mut::<COLUMNS>().0,
        );
        let mut left_steps = vec![[0.0; ROWS]; band_strips];
        let mut right_steps = [[0.0; COLUMNS]; PANELS];

        let (height, width) = job.out.dim();
        let slabs = parts(0..job.rows.ncols(), DEPTH * form.per_word());
        for (band, slab) in slabs.flat_map(|it| parts(0..height, BAND).zip(repeat(it))) {
            let words = slab.len().div_ceil(form.per_word());
            let adds = slab.start > 0 || job.update == Update::Accumulate;
            let rows = job.rows.slice(s![.., slab.clone()]);
            let columns = job.columns.slice(s![.., slab]);
            for (index, strip) in parts(band.clone(), ROWS).enumerate() {
                let (out, rows) = (&mut left[index * words..], part_of(rows, strip));
                left_steps[index] = pack(form, out, rows, staging, &transpose);
                (left_steps[index].iter_mut()).for_each(|step| *step *= job.alpha);
            }
            let wanted = |rows: &Range<usize>| if job.is_lower { rows.end } else { width };
            for block in parts(0..wanted(&band), PANELS * COLUMNS) {
                for (index, panel) in parts(block.clone(), COLUMNS).enumerate() {
                    let (out, columns) = (&mut right[index * words..], part_of(columns, panel));
                    right_steps[index] = pack(form, out, columns, staging, &transpose);
                }
                for (strip, rows) in parts(band.clone(), ROWS).enumerate() {
                    let columns = block.start..block.end.min(wanted(&rows));
                    if columns.is_empty() {
                        continue;
                    }
                    let mut out = job.out.slice_mut(s![rows, columns]);
                    let parts = out.axis_chunks_iter_mut(Axis(1), COLUMNS);
                    for (panel, mut part) in parts.enumerate() {
                        let panels = Panels {
                            form,
                            left: &left[strip * words..][..words],
                            left_steps: &left_steps[strip],
                            right: &right[panel * words..][..words],
                            right_steps: &right_steps[panel],
                            adds,
                        };
                        if part.ncols() > COLUMNS - LANES {
                            panels.multiply::<V, LANES, TILE_ROWS, VECTORS>(part, 0, &add_product);
                            continue;
                        }
                        for (at, out) in part.axis_chunks_iter_mut(Axis(1), LANES).enumerate() {
                            panels.multiply::<V, LANES, TILE_ROWS, 1>(out, at, &add_product);
                        }
                    }
                }
            }
        }
        MEMORY.set(memory);
    }
}

/// `range` in pieces of `size`.
fn parts(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |it| it..end.min(it + size))
}

fn part_of(matrix: ArrayView2<f32>, rows: Range<usize>) -> ArrayView2<f32> {
    matrix.slice_axis_move(Axis(0), rows.into())
}
