//! Shows an export's events on stderr: a bar on a terminal, and one line a stage elsewhere.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{
    HumanBytes, HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle,
};
use ptero_export_llama::Event;
use ptero_pipeline::Stage;
use ptero_runner_llama::cli::{console, supervisor, with_flags};

use crate::allocator;

const STEPS: u64 = 1000;

pub struct Progress {
    bar: ProgressBar,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What the user is told is going on.
    doing: String,
    is_announced: bool,
}

/// When the work is expected to end. The bar counts down to it between two estimates.
static END: Mutex<Option<Instant>> = Mutex::new(None);

impl Progress {
    pub fn new() -> Self {
        let left = |_: &ProgressState, out: &mut dyn std::fmt::Write| {
            if let Ok(Some(end)) = END.lock().as_deref() {
                let left = end
                    .saturating_duration_since(Instant::now())
                    .max(Duration::from_secs(2));
                let _ = write!(out, "about {:#} left", HumanDuration(left));
            }
        };
        let style = ProgressStyle::with_template("[{bar:24}] {elapsed:>3} {wide_msg} {left}")
            .expect("a valid template");
        let bar =
            ProgressBar::new(STEPS).with_style(style.progress_chars("=> ").with_key("left", left));
        bar.enable_steady_tick(Duration::from_millis(500));
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            state: Mutex::default(),
        }
    }

    pub fn show(&self, event: Event<'_>) {
        match event {
            Event::Stage(doing) => {
                supervisor::step(doing);
                allocator::release_free_memory();
                if doing == Stage::Compile.doing() || doing == Stage::Emulate.doing() {
                    allocator::keep_no_free_memory();
                } else {
                    allocator::keep_free_memory();
                }
                self.announce(None);
                self.begin(doing);
            }
            Event::Progress {
                done,
                left,
                is_measured,
                ..
            } => {
                let left = is_measured.then_some(left);
                self.announce(left);
                self.bar.set_position((done * STEPS as f64) as u64);
                if let Ok(mut end) = END.lock() {
                    *end = left.and_then(|left| Instant::now().checked_add(left));
                }
            }
            Event::Download {
                file, done, total, ..
            } => {
                self.begin(&format!("downloading {file} ({})", HumanBytes(total)));
                self.announce(None);
                self.bar
                    .set_position(done.saturating_mul(STEPS) / total.max(1));
            }
            Event::Note(text) => self.bar.suspend(|| console::note(with_flags(text))),
            Event::Warning(text) => self.bar.suspend(|| console::warn(with_flags(text))),
            Event::Temporary(path) => supervisor::remove_at_exit(path),
            _ => {}
        }
    }

    fn begin(&self, doing: &str) {
        if let Some(mut state) = self.state.lock().ok().filter(|state| state.doing != doing) {
            (state.doing, state.is_announced) = (doing.to_owned(), false);
            self.bar.set_message(doing.to_owned());
        }
    }

    /// Gives the current stage its line, once, where there is no bar.
    fn announce(&self, left: Option<Duration>) {
        let state = self.state.lock().ok().filter(|_| self.bar.is_hidden());
        if let Some(mut state) =
            state.filter(|state| !state.is_announced && !state.doing.is_empty())
        {
            state.is_announced = true;
            match left.filter(|left| left.as_secs() >= 2) {
                Some(left) => console::say(format_args!(
                    "{} (about {} left)",
                    state.doing,
                    HumanDuration(left)
                )),
                None => console::say(&state.doing),
            }
        }
    }
}
