//! What a route makes of a request: jobs for the model, and the form of their results.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use super::error::ApiError;
use super::protocol::{Job, Progress};

pub(super) struct Work {
    pub jobs: Vec<Job>,
    pub layout: Box<dyn Layout>,
    pub is_streamed: bool,
}

/// Lays out the progress of a request's jobs, as a stream or as one object.
pub(super) trait Layout {
    /// Returns the server-sent events that tell of `progress`, if there are any.
    fn add(&mut self, progress: Progress) -> String;

    /// The JSON for a request that is not streamed, once all of its jobs are done.
    fn whole(&mut self) -> Option<String>;

    /// Puts an error in the route's own words.
    fn explain(&self, error: ApiError) -> ApiError {
        error
    }
}

/// An id that cannot be guessed, as it gives access to a remembered answer.
pub(super) fn new_id(prefix: &str) -> String {
    let secret = RandomState::new();
    let [high, low] = [0, 1].map(|half| secret.hash_one(half));
    format!("{prefix}{high:016x}{low:016x}")
}

pub(super) fn unix_time() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed();
    elapsed.unwrap_or_default().as_secs()
}
