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
    #[non_exhaustive]
    Progress {
        /// The share of the whole that is done, from 0 to 1.
        done: f64,
        /// An estimate of the time left.
        left: Duration,
        /// Whether `left` follows this machine's pace. At first it is another machine's time.
        is_measured: bool,
    },
    /// Part of a file has arrived from the hub.
    #[non_exhaustive]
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

pub(crate) fn downloads(listener: Listener<'_>) -> impl Fn(&str, u64, u64) {
    move |file, done, total| listener(Event::Download { file, done, total })
}

pub(crate) fn data_set_events(listener: Listener<'_>) -> impl Fn(ptero_datasets::Event<'_>) {
    use ptero_datasets::Event::{Download, Note, Warning};
    move |event| match event {
        Download { file, done, total } => listener(Event::Download { file, done, total }),
        Note(text) => listener(Event::Note(&text.into())),
        Warning(text) => listener(Event::Warning(&text.into())),
    }
}
