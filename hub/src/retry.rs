//! When to ask again, on the schedule of `huggingface_hub`.

use std::time::Duration;

use ureq::http::{HeaderMap, StatusCode};

use crate::Hub;

const MAX_RETRIES: u32 = 5;
/// The pause doubles this many times.
const MAX_DOUBLINGS: u32 = 3;
/// A hub that asks for a longer wait is not waited for. Its rate limits last five minutes.
const MAX_WAIT: Duration = Duration::from_secs(360);

pub(crate) fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
}

/// The wait that an answer asks for: `RateLimit: "api";r=0;t=55`, or else `Retry-After: 55`.
pub(crate) fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let parameter = |name| {
        let mut parameters = text("ratelimit")?.split([';', ',']);
        parameters.find_map(|it| it.trim().strip_prefix(name)?.parse().ok())
    };
    let reset = parameter("t=").filter(|_| parameter("r=") == Some(0));
    let seconds = reset.or_else(|| text("retry-after")?.trim().parse().ok());
    seconds.map(Duration::from_secs)
}

/// Counts the failures in a row of one request.
pub(crate) struct Retries<'a> {
    hub: &'a Hub,
    count: u32,
}

impl<'a> Retries<'a> {
    pub fn new(hub: &'a Hub) -> Self {
        Self { hub, count: 0 }
    }

    /// For a request that has something else to fall back on.
    pub fn none(hub: &'a Hub) -> Self {
        let count = MAX_RETRIES;
        Self { hub, count }
    }

    /// Waits for the next try, or returns false if there is to be none.
    pub fn wait(&mut self, what: &str, problem: &str, asked: Option<Duration>) -> bool {
        if self.count == MAX_RETRIES || asked > Some(MAX_WAIT) {
            return false;
        }
        let unit = self.hub.retry_pause;
        let pause = asked.map_or(unit * (1 << self.count.min(MAX_DOUBLINGS)), |it| it + unit);
        self.count += 1;
        (self.hub.notify)(&format!(
            "cannot fetch {what}: {problem}; try {} of {} follows in {} s",
            self.count + 1,
            MAX_RETRIES + 1,
            pause.as_secs()
        ));
        std::thread::sleep(pause);
        true
    }
}
