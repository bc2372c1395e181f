//! Holds the NPU's clocks up while it works, and lets them go when it is idle.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::power::Voter;
use super::{Library, Performance, lock};
use crate::{Arch, CallError};

/// A vote that lapses when the NPU is idle, is cast again with its next work, and ends on drop.
pub(super) struct Vote(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` once the vote has ended.
    voter: Option<Voter>,
    is_raised: bool,
    running_calls: usize,
    last_use: Instant,
}

/// The clocks stay up while this lives.
pub struct Busy<'a>(&'a Shared);

impl Vote {
    /// `None` if `performance` leaves the clocks to the system.
    pub fn cast(
        library: &Library,
        performance: Performance,
        arch: Arch,
        idle_time: Duration,
    ) -> Result<Option<Self>, CallError> {
        let Some(voter) = Voter::new(library, performance, arch)? else {
            return Ok(None);
        };
        voter.raise()?;
        let shared = Arc::new(Shared {
            state: Mutex::new(State {
                voter: Some(voter),
                is_raised: true,
                running_calls: 0,
                last_use: Instant::now(),
            }),
            changed: Condvar::new(),
        });
        let watched = shared.clone();
        let timer = std::thread::Builder::new().name("ptero-idle".into());
        // A process that can start no thread still runs, with its clocks up until the vote ends.
        let _ = timer.spawn(move || watched.lower_when_idle(idle_time));
        Ok(Some(Self(shared)))
    }

    /// Raises the clocks if they have been lowered. Otherwise it costs no call of the library.
    pub fn busy(&self) -> Busy<'_> {
        let mut state = lock(&self.0.state);
        state.running_calls += 1;
        if !state.is_raised {
            // The same vote was accepted before, so a failure is the DSP's, and the work reports it.
            state.is_raised = state.voter.as_ref().is_some_and(|it| it.raise().is_ok());
            self.0.changed.notify_one();
        }
        Busy(&self.0)
    }
}

impl Shared {
    fn lower_when_idle(&self, idle_time: Duration) {
        let mut state = lock(&self.state);
        while let Some(voter) = &state.voter {
            let time_left = match state.running_calls {
                0 => idle_time.saturating_sub(state.last_use.elapsed()),
                _ => idle_time,
            };
            if !state.is_raised {
                let woken = self.changed.wait(state);
                state = woken.unwrap_or_else(PoisonError::into_inner);
            } else if time_left.is_zero() {
                voter.lower();
                state.is_raised = false;
            } else {
                let woken = self.changed.wait_timeout(state, time_left);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.running_calls -= 1;
        state.last_use = Instant::now();
    }
}

impl Drop for Vote {
    fn drop(&mut self) {
        lock(&self.0.state).voter = None;
        self.0.changed.notify_one();
    }
}
