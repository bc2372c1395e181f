//! The observers of a prepared graph, which batches on several threads may feed at once.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::matrix::{median, vectorized};
use crate::observer::extremes;
use crate::sweep::check_finite;
use crate::{Error, HistogramObserver, MinMaxObserver, Observer, Width};

/// One for each group of values that share an encoding.
pub(crate) struct Watchers(Vec<Watcher>);

/// The least and the greatest value that one batch gave each group with a [`MinMaxObserver`].
#[derive(Default)]
pub(crate) struct Extremes(HashMap<usize, (f32, f32)>);

struct Watcher {
    observer: Mutex<Box<dyn Observer>>,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    MinMax,
    Histogram,
    /// A user's own, which may depend on the order of the batches.
    Custom,
}

impl Watcher {
    fn new(observer: impl Observer + 'static, kind: Kind) -> Self {
        let observer = Mutex::new(Box::new(observer) as _);
        Self { observer, kind }
    }

    fn lock(&self) -> MutexGuard<'_, Box<dyn Observer>> {
        self.observer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watchers {
    pub fn for_widths(widths: impl Iterator<Item = Width>) -> Self {
        let watcher = |width| match width {
            Width::U8 => Watcher::new(HistogramObserver::default(), Kind::Histogram),
            Width::U16 => Watcher::new(MinMaxObserver::default(), Kind::MinMax),
        };
        Self(widths.map(watcher).collect())
    }

    pub fn replace(&mut self, group: usize, observer: impl Observer + 'static) {
        self.0[group] = Watcher::new(observer, Kind::Custom);
    }

    pub fn need_order(&self) -> bool {
        self.0.iter().any(|it| it.kind == Kind::Custom)
    }

    /// Fails if the value `name` holds infinity or NaN. What goes to `pending` counts only once it
    /// is [admitted](Self::admit).
    pub fn observe(
        &self,
        group: usize,
        name: &str,
        values: &[f32],
        pending: &mut Extremes,
    ) -> Result<(), Error> {
        // In pieces that stay in the cache between the two looks.
        for piece in values.chunks(1 << 13) {
            check_finite(name, piece)?;
            if self.0[group].kind == Kind::MinMax {
                let known = pending.0.entry(group).or_insert((piece[0], piece[0]));
                *known = vectorized(
                    #[inline(always)]
                    || extremes(piece, *known),
                );
            } else {
                self.0[group].lock().observe(piece);
            }
        }
        Ok(())
    }

    /// Lets `batches` set the ranges, except for a rare one in which a residual stream is massive.
    /// A token that repeats the first becomes so, at a position where nothing scales it down. It is
    /// better clipped than all others rounded coarsely. `streams` are the groups that norms read.
    pub fn admit(&self, batches: &[Extremes], streams: &[usize]) {
        const MASSIVE: f32 = 16.0;
        let mut is_stray = vec![false; batches.len()];
        for stream in streams {
            let peak = |it: &Extremes| it.0.get(stream).map_or(0.0, |(low, high)| high.max(-low));
            let peaks: Vec<f32> = batches.iter().map(peak).collect();
            let limit = MASSIVE * median(&peaks);
            (is_stray.iter_mut().zip(peaks)).for_each(|(is_stray, peak)| *is_stray |= peak > limit);
        }
        let are_rare = 2 * is_stray.iter().filter(|&&it| it).count() < batches.len();
        for (batch, _) in
            (batches.iter().zip(is_stray)).filter(|(_, is_stray)| !(are_rare && *is_stray))
        {
            for (&group, &(low, high)) in &batch.0 {
                self.0[group].lock().observe(&[low, high]);
            }
        }
    }

    pub fn range(&self, group: usize, width: Width, symmetric: bool) -> Option<(f32, f32)> {
        self.0[group].lock().range(width, symmetric)
    }
}
