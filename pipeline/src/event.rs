//! How long work tells its caller what is going on.

use std::path::Path;
use std::time::Duration;

use ptero_problem::Text;

/// Something that happened during an export or an evaluation.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A stage begins. The text fits after "while", as in "compiling for the NPU".
    Stage(&'a str),
    /// The work has advanced.
    Progress {
        /// The share of the whole that is done, from 0 to 1.
        done: f64,
        /// An estimate of the time left.
        left: Duration,
        /// Whether `left` follows this machine's pace. At first it is another machine's time.
        is_measured: bool,
    },
    /// Part of a file has arrived from the hub.
    Download {
        /// The file's name.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// All its bytes.
        total: u64,
    },
    /// Something that the user should know.
    Note(&'a Text),
    /// Something that may be a mistake.
    Warning(&'a Text),
    /// A file or folder is about to be made that must not outlive the work. It is removed on
    /// success and on an error; a caller that handles signals should remove it then.
    Temporary(&'a Path),
}

/// Receives [`Event`]s. `&|_| {}` ignores them.
pub type Listener<'a> = &'a (dyn Fn(Event<'_>) + Sync);

/// A size for people, in decimal units.
pub fn size_text(bytes: u64) -> String {
    match bytes as f64 {
        size @ ..1e6 => format!("{:.0} kB", size / 1e3),
        size @ ..1e9 => format!("{:.0} MB", size / 1e6),
        size => format!("{:.1} GB", size / 1e9),
    }
}
