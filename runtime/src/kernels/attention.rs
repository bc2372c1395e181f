//! The attention of ExecuTorch's language models, and the caches that it reads.
//!
//! Tensors are `[batch, tokens, heads, head size]`. The softmax is taken a block of keys at a time,
//! so no memory grows with the context. A token's result has the same bits in a call of any length.

use std::ops::Range;

use ptero_cpu::float::{self, Rows, TILE_COLUMNS, TILE_ROWS, Tile};
use ptero_cpu::pool::{Block, Grid};
use ptero_cpu::{Cpu, vectorized};
use ptero_program_schema::ScalarType;

use super::layout::wrap_index;
use super::operands::View;
use super::{Operands, Output, Result};

const MAX_HEAD_SIZE: usize = 512;
/// The queries that meet a block of keys while it is in the cache.
const QUERIES: usize = 32;
/// The keys in a block.
const KEYS: usize = TILE_COLUMNS;
const TILES_ACROSS: usize = MAX_HEAD_SIZE / TILE_COLUMNS;

/// One thread's working memory.
pub(crate) struct Scratch {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    sums: Vec<[Tile; TILES_ACROSS]>,
}

impl Scratch {
    pub fn new() -> Self {
        Self {
            queries: vec![0.0; QUERIES * MAX_HEAD_SIZE],
            keys: vec![0.0; KEYS * MAX_HEAD_SIZE],
            values: vec![0.0; KEYS * MAX_HEAD_SIZE],
            sums: bytemuck::zeroed_vec(QUERIES / TILE_ROWS),
        }
    }
}

/// `(new, cache, start)`, where the positions of `new` and `start` are given.
pub(super) fn update_cache(
    args: &Operands<'_>,
    cache: &mut Output<'_>,
    new: usize,
    start: usize,
) -> Result<()> {
    let new = args.tensor(new)?;
    let [_, tokens, ..] = four_dims(&new)?;
    let dim = cache.layout.dim(1)?;
    let slots = slots(args.int(start)?, tokens, cache.layout.shape[dim])?;
    let (start, end) = (slots.start as i64, slots.end as i64);
    cache.assign_part(cache.layout.slice(dim, Some(start), Some(end), 1)?, new)
}

/// `(new, cache, start, slots)`: how the ring buffer of a sliding window is written.
pub(super) fn update_cache_at(args: &Operands<'_>, cache: &mut Output<'_>) -> Result<()> {
    let new = args.tensor(0)?;
    let slots = args.tensor(3)?;
    let [batches, tokens, ..] = four_dims(&new)?;
    slots.layout.expect_shape(&[batches, tokens])?;
    let whole = cache.layout;
    ensure!(
        whole.rank() == 4 && whole.shape[0] == batches,
        "{:?} is no cache for {:?}",
        whole.shape,
        new.layout.shape
    );
    for (index, slot) in slots.iter().enumerate() {
        let batch = index / tokens;
        let slot = wrap_index(slot.to_i64(), whole.shape[1])?;
        let entry = new.layout.select(0, batch).select(0, index % tokens);
        cache.assign_part(
            whole.select(0, batch).select(0, slot),
            new.with_layout(entry),
        )?;
    }
    Ok(())
}

fn slots(start: i64, tokens: usize, context: usize) -> Result<Range<usize>> {
    let first = usize::try_from(start).ok();
    let slots = first.map(|first| first..first.saturating_add(tokens));
    slots.filter(|slots| slots.end <= context).ok_or_else(|| {
        format!("{tokens} tokens from position {start} on do not fit a cache of {context}")
    })
}

fn four_dims(view: &View<'_>) -> Result<[usize; 4]> {
    let shape = view.layout.shape;
    (*shape)
        .try_into()
        .map_err(|_| format!("{shape:?} is not [batch, tokens, heads, head size]"))
}

/// Queries, keys or values.
#[derive(Clone, Copy)]
struct Heads<'a> {
    view: View<'a>,
    /// The zero point and the scale of each head of each token, if the elements are codes.
    encoding: Option<[View<'a>; 2]>,
}

impl<'a> Heads<'a> {
    fn plain(args: &Operands<'a>, position: usize) -> Result<Self> {
        let view = args.tensor(position)?;
        Ok(Self {
            view,
            encoding: None,
        })
    }

    fn quantized(args: &Operands<'a>, position: usize, encoding: usize) -> Result<Self> {
        let view = args.tensor(position)?;
        let [batches, tokens, heads, _] = four_dims(&view)?;
        let encoding = [args.tensor(encoding)?, args.tensor(encoding + 1)?];
        for part in &encoding {
            part.layout.expect_shape(&[batches, tokens, heads, 1])?;
        }
        Ok(Self {
            view,
            encoding: Some(encoding),
        })
    }

    /// Writes one head of one token as floats.
    fn read(&self, at: [usize; 3], output: &mut [f32]) {
        let start = index(&self.view, at);
        let step = self.view.layout.strides[3];
        let parameter = |part: &View<'_>| part.get(index(part, at)).to_f64() as f32;
        let [zero, scale] =
            (self.encoding.as_ref()).map_or([0.0, 1.0], |parts| parts.each_ref().map(parameter));
        match self.view.floats() {
            Some(floats) if step == 1 && self.encoding.is_none() => {
                output.copy_from_slice(&floats[start..][..output.len()]);
            }
            _ if step == 1 && self.view.ty == ScalarType::I8 => {
                for (output, &code) in output.iter_mut().zip(&self.view.bytes[start..]) {
                    *output = (f32::from(code as i8) - zero) * scale;
                }
            }
            _ => {
                for (column, output) in output.iter_mut().enumerate() {
                    *output = (self.view.get(start + column * step).to_f64() as f32 - zero) * scale;
                }
            }
        }
    }

    /// One head of `count` tokens: where they lie if they are floats, and else in `room`.
    fn rows<'b>(&'b self, at: [usize; 3], count: usize, room: &'b mut [f32]) -> Rows<'b> {
        let layout = &self.view.layout;
        let len = layout.shape[3];
        let is_plain = self.encoding.is_none() && layout.strides[3] == 1;
        if let Some(floats) = self.view.floats().filter(|_| is_plain) {
            let data = &floats[index(&self.view, at)..];
            return Rows {
                data,
                count,
                len,
                stride: layout.strides[1],
            };
        }
        for (token, row) in room.chunks_exact_mut(len).take(count).enumerate() {
            self.read([at[0], at[1] + token, at[2]], row);
        }
        Rows::dense(room, count, len)
    }
}

fn index(view: &View<'_>, at: [usize; 3]) -> usize {
    let strides = &view.layout.strides;
    at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]
}

/// `(queries, keys, values, start, mask, dropout, causal, scale)`
pub(super) fn attend(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let heads = |position| Heads::plain(args, position);
    run(args, out, [heads(0)?, heads(1)?, heads(2)?], 3, 4)
}

/// `(queries, new keys, new values, keys, values, start, tokens, mask, dropout, causal, scale)`
pub(super) fn attend_to_caches(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    let heads = |position| Heads::plain(args, position);
    run(args, out, [heads(0)?, heads(3)?, heads(4)?], 5, 7)
}

/// The arguments of [`attend`], the zero points and scales of the first three, and a layout flag.
pub(super) fn attend_quantized(args: &Operands<'_>, out: &mut Output<'_>) -> Result<()> {
    ensure!(
        !args.scalar(14)?.is_true(),
        "heads before tokens are not supported; export the model with ExecuTorch's defaults"
    );
    let heads = |position| Heads::quantized(args, position, 8 + 2 * position);
    run(args, out, [heads(0)?, heads(1)?, heads(2)?], 3, 4)
}

struct Attention<'a> {
    cpu: Cpu,
    queries: Heads<'a>,
    keys: Heads<'a>,
    values: Heads<'a>,
    /// `[tokens, slots]`: what to add to the scores, or which of them count.
    mask: Option<View<'a>>,
    /// The first token's slot, if each token sees only the slots up to its own.
    causal_start: Option<usize>,
    /// The slots that a token sees otherwise.
    filled: usize,
    scale: f32,
    /// The query heads that share a head of keys.
    group: usize,
}

fn run<'a>(
    args: &Operands<'a>,
    out: &mut Output<'_>,
    [queries, keys, values]: [Heads<'a>; 3],
    start: usize,
    mask: usize,
) -> Result<()> {
    let shape @ [batches, tokens, heads, size] = four_dims(&queries.view)?;
    let [_, context, shared_heads, _] = four_dims(&keys.view)?;
    for cache in [&keys, &values] {
        let layout = &cache.view.layout;
        layout.expect_shape(&[batches, context, shared_heads, size])?;
    }
    ensure!(
        heads > 0 && heads.is_multiple_of(shared_heads),
        "{heads} heads cannot share {shared_heads} heads of keys"
    );
    ensure!(
        (1..=MAX_HEAD_SIZE).contains(&size),
        "its heads have the size {size}, and the limit is {MAX_HEAD_SIZE}"
    );
    let is_causal = args.scalar(mask + 2)?.is_true();
    let scale = args.optional(mask + 3, Operands::scalar)?;
    let mask = args.optional(mask, Operands::tensor)?;
    // With a mask the cache may be a ring, which the position outruns.
    let own = match is_causal || mask.is_none() {
        true => slots(args.int(start)?, tokens, context)?,
        false => 0..context,
    };
    let attention = Attention {
        cpu: args.tools.processor.cpu(),
        queries,
        keys,
        values,
        mask: mask
            .map(|it| it.broadcast(&[tokens, context]))
            .transpose()?,
        causal_start: is_causal.then_some(own.start),
        filled: own.end,
        scale: scale.map_or(1.0 / (size as f64).sqrt(), |it| it.to_f64()) as f32,
        group: heads / shared_heads,
    };
    out.resize(&shape)?;
    let output = out.dense_floats_or_refuse()?;
    let mut crew = args.tools.processor.pool().crew();
    // The heads of a group read the keys together, unless that would leave threads idle.
    let together = match tokens * shared_heads < crew.threads() {
        true => 1,
        false => attention.group,
    };
    let mut scratch = args.tools.attention.borrow_mut();
    for batch in 0..batches {
        let rows = batch * tokens..(batch + 1) * tokens;
        let block = [QUERIES / together, together * size];
        let grid = Grid::new(output, heads * size, rows, block);
        crew.run([grid], &mut scratch, |mut block, scratch| {
            let count = block.rows.len() * together;
            for first in (0..count).step_by(QUERIES) {
                attention.attend(
                    batch,
                    first..count.min(first + QUERIES),
                    &mut block,
                    scratch,
                );
            }
        });
    }
    Ok(())
}

impl Attention<'_> {
    /// Computes some of the block's queries, which are counted head by head within a token.
    fn attend(&self, batch: usize, part: Range<usize>, block: &mut Block<f32>, room: &mut Scratch) {
        let shape = &self.queries.view.layout.shape;
        let size = shape[3];
        let heads = block.columns.len() / size;
        let first_head = block.columns.start / size;
        let first_token = block.rows.start - batch * shape[1];
        let token = |query: usize| first_token + (part.start + query) / heads;
        let head = |query: usize| (part.start + query) % heads;
        let seen = |query| {
            self.causal_start
                .map_or(self.filled, |start| start + token(query) + 1)
        };
        let count = part.len();
        let across = size.div_ceil(TILE_COLUMNS);

        for (query, row) in room.queries.chunks_exact_mut(size).take(count).enumerate() {
            self.queries
                .read([batch, token(query), first_head + head(query)], row);
            row.iter_mut().for_each(|element| *element *= self.scale);
        }
        let queries = Rows::dense(&room.queries, count, size);
        let sums = &mut room.sums[..count.div_ceil(TILE_ROWS)];
        for tiles in sums.iter_mut() {
            bytemuck::fill_zeroes(&mut tiles[..across]);
        }
        let mut softmaxes = [Softmax::EMPTY; QUERIES];
        let mut scores = [[0.0; KEYS]; TILE_ROWS];
        let end = seen(count - 1);
        for first_key in (0..end).step_by(KEYS) {
            let at = [batch, first_key, first_head / self.group];
            let len = KEYS.min(end - first_key);
            let keys = self.keys.rows(at, len, &mut room.keys);
            let values = self.values.rows(at, len, &mut room.values);
            keys.prefetch();
            values.prefetch();
            for (band, sums) in sums.iter_mut().enumerate() {
                let top = band * TILE_ROWS;
                let queries = queries.rows(top, TILE_ROWS);
                float::dots(self.cpu, queries, keys, &mut scores);
                for (row, scores) in scores[..queries.count].iter_mut().enumerate() {
                    let query = top + row;
                    let visible = seen(query).saturating_sub(first_key).min(len);
                    scores[visible..].fill(f32::NEG_INFINITY);
                    self.apply_mask(token(query), first_key, &mut scores[..visible]);
                    let kept = weigh(self.cpu, scores, &mut softmaxes[query]);
                    if kept != 1.0 {
                        let sums = sums[..across].iter_mut().flat_map(|tile| &mut tile[row]);
                        sums.for_each(|sum| *sum *= kept);
                    }
                }
                let weights = Rows::dense(scores.as_flattened(), queries.count, KEYS);
                for (index, tile) in sums[..across].iter_mut().enumerate() {
                    let values = values.columns(index * TILE_COLUMNS, TILE_COLUMNS);
                    float::add_product(self.cpu, weights, values, tile);
                }
            }
        }
        for (query, softmax) in softmaxes[..count].iter().enumerate() {
            // A query that may see nothing gives zeros.
            let scale = if softmax.total == 0.0 {
                0.0
            } else {
                1.0 / softmax.total
            };
            let row = block.row(batch * shape[1] + token(query));
            let parts = row[head(query) * size..][..size].chunks_mut(TILE_COLUMNS);
            for (part, tile) in parts.zip(&sums[query / TILE_ROWS]) {
                for (output, sum) in part.iter_mut().zip(&tile[query % TILE_ROWS]) {
                    *output = sum * scale;
                }
            }
        }
    }

    fn apply_mask(&self, token: usize, first_key: usize, scores: &mut [f32]) {
        let Some(mask) = &self.mask else { return };
        let strides = &mask.layout.strides;
        for (key, score) in (first_key..).zip(scores) {
            let entry = mask.get(token * strides[0] + key * strides[1]);
            if mask.ty != ScalarType::Bool {
                *score += entry.to_f64() as f32;
            } else if !entry.is_true() {
                *score = f32::NEG_INFINITY;
            }
        }
    }
}

/// A softmax over the scores so far.
#[derive(Clone, Copy)]
struct Softmax {
    greatest: f32,
    total: f32,
}

impl Softmax {
    const EMPTY: Self = Self {
        greatest: f32::MIN,
        total: 0.0,
    };
}

vectorized! {
    /// Turns more scores into weights, and returns the factor by which the earlier weights shrink.
    fn weigh(scores: &mut [f32; KEYS], softmax: &mut Softmax) -> f32 {
        let (_, greatest) = float::range(softmax.greatest, scores);
        let kept = float::exp_of_negative(softmax.greatest - greatest);
        for score in scores.iter_mut() {
            *score = float::exp_of_negative(*score - greatest);
        }
        *softmax = Softmax {
            greatest,
            total: softmax.total * kept + float::sum(scores),
        };
        kept
    }
}
