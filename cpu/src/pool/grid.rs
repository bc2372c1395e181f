//! Hands disjoint blocks of an output to the threads.

use std::marker::PhantomData;
use std::ops::Range;

use super::Crew;

/// Part of a row-major matrix, cut into blocks.
pub struct Grid<'a, T> {
    data: *mut T,
    row_len: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    block: [usize; 2],
    across: usize,
    down: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: a shared grid only gives out blocks, each to one thread.
unsafe impl<T: Send> Sync for Grid<'_, T> {}

impl<'a, T> Grid<'a, T> {
    /// Cuts `rows` of `data` into blocks of `[height, width]`.
    pub fn new(data: &'a mut [T], row_len: usize, rows: Range<usize>, block: [usize; 2]) -> Self {
        Self::window(data, row_len, rows, 0..row_len, block)
    }

    /// Cuts `range` of `data` into pieces of `len`, which are the columns of row 0.
    pub fn flat(data: &'a mut [T], range: Range<usize>, len: usize) -> Self {
        let row_len = data.len();
        Self::window(data, row_len, 0..1, range, [1, len])
    }

    /// Cuts the given rows and columns of `data` into blocks of `[height, width]`.
    pub fn window(
        data: &'a mut [T],
        row_len: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        block: [usize; 2],
    ) -> Self {
        assert!(rows.end.saturating_mul(row_len) <= data.len() && columns.end <= row_len);
        let block = block.map(|size| size.max(1));
        let across = columns.len().div_ceil(block[1]);
        Grid {
            data: data.as_mut_ptr(),
            row_len,
            down: rows.len().div_ceil(block[0]),
            rows,
            columns,
            block,
            across,
            borrow: PhantomData,
        }
    }

    /// # Safety
    /// `band` and `column` are below `down` and `across`, and no other block there is alive.
    unsafe fn block(&self, grid: usize, band: usize, column: usize) -> Block<'_, T> {
        let part = |whole: &Range<usize>, index: usize, size: usize| {
            let start = whole.start + index * size;
            start..whole.end.min(start.saturating_add(size))
        };
        let bounds = Bounds {
            grid,
            rows: part(&self.rows, band, self.block[0]),
            columns: part(&self.columns, column, self.block[1]),
        };
        Block { of: self, bounds }
    }
}

/// Where a [`Block`] lies.
pub struct Bounds {
    /// The index of its grid.
    pub grid: usize,
    /// Its rows in the matrix.
    pub rows: Range<usize>,
    /// Its columns in the matrix.
    pub columns: Range<usize>,
}

/// A rectangle of a [`Grid`] that one thread may write.
pub struct Block<'a, T> {
    of: &'a Grid<'a, T>,
    bounds: Bounds,
}

/// The bounds can be read but not changed.
impl<T> std::ops::Deref for Block<'_, T> {
    type Target = Bounds;

    fn deref(&self) -> &Bounds {
        &self.bounds
    }
}

impl<T> Block<'_, T> {
    /// This block's columns of a row of the matrix.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let start = row * self.of.row_len + self.columns.start;
        // SAFETY: the block lies within the borrowed matrix, and no other block overlaps it.
        unsafe { std::slice::from_raw_parts_mut(self.of.data.add(start), self.columns.len()) }
    }

    /// The same for `N` rows from `first` on. Those past the block's end are empty.
    pub fn rows_from<const N: usize>(&mut self, first: usize) -> [&mut [T]; N] {
        assert!(self.rows.contains(&first));
        std::array::from_fn(|index| {
            if index >= self.rows.end - first {
                return &mut [][..];
            }
            let start = (first + index) * self.of.row_len + self.columns.start;
            // SAFETY: as in `row`, and the columns of two rows do not overlap.
            unsafe { std::slice::from_raw_parts_mut(self.of.data.add(start), self.columns.len()) }
        })
    }
}

/// One value for each thread.
struct PerThread<S>(*mut S);

// SAFETY: each thread reaches only its own value.
unsafe impl<S: Send> Sync for PerThread<S> {}

impl<S> PerThread<S> {
    fn get(&self, thread: usize) -> *mut S {
        self.0.wrapping_add(thread)
    }
}

impl Crew<'_> {
    /// Calls `work` on every block of `grid`.
    pub fn for_each<T: Send>(&mut self, grid: Grid<T>, work: impl Fn(Block<T>) + Sync) {
        // A vector of units allocates nothing.
        let mut locals = vec![(); self.threads()];
        self.run([grid], &mut locals, |block, ()| work(block));
    }

    /// Calls `work` on every block of `grids`, with the calling thread's element of `locals`.
    /// The grids that are not empty have equally many blocks from top to bottom.
    pub fn run<T: Send, S: Send, const N: usize>(
        &mut self,
        grids: [Grid<T>; N],
        locals: &mut [S],
        work: impl Fn(Block<T>, &mut S) + Sync,
    ) {
        assert_eq!(locals.len(), self.threads());
        let locals = PerThread(locals.as_mut_ptr());
        let down = grids[0].down;
        assert!(
            grids
                .iter()
                .all(|grid| grid.down == down || grid.across == 0)
        );
        let across: usize = grids.iter().map(|grid| grid.across).sum();
        self.for_each_task(down * across, &move |task, thread| {
            // Tasks go through all grids side by side, so a thread's share is a band of rows.
            let (band, mut column, mut grid) = (task / across, task % across, 0);
            while column >= grids[grid].across {
                column -= grids[grid].across;
                grid += 1;
            }
            // SAFETY: each task runs once, and a thread runs one task at a time.
            let (block, local) = unsafe {
                (
                    grids[grid].block(grid, band, column),
                    &mut *locals.get(thread),
                )
            };
            work(block, local);
        });
    }
}
