//! Which pieces an attention is computed in, and in what order, so that it fits on-chip memory.
//!
//! Each share of VTCM here was found from the compiler's counts of spills.

use std::ops::Range;

use ptero_exir::{Attention, Graph, NodeId};

pub(super) const HEADS: usize = 1;
pub(super) const ROWS: usize = 2;
/// The NPU works on tiles of this many rows.
pub(super) const ROW_TILE: usize = 8;

/// The compiler spills once the scores of one piece take more than this share of VTCM.
pub(super) const VTCM_PER_SCORES: u64 = 16;
/// With this much, the scores of one whole head may take twice that share, and two pieces overlap.
const ROOMY_VTCM_BYTES: u64 = 8 << 20;
/// The weights of a model with wider attention leave no such room.
const MOST_ROOMY_WIDTH: usize = 2048;
/// Pieces take turns once the scores of all of them take more than this share of VTCM.
const VTCM_PER_ALL_SCORES: u64 = 4;
/// The mask, attention's result and the widest input of a weight may take this share of VTCM.
const MOST_HELD_SHARE: f64 = 7.0 / 16.0;
/// From this share on, they leave no room for pieces of several heads.
const VTCM_PER_HELD: u64 = 3;
/// The keys and values of a head this large leave the scores half their share.
const WIDE_HEAD: usize = 256;
/// That share is not halved below so many rows, as fewer take as much room.
const LEAST_HALVED_ROWS: usize = 32;
/// Caches wait until they are needed once a layer's take this share of VTCM.
const VTCM_PER_CACHES: u64 = 2;

pub(super) struct Schedule {
    /// The heads and the rows of each piece, in the order in which they run.
    pub pieces: Vec<(Range<usize>, Range<usize>)>,
    /// The heads that read the same keys and values.
    pub group_heads: usize,
    /// How many pieces may run at a time, if not all.
    pub at_once: Option<usize>,
    /// Whether the layer reads the mask from main memory itself.
    pub has_own_mask: bool,
    /// Whether each group's cache is held back. The compiler would prepare all early, and spill them.
    pub caches_wait: bool,
}

impl Schedule {
    /// `widest_bytes` is the largest input of any weight in the graph. With `single_heads`, no
    /// piece has more than one head.
    pub fn of(
        graph: &Graph,
        attention: &Attention,
        vtcm_bytes: u64,
        widest_bytes: u64,
        single_heads: bool,
    ) -> Self {
        let bytes = |id: NodeId| graph[id].ty.byte_size();
        let shape = &graph[attention.mixed].ty.shape;
        let (heads, rows, head_size) = (shape[HEADS], shape[ROWS], shape[ROWS + 1]);
        let group_heads = heads / heads_of(graph, attention.values.all);
        let mask_bytes = attention.mask.map_or(0, |it| bytes(it.mask));
        let held_bytes = mask_bytes + bytes(attention.mixed) + widest_bytes;
        let is_crowded = held_bytes as f64 > MOST_HELD_SHARE * vtcm_bytes as f64;
        let is_wide = head_size >= WIDE_HEAD;
        let is_roomy =
            vtcm_bytes >= ROOMY_VTCM_BYTES && heads * head_size <= MOST_ROOMY_WIDTH && !is_crowded;

        let row_bytes = bytes(attention.softmax) / (heads * rows) as u64;
        let mut fitting_rows = (vtcm_bytes / VTCM_PER_SCORES / row_bytes) as usize;
        if is_wide && fitting_rows >= 2 * LEAST_HALVED_ROWS {
            fitting_rows /= 2;
        }
        let tiled_bytes = row_bytes * (heads * rows.next_multiple_of(ROW_TILE)) as u64;
        let takes_turns = tiled_bytes > vtcm_bytes / VTCM_PER_ALL_SCORES;
        // A piece of several heads with many rows takes far more room than its scores.
        let is_tight = rows > ROW_TILE && (takes_turns || held_bytes > vtcm_bytes / VTCM_PER_HELD);
        let most_heads = if single_heads || is_tight {
            1
        } else {
            group_heads
        };
        let (head_step, row_step) = match steps(most_heads, rows, fitting_rows) {
            (1, _) if is_roomy && rows <= 2 * fitting_rows => (1, rows),
            steps => steps,
        };
        let bands = |head| {
            let band = move |row| (head..head + head_step, row..rows.min(row + row_step));
            (0..rows).step_by(row_step).map(band)
        };
        let mut pieces = Vec::from_iter((0..heads).step_by(head_step).flat_map(bands));
        if is_wide {
            // Only one band of the mask is then held at a time.
            pieces.sort_by_key(|(heads, rows)| (heads.start / group_heads, rows.start));
        }

        let cache_bytes = bytes(attention.keys.all) + bytes(attention.values.all);
        Self {
            pieces,
            group_heads,
            at_once: takes_turns.then_some(if is_roomy { 2 } else { 1 }),
            has_own_mask: is_crowded,
            caches_wait: takes_turns && !is_roomy && cache_bytes >= vtcm_bytes / VTCM_PER_CACHES,
        }
    }
}

/// The heads and the rows of a piece, if the scores of `fitting_rows` rows fit together.
fn steps(group_heads: usize, rows: usize, fitting_rows: usize) -> (usize, usize) {
    let fits = |heads: &usize| group_heads.is_multiple_of(*heads) && heads * rows <= fitting_rows;
    match (1..=group_heads).rfind(fits) {
        Some(heads) => (heads, rows),
        None => {
            let bands = rows.div_ceil((fitting_rows / ROW_TILE).max(1) * ROW_TILE);
            (1, rows.div_ceil(bands).next_multiple_of(ROW_TILE).min(rows))
        }
    }
}

pub(super) fn heads_of(graph: &Graph, id: NodeId) -> usize {
    graph[id].ty.shape.iter().rev().nth(2).copied().unwrap_or(1)
}
