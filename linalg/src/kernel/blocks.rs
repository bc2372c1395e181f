//! Cuts a product into blocks that stay in the caches.

use std::arch::x86_64::__m512;
use std::cell::Cell;

use bytemuck::{Pod, cast_slice_mut};
use ndarray::Axis;

use super::panel::{Transpose, pack};
use super::tile::Panels;
use super::{Form, Job, Update};

/// The words along the inner axis of a block.
const DEPTH: usize = 256;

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
        let lanes = ROWS + PANELS * COLUMNS + 2 * ROWS.max(COLUMNS);
        memory.resize(lanes * DEPTH / 16, bytemuck::Zeroable::zeroed());
        let (left, rest) = cast_slice_mut::<_, f32>(&mut memory).split_at_mut(ROWS * DEPTH);
        let (right, staging) = rest.split_at_mut(PANELS * COLUMNS * DEPTH);
        let left = left.as_chunks_mut::<ROWS>().0;
        let right = right
            .as_chunks_mut::<COLUMNS>()
            .0
            .as_chunks_mut::<DEPTH>()
            .0;
        let mut right_steps = [[0.0; COLUMNS]; PANELS];

        let (depth, width) = (DEPTH * form.per_word(), PANELS * COLUMNS);
        let slabs = job.rows.axis_chunks_iter(Axis(1), depth);
        let slabs = slabs.zip(job.columns.axis_chunks_iter(Axis(1), depth));
        for (slab, (rows, columns)) in slabs.enumerate() {
            let words = rows.ncols().div_ceil(form.per_word());
            let adds = slab > 0 || job.update == Update::Accumulate;
            let blocks = job.out.axis_chunks_iter_mut(Axis(1), width);
            for (mut block, columns) in blocks.zip(columns.axis_chunks_iter(Axis(0), width)) {
                for (panel, columns) in columns.axis_chunks_iter(Axis(0), COLUMNS).enumerate() {
                    right_steps[panel] =
                        pack(form, &mut right[panel], columns, staging, &transpose);
                }
                let strips = block.axis_chunks_iter_mut(Axis(0), ROWS);
                for (mut strip, rows) in strips.zip(rows.axis_chunks_iter(Axis(0), ROWS)) {
                    let mut left_steps = pack(form, left, rows, staging, &transpose);
                    left_steps.iter_mut().for_each(|step| *step *= job.alpha);
                    let parts = strip.axis_chunks_iter_mut(Axis(1), COLUMNS);
                    for (panel, mut part) in parts.enumerate() {
                        let panels = Panels {
                            form,
                            left: &left[..words],
                            left_steps: &left_steps,
                            right: &right[panel],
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
