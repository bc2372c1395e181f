//! Recording where the time goes.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Collects [`Event`]s from the methods that were loaded with it. Clones share the record.
#[derive(Clone, Debug)]
pub struct Profiler {
    epoch: Instant,
    events: Arc<Mutex<Vec<Event>>>,
}

/// A span of time. Operators lie within their delegate, and instructions within their method.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What took the time.
    pub kind: EventKind,
    /// The method that it belongs to.
    pub method: String,
    /// The name of the method, the operator or the backend.
    pub name: String,
    /// The position of the instruction in the method, if the event is within one.
    pub instruction: Option<usize>,
    /// When it began, counted from the profiler's creation.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

/// What an [`Event`] measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EventKind {
    /// Loading a method.
    Load,
    /// One call of a method.
    Method,
    /// One call of a delegate.
    Delegate,
    /// An operator outside the delegates.
    Kernel,
    /// An operator within a delegate, as the delegate reports it.
    Operator,
}

impl Profiler {
    /// An empty record whose clock starts now.
    pub fn new() -> Self {
        Self {
            epoch: Instant::now(),
            events: Arc::default(),
        }
    }

    /// Removes and returns the events so far. An event comes after those within it.
    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.events.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn start<'a>(&'a self, method: &'a str, instruction: Option<usize>) -> Timer<'a> {
        Timer {
            profiler: self,
            method,
            instruction,
            start: self.epoch.elapsed(),
        }
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

/// An event that has begun.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timer<'a> {
    profiler: &'a Profiler,
    method: &'a str,
    instruction: Option<usize>,
    start: Duration,
}

impl Timer<'_> {
    pub fn stop(self, kind: EventKind, name: &str) {
        self.record(
            kind,
            name,
            self.profiler.epoch.elapsed().saturating_sub(self.start),
        );
    }

    fn record(&self, kind: EventKind, name: &str, duration: Duration) {
        let Self {
            profiler,
            method,
            instruction,
            start,
        } = *self;
        let event = Event {
            kind,
            method: method.into(),
            name: name.into(),
            instruction,
            start,
            duration,
        };
        profiler
            .events
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(event);
    }
}

/// Lets a delegate report the time of its operators.
#[derive(Debug)]
pub struct OperatorLog<'a>(pub(crate) Timer<'a>);

impl OperatorLog<'_> {
    /// Records an operator. Devices give durations and no start times, so operators are laid end
    /// to end from the start of the call.
    pub fn record(&mut self, name: &str, duration: Duration) {
        self.0.record(EventKind::Operator, name, duration);
        self.0.start = self.0.start.saturating_add(duration);
    }
}
