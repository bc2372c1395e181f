//! The product of two activations.

use super::product::{Factors, Operand};
use super::{Context, Needs};
use crate::code::Code;
use crate::pool::Grid;
use crate::simd::Strided;
use crate::simd::dot::TILE_ROWS;

/// Rows that a thread takes at a time.
const BLOCK_ROWS: usize = 4 * TILE_ROWS;

/// `[groups, rows, depth]` times `[groups, depth, columns]`.
#[derive(Debug)]
pub struct MatMul {
    pub factors: Factors,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl MatMul {
    fn operand(&self) -> Operand {
        Operand::new(self.factors, self.depth, self.columns)
    }

    pub fn needs(&self) -> Needs {
        self.operand().needs(0)
    }

    pub fn run<T: Code>(&self, context: &mut Context, left: &[u16], right: &[T], out: &mut [u16]) {
        let (cpu, operand) = (context.cpu, self.operand());
        let group_len = self.rows * self.columns;
        let groups = 0..out.len() / group_len;
        let grid = Grid::new(out, group_len, groups, [1, BLOCK_ROWS * self.columns]);
        context.forget_packed();
        context
            .crew
            .run([grid], context.locals, |mut block, local| {
                let group = block.rows.start;
                let memory = &mut local.panels[0];
                if local.packed.replace(group) != Some(group) {
                    let source = Strided {
                        codes: &right[group * self.depth * self.columns..],
                        stride: self.columns,
                        rows: self.depth,
                        columns: self.columns,
                    };
                    operand.place(cpu, source, [0, 0], memory);
                    operand.seal(cpu, memory, &mut local.staged, &mut local.product);
                }
                let mut row = group * self.rows + block.columns.start / self.columns;
                for out in block.row(group).chunks_mut(TILE_ROWS * self.columns) {
                    let count = out.len() / self.columns;
                    let staged = local.staged.get_mut(count * operand.depth);
                    let mut offsets = [0.0; TILE_ROWS];
                    let rows = &left[row * self.depth..][..count * self.depth];
                    self.factors
                        .stage_rows(cpu, rows, staged, &mut offsets[..count]);
                    row += count;
                    let rows = (&*staged, &offsets[..count]);
                    operand.multiply(
                        cpu,
                        memory,
                        rows,
                        &mut local.product,
                        self.columns,
                        (out, self.columns),
                    );
                }
            });
    }
}
