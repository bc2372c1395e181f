//! `softmax(queries · keys + mask) · values` in one step, with every rounding of the separate ones.
//!
//! Keys and values come in two parts, the cache and the new tokens, which are never joined. Slots
//! whose mask code is zero are *hidden*, and those outside each part's visible range are skipped.
//! That is exact if even the highest score, once masked, has an exponential of zero: the slot then
//! adds nothing to the softmax's sum, and its probability is code zero. Each row checks this
//! against its own maximum, and where it fails all slots are computed.

use std::ops::Range;

use super::elementwise::Combine;
use super::product::{Factors, Operand};
use super::rowwise::Softmax;
use super::{Context, Local, Needs};
use crate::code::Code;
use crate::pool::Grid;
use crate::simd::dot::PANEL;
use crate::simd::softmax::{self, Columns};
use crate::simd::{Cpu, Strided, lanes};

/// Rows that a thread takes at a time.
const BLOCK_ROWS: usize = softmax::ROWS;

/// Fewer products than this take less time than handing them to other threads.
const SHARED_WORK: usize = 64 << 10;

/// Shapes are those of one group: the query heads that share a head of keys and values.
#[derive(Debug)]
pub struct Attention {
    pub heads: usize,
    pub tokens: usize,
    pub key_width: usize,
    pub value_width: usize,
    /// The slots of each part.
    pub slots: [usize; 2],
    pub scores: Factors,
    /// The highest code of a score, after any cap.
    pub highest_score: u16,
    /// `None` if there is no mask.
    pub masking: Option<Combine>,
    pub softmax: Softmax,
    pub mixing: Factors,
}

/// Keys are `[groups, key_width, slots]`, values `[groups, slots, value_width]`, both of `K` and
/// `V` codes. The mask is `[tokens, all slots]`, or empty.
pub struct Inputs<'a, K, V> {
    pub queries: &'a [u16],
    pub keys: [&'a [K]; 2],
    pub values: [&'a [V]; 2],
    pub mask: &'a [u16],
    /// What each score's code becomes. Empty if the scores have no cap.
    pub cap_table: &'a [u16],
}

/// The slots of each part that are computed. Side by side, with the first part padded to whole
/// panels, they are the columns of the scores.
struct View {
    parts: [Range<usize>; 2],
    /// Whether anything may be skipped.
    partial: bool,
    second_start: usize,
    keys: Operand,
    values: Operand,
}

/// Up to [`BLOCK_ROWS`] consecutive rows of one group.
struct Rows<'a> {
    count: usize,
    queries: &'a [u16],
    /// The mask from the first row's on, and how far apart the rows' are.
    mask: &'a [u16],
    mask_stride: usize,
    cap_table: &'a [u16],
    out: &'a mut [u16],
}

impl Attention {
    fn view(&self, parts: [Range<usize>; 2], partial: bool) -> View {
        let second_start = parts[0].len().next_multiple_of(PANEL);
        let columns = second_start + parts[1].len();
        View {
            parts,
            partial,
            second_start,
            keys: Operand::new(self.scores, self.key_width, columns),
            values: Operand::new(
                self.mixing,
                columns.next_multiple_of(PANEL),
                self.value_width,
            ),
        }
    }

    fn full_view(&self) -> View {
        self.view(self.slots.map(|slots| 0..slots), false)
    }

    /// The smallest view with every slot that one of these rows of the mask does not hide.
    fn visible_view(&self, cpu: Cpu, mask: &[u16]) -> View {
        let mut parts = [0..0, 0..0];
        for row in mask.chunks_exact(self.slots[0] + self.slots[1]) {
            let (first, second) = row.split_at(self.slots[0]);
            for (part, codes) in parts.iter_mut().zip([first, second]) {
                if part.start == part.end {
                    *part = visible(cpu, codes);
                } else {
                    let before = visible(cpu, &codes[..part.start]);
                    part.start = if before.is_empty() {
                        part.start
                    } else {
                        before.start
                    };
                    part.end += visible(cpu, &codes[part.end..]).end;
                }
            }
        }
        self.view(parts, true)
    }

    pub fn needs(&self) -> Needs {
        let View { keys, values, .. } = self.full_view();
        let own = Needs {
            codes: (BLOCK_ROWS + 1) * values.depth * size_of::<u16>(),
            staged: BLOCK_ROWS * keys.depth * size_of::<u16>(),
            ..Needs::default()
        };
        own.max(keys.needs(0)).max(values.needs(1))
    }

    /// Computes at least these `tokens` of each head.
    pub fn run<K: Code, V: Code>(
        &self,
        context: &mut Context,
        inputs: &Inputs<K, V>,
        out: &mut [u16],
        tokens: Range<usize>,
    ) {
        // Texts that share a call see only themselves, so each gets a view of its own.
        let mut start = tokens.start;
        while start < tokens.end {
            let mut later = start + BLOCK_ROWS..tokens.end;
            let end = later.find(|&token| self.starts_a_text(inputs.mask, token));
            let end = end.unwrap_or(tokens.end);
            self.run_text(context, inputs, out, start..end);
            start = end;
        }
    }

    /// Whether `token`, which is not the first, sees itself but not the one before it.
    fn starts_a_text(&self, mask: &[u16], token: usize) -> bool {
        let own = (token + 1) * (self.slots[0] + self.slots[1]) + token;
        let codes = own
            .checked_sub(self.tokens + 1)
            .and_then(|before| mask.get(before..));
        matches!(codes, Some([0, 1..=u16::MAX, ..]))
    }

    fn run_text<K: Code, V: Code>(
        &self,
        context: &mut Context,
        inputs: &Inputs<K, V>,
        out: &mut [u16],
        tokens: Range<usize>,
    ) {
        let cpu = context.cpu;
        let mask_width = inputs.mask.len() / self.tokens;
        let mut views = [self.full_view(), self.full_view()];
        let mut highest_hidden = [0];
        if let Some(masking) = &self.masking {
            let rows = &inputs.mask[tokens.start * mask_width..tokens.end * mask_width];
            views[0] = self.visible_view(cpu, rows);
            masking.apply(cpu, &[self.highest_score], &[0], &mut highest_hidden);
        }

        // A line of the grid has rows that are adjacent in memory and share their keys.
        let (line_rows, lines_per_group, wanted) = match self.tokens {
            1 => (self.heads, 1, 0..self.heads * tokens.len()),
            _ => (self.tokens, self.heads, tokens),
        };
        let (width, line_len) = (self.value_width, line_rows * self.value_width);
        let (lines, wanted) = (
            0..out.len() / line_len,
            wanted.start * width..wanted.end * width,
        );
        let work = views[0].values.depth * out.len();
        let height = if work < SHARED_WORK { lines.len() } else { 1 };
        let grid = Grid::window(out, line_len, lines, wanted, [height, BLOCK_ROWS * width]);
        context.forget_packed();
        context
            .crew
            .run([grid], context.locals, |mut block, local| {
                for line in block.rows.clone() {
                    let group = line / lines_per_group;
                    let row = line * line_rows + block.columns.start / width;
                    let count = block.columns.len() / width;
                    let mut rows = Rows {
                        count,
                        queries: &inputs.queries[row * self.key_width..][..count * self.key_width],
                        mask: &inputs.mask[row % self.tokens * mask_width..],
                        mask_stride: if self.tokens == 1 { 0 } else { mask_width },
                        cap_table: inputs.cap_table,
                        out: block.row(line),
                    };
                    // Once a group has needed all slots, its other rows use them too.
                    let first_view = usize::from(local.packed == Some(2 * group + 1));
                    for (index, view) in views.iter().enumerate().skip(first_view) {
                        if local.packed.replace(2 * group + index) != Some(2 * group + index) {
                            self.pack(cpu, inputs, group, view, local);
                        }
                        if self.attend(cpu, &mut rows, view, highest_hidden[0], local) {
                            break;
                        }
                    }
                }
            });
    }

    fn pack<K: Code, V: Code>(
        &self,
        cpu: Cpu,
        inputs: &Inputs<K, V>,
        group: usize,
        view: &View,
        local: &mut Local,
    ) {
        let [key_memory, value_memory] = &mut local.panels;
        for (part, start) in [0, view.second_start].into_iter().enumerate() {
            let (slots, range) = (self.slots[part], &view.parts[part]);
            let keys = Strided {
                codes: &inputs.keys[part][group * self.key_width * slots + range.start..],
                stride: slots,
                rows: self.key_width,
                columns: range.len(),
            };
            let values = Strided {
                codes: &inputs.values[part][(group * slots + range.start) * self.value_width..],
                stride: self.value_width,
                rows: range.len(),
                columns: self.value_width,
            };
            if part == 0 && !range.is_empty() {
                keys.prefetch_start();
                values.prefetch_start();
            }
            view.keys.place(cpu, keys, [0, start], key_memory);
            view.values.place(cpu, values, [start, 0], value_memory);
        }
        view.keys
            .seal(cpu, key_memory, &mut local.staged, &mut local.product);
        view.values
            .seal(cpu, value_memory, &mut local.staged, &mut local.product);
    }

    /// Returns false if the view is partial and a hidden slot might matter.
    fn attend(
        &self,
        cpu: Cpu,
        rows: &mut Rows,
        view: &View,
        highest_hidden: u16,
        local: &mut Local,
    ) -> bool {
        let (count, stride) = (rows.count, view.values.depth);
        let mask_part = |row: usize, part: usize| {
            &rows.mask[row * rows.mask_stride + part * self.slots[0] + view.parts[part].start..]
        };
        // Under a causal mask, early rows see few of the new tokens.
        let mut second = view.parts[1].len();
        if view.partial {
            second = (0..count).rfold(0, |end, row| {
                end + visible(cpu, &mask_part(row, 1)[end..second]).end
            });
        }
        let ends = [view.parts[0].len(), view.second_start + second];
        let width = ends[1].next_multiple_of(PANEL);

        let mut offsets = [0.0; BLOCK_ROWS];
        let offsets = &mut offsets[..count];
        let staged = local.staged.get_mut(count * view.keys.depth);
        self.scores.stage_rows(cpu, rows.queries, staged, offsets);
        let scratch = local.codes.get_mut((count + 1) * stride);
        // Each row's masked scores take the place of the scores of the row before.
        let scores = &mut scratch[usize::from(self.masking.is_some()) * stride..];
        let product = &mut local.product;
        let (queries, out) = ((&*staged, &*offsets), (&mut *scores, stride));
        view.keys
            .multiply(cpu, &local.panels[0], queries, product, width, out);
        if !rows.cap_table.is_empty() {
            for row in scores.chunks_mut(stride).take(count) {
                let capped = |code: &mut u16| *code = rows.cap_table[usize::from(*code)];
                row[..width].iter_mut().for_each(capped);
            }
        }
        if let Some(masking) = &self.masking {
            for row in 0..count {
                let (codes, scores) = scratch[row * stride..].split_at_mut(stride);
                let (cached, new) = codes[..width].split_at_mut(view.second_start);
                if !cached.is_empty() {
                    masking.apply(cpu, scores, mask_part(row, 0), cached);
                }
                masking.apply(cpu, &scores[view.second_start..], mask_part(row, 1), new);
            }
        }

        let codes = &mut scratch[..count * stride];
        let mut sums = [0; BLOCK_ROWS];
        let columns = Columns::new(ends, stride);
        let least = (self.softmax).of_scores(cpu, codes, &columns, &mut sums[..count]);
        if view.partial && !self.softmax.is_negligible(highest_hidden, least) {
            return false;
        }
        for (offset, sum) in offsets.iter_mut().zip(sums) {
            *offset = self.mixing.offset_of_sum(sum);
        }
        if width < stride {
            (codes.chunks_mut(stride)).for_each(|row| row[width..].fill(0));
        }
        cpu.stage(codes);
        let (weights, out) = ((&*codes, &*offsets), (&mut *rows.out, self.value_width));
        view.values.multiply(
            cpu,
            &local.panels[1],
            weights,
            product,
            self.value_width,
            out,
        );
        true
    }
}

/// From the first code that is not zero to the last; `0..0` if there is none.
fn visible(cpu: Cpu, codes: &[u16]) -> Range<usize> {
    const STRETCH: usize = 128;
    let mut end = codes.len();
    while end > 0 && lanes::max(cpu, &codes[end.saturating_sub(STRETCH)..end]) == 0 {
        end = end.saturating_sub(STRETCH);
    }
    let end = codes[..end]
        .iter()
        .rposition(|&code| code != 0)
        .map_or(0, |last| last + 1);
    codes[..end].iter().position(|&code| code != 0).unwrap_or(0)..end
}
