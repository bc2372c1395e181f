//! The operators, each prepared once for its shapes and encodings.
//!
//! Arithmetic reads and writes codes stored as `u16`; the plan widens and narrows around it.

pub mod attention;
pub mod copy;
pub mod elementwise;
pub mod grouped;
pub mod linear;
pub mod matmul;
pub mod product;
pub mod rowwise;
mod walk;
pub mod window;

use std::ops::Range;

use crate::Aligned;
use crate::Error;
use crate::pool::{Crew, Grid};
use crate::simd::Cpu;
use crate::simd::dot::TILE_PANELS;
use crate::simd::finish::Terms;
use product::Product;

/// Elements of light work that are worth handing to another thread.
const GRAIN: usize = 8192;

/// What an operator runs with.
pub struct Context<'a> {
    pub cpu: Cpu,
    pub crew: Crew<'a>,
    /// Written before a parallel step, and read by all of its threads.
    pub shared: &'a mut Aligned,
    /// One for each thread.
    pub locals: &'a mut [Local],
}

impl Context<'_> {
    /// Tells each thread that its panels hold nothing of the step that starts.
    fn forget_packed(&mut self) {
        self.locals.iter_mut().for_each(|local| local.packed = None);
    }

    /// Calls `work(first element, elements, scratch)` on pieces of `out[span]` that hold whole
    /// multiples of `unit`.
    fn pieces<T: Send>(
        &mut self,
        out: &mut [T],
        span: Range<usize>,
        unit: usize,
        work: impl Fn(usize, &mut [T], &mut Local) + Sync,
    ) {
        let grid = Grid::flat(out, span, GRAIN.next_multiple_of(unit));
        self.crew.run([grid], self.locals, |mut block, local| {
            work(block.columns.start, block.row(0), local);
        });
    }
}

/// The bytes of scratch memory that operators need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub shared: usize,
    pub panels: [usize; 2],
    pub staged: usize,
    pub codes: usize,
}

impl Needs {
    pub fn max(self, other: Needs) -> Needs {
        Needs {
            shared: self.shared.max(other.shared),
            panels: [0, 1].map(|i| self.panels[i].max(other.panels[i])),
            staged: self.staged.max(other.staged),
            codes: self.codes.max(other.codes),
        }
    }

    /// The bytes that one thread needs.
    pub fn local(&self) -> u64 {
        let parts = [self.panels[0], self.panels[1], self.staged, self.codes];
        parts
            .iter()
            .fold(0, |sum, &bytes| sum.saturating_add(bytes as u64))
    }
}

/// One thread's scratch memory.
#[repr(align(128))]
pub struct Local {
    panels: [Aligned; 2],
    /// What the running operator has left in `panels`.
    packed: Option<usize>,
    /// The address at which this thread last stopped reading weights.
    stream_end: usize,
    staged: Aligned,
    codes: Aligned,
    product: Product,
    terms: [Terms; TILE_PANELS],
}

impl Local {
    pub fn new(needs: &Needs) -> Result<Local, Error> {
        Ok(Local {
            panels: [
                Aligned::new(needs.panels[0])?,
                Aligned::new(needs.panels[1])?,
            ],
            packed: None,
            stream_end: 0,
            staged: Aligned::new(needs.staged)?,
            codes: Aligned::new(needs.codes)?,
            product: Product::ZERO,
            terms: bytemuck::Zeroable::zeroed(),
        })
    }
}
