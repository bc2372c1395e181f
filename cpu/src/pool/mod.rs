//! Threads that share the work of one operator at a time.
//!
//! A token takes hundreds of parallel steps of microseconds each, so workers spin between steps.
//! No step waits for a worker that has not joined it: when the machine is busy and a worker is off
//! its core, the others take its share.

#![allow(unsafe_code)]

mod cores;
mod grid;
mod lookahead;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub(crate) use cores::default_threads;
pub use grid::{Block, Bounds, Grid};
pub use lookahead::JOBS_AHEAD;

use crate::Error;
use lookahead::{Announcement, Lookahead};

/// How long a waiting thread spins before it starts to offer its core to others.
const SPIN: Duration = Duration::from_micros(50);
/// How long it then goes on offering it before it sleeps.
const STAY_AWAKE: Duration = Duration::from_millis(2);

// The gate counts the workers inside a job in its low bits, and the jobs in its high bits.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = 1 << 17;

const FROM_END: u64 = 1 << 32;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps a value out of its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Alone<T>(T);

/// What the caller writes to start a job, in one cache line.
#[derive(Default)]
struct Door {
    gate: AtomicU64,
    job: AtomicPtr<()>,
    upcoming: Announcement,
}

#[derive(Default)]
struct Shared {
    door: Alone<Door>,
    sleepers: AtomicUsize,
    bed: Mutex<()>,
    alarm: Condvar,
    panicked: AtomicBool,
    stop: AtomicBool,
}

impl Shared {
    /// Returns once `ready` holds. Whoever makes it hold calls [`wake`](Self::wake).
    fn wait(&self, ready: impl Fn() -> bool) {
        let mut since = None;
        loop {
            for _ in 0..64 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => {}
                waited if waited < STAY_AWAKE => thread::yield_now(),
                _ => break,
            }
        }
        self.sleepers.fetch_add(1, SeqCst);
        let bed = self.bed.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.alarm.wait_while(bed, |()| !ready()));
        self.sleepers.fetch_sub(1, SeqCst);
    }

    fn wake(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.bed.lock());
            self.alarm.notify_all();
        }
    }

    fn work(&self, thread: usize) {
        let Door {
            gate,
            job,
            upcoming,
        } = &self.door.0;
        let (mut seen, mut ahead) = (0, Lookahead::default());
        loop {
            let is_called = || gate.load(SeqCst) / NEXT_JOB != seen;
            while !is_called() && ahead.advance() {
                std::hint::spin_loop();
            }
            self.wait(is_called);
            if self.stop.load(SeqCst) {
                return;
            }
            let entry = gate.fetch_update(Acquire, Acquire, |gate| {
                (gate & OPEN != 0).then_some(gate + 1)
            });
            let (Ok(state) | Err(state)) = entry;
            seen = state / NEXT_JOB;
            ahead.follow(upcoming, thread);
            if entry.is_ok() {
                // SAFETY: the job was stored before the gate opened, and `Crew::broadcast` keeps it
                // alive until every worker inside has left.
                let job = unsafe { *job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(thread))).is_err() {
                    self.panicked.store(true, SeqCst);
                }
                gate.fetch_sub(1, SeqCst);
                self.wake();
            } else if self.stop.load(SeqCst) {
                return;
            }
        }
    }
}

/// A fixed set of threads, of which the caller is one.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// For each thread, the tasks taken from the start of its share, and above [`FROM_END`] those
    /// taken from its end. Locked by the one caller at work.
    taken: Mutex<Vec<Alone<AtomicU64>>>,
}

impl Pool {
    /// The most threads in a pool.
    pub const MAX_THREADS: usize = 1024;

    /// Starts all threads but the caller's.
    pub fn new(threads: usize) -> Result<Self, Error> {
        if !(1..=Self::MAX_THREADS).contains(&threads) {
            return Err(Error::ThreadCount { threads });
        }
        let mut pool = Pool {
            shared: Arc::default(),
            workers: Vec::new(),
            taken: Mutex::new((0..threads).map(|_| Alone::default()).collect()),
        };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let builder = thread::Builder::new().name(format!("ptero-cpu-{index}"));
            let worker = builder.spawn(move || shared.work(index));
            pool.workers.push(worker.map_err(Error::Spawn)?);
        }
        Ok(pool)
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Takes the threads, after any other caller has finished with them.
    pub fn crew(&self) -> Crew<'_> {
        Crew {
            shared: &self.shared,
            upcoming: Default::default(),
            taken: self.taken.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        self.shared.door.0.gate.fetch_add(NEXT_JOB, SeqCst);
        self.shared.wake();
        for worker in self.workers.drain(..) {
            // A job's panic has already reached its caller.
            let _ = worker.join();
        }
    }
}

/// The sole use of a [`Pool`].
pub struct Crew<'a> {
    shared: &'a Shared,
    /// What the next jobs will read in equal shares. Workers prefetch theirs while they wait.
    pub upcoming: [&'a [u8]; JOBS_AHEAD],
    taken: MutexGuard<'a, Vec<Alone<AtomicU64>>>,
}

impl Crew<'_> {
    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.taken.len()
    }

    /// Calls `work(task, thread)` once for each task in `0..tasks`.
    ///
    /// Each thread starts on its own consecutive share, which keeps its reads sequential, and then
    /// helps with the others', from their ends.
    fn for_each_task(&mut self, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
        let threads = self.threads();
        if tasks <= 1 || threads == 1 || tasks > i32::MAX as usize {
            return (0..tasks).for_each(|task| work(task, 0));
        }
        let taken = self.taken.as_slice();
        taken.iter().for_each(|count| count.0.store(0, Relaxed));
        self.broadcast(&move |thread| {
            for owner in (thread..threads).chain(0..thread) {
                let start = (tasks * owner).div_ceil(threads);
                let end = (tasks * (owner + 1)).div_ceil(threads);
                let step = if owner == thread { 1 } else { FROM_END };
                loop {
                    let taken = taken[owner].0.fetch_add(step, Relaxed);
                    let (first, last) = ((taken % FROM_END) as usize, (taken / FROM_END) as usize);
                    if start + first + last >= end {
                        break;
                    }
                    work(
                        if owner == thread {
                            start + first
                        } else {
                            end - 1 - last
                        },
                        thread,
                    );
                }
            }
        });
    }

    /// Runs `job` here, and at most once on each worker that arrives in time.
    fn broadcast(&self, job: Job) {
        let shared = self.shared;
        let door = &shared.door.0;
        door.job.store((&raw const job).cast_mut().cast(), Relaxed);
        door.upcoming.set(self.upcoming, self.threads());
        door.gate.fetch_add(NEXT_JOB | OPEN, SeqCst);
        shared.wake();
        let result = catch_unwind(AssertUnwindSafe(|| job(0)));
        door.gate.fetch_sub(OPEN, SeqCst);
        shared.wait(|| door.gate.load(SeqCst) & INSIDE == 0);
        let worker_panicked = shared.panicked.load(Relaxed) && shared.panicked.swap(false, SeqCst);
        if let Err(panic) = result {
            resume_unwind(panic);
        }
        assert!(!worker_panicked, "a worker thread panicked");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_element_is_visited_once_even_after_the_workers_slept() {
        for threads in [1, 2, 7] {
            let pool = Pool::new(threads).unwrap();
            let mut visits = vec![0_usize; threads];
            let (mut a, mut b) = (vec![0_u16; 7 * 10], vec![0_u16; 5]);
            for round in 0..300 {
                if round % 100 == 0 {
                    thread::sleep(3 * STAY_AWAKE);
                }
                let grids = [
                    Grid::new(&mut a, 10, 1..6, [2, 3]),
                    Grid::new(&mut b, 1, 0..5, [2, 1]),
                ];
                pool.crew().run(grids, &mut visits, |mut block, visits| {
                    for row in block.rows.clone() {
                        block.row(row).iter_mut().for_each(|count| *count += 1);
                    }
                    *visits += 1;
                });
            }
            assert_eq!(a, [&[0; 10][..], &[300; 50], &[0; 10]].concat());
            assert_eq!(b, [300; 5]);
            assert_eq!(visits.iter().sum::<usize>(), 300 * (3 * 4 + 3));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = Pool::new(3).unwrap();
        let mut data = [0_u8; 64];
        let mut run = |fail: bool| {
            let grid = Grid::flat(&mut data, 0..64, 1);
            pool.crew().run([grid], &mut [(); 3], |mut block, ()| {
                assert!(!fail || block.columns.start != 40);
                block.row(0)[0] = 1;
            });
        };
        assert!(catch_unwind(AssertUnwindSafe(|| run(true))).is_err());
        run(false);
        assert_eq!(data, [1; 64]);
    }
}
