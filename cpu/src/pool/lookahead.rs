//! Lets workers prefetch weights while the caller runs small operators and memory would be idle.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::prefetch::{LINE, prefetch_line};

/// How many jobs a worker looks ahead.
pub const JOBS_AHEAD: usize = 2;
/// The most that it prefetches: half of a typical second-level cache.
const MAX_BYTES: usize = 512 << 10;
/// Lines between two looks at the gate.
const BURST: usize = 8;

/// What the next jobs will read in equal shares: each one's start, and the length of a share.
#[derive(Default)]
pub struct Announcement([(AtomicPtr<u8>, AtomicUsize); JOBS_AHEAD]);

impl Announcement {
    pub fn set(&self, upcoming: [&[u8]; JOBS_AHEAD], threads: usize) {
        for ((start, share), bytes) in self.0.iter().zip(upcoming) {
            start.store(bytes.as_ptr().cast_mut(), Relaxed);
            share.store(bytes.len() / threads, Relaxed);
        }
    }
}

/// The pointer is only ever prefetched, so it may dangle.
#[derive(Clone, Copy, Default)]
struct Share {
    start: *const u8,
    len: usize,
    done: usize,
}

/// One worker's progress.
#[derive(Default)]
pub struct Lookahead([Share; JOBS_AHEAD]);

impl Lookahead {
    /// Takes on this thread's shares, and keeps the progress in those that it already had.
    pub fn follow(&mut self, announcement: &Announcement, thread: usize) {
        let mut budget = MAX_BYTES;
        self.0 = announcement.0.each_ref().map(|(start, share)| {
            let share = share.load(Relaxed);
            let start = start
                .load(Relaxed)
                .cast_const()
                .wrapping_add(thread * share);
            let known = self.0.iter().find(|known| known.start == start);
            let (len, done) = (share.min(budget), known.map_or(0, |known| known.done));
            budget -= len;
            Share { start, len, done }
        });
    }

    /// Prefetches a little. Returns false if nothing was left.
    pub fn advance(&mut self) -> bool {
        let Some(share) = self.0.iter_mut().find(|share| share.done < share.len) else {
            return false;
        };
        for _ in 0..BURST {
            prefetch_line(share.start.wrapping_add(share.done));
            share.done += LINE;
        }
        true
    }
}
