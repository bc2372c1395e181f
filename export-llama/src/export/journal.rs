//! Times the stages, estimates the time left, and remembers what the user was told.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ptero_exir::Graph;
use ptero_problem::Text;

use crate::{Error, Event, Listener};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Read,
    Trial,
    Continue,
    Equalize,
    Sensitivity,
    Solve,
    Locate,
    Twin,
    Verdict,
    Samples,
    Compile,
    Emulate,
    Write,
}

impl Stage {
    /// The key in the report, and the words for the user.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Read => ("read", "reading the model"),
            Self::Trial => ("trial", "compiling one layer as a trial"),
            Self::Continue => ("continue", "letting the model write calibration text"),
            Self::Equalize => ("equalize", "rotating and equalizing"),
            Self::Sensitivity => ("sensitivity", "measuring what each weight's error costs"),
            Self::Solve => ("calibrate", "calibrating and solving the weights"),
            Self::Locate => ("layer_errors", "measuring each layer's error"),
            Self::Twin => ("twin", "packing the twin"),
            Self::Verdict => ("verdict", "comparing the twin with the float model"),
            Self::Samples => ("samples", "letting both models answer"),
            Self::Compile => ("compile", "compiling for the NPU"),
            Self::Emulate => ("emulator", "checking on Qualcomm's emulator"),
            Self::Write => ("write", "writing the files"),
        }
    }
}

pub(super) struct Journal<'a> {
    pub listener: Listener<'a>,
    /// Gets the graph's text after each pass.
    pub dump_folder: Option<PathBuf>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// The seconds that each stage takes on the machine of `docs/performance.md`.
    expected: BTreeMap<Stage, f64>,
    spent: BTreeMap<Stage, f64>,
    current: Option<(Stage, Instant)>,
    warnings: Vec<String>,
    matches: BTreeMap<String, usize>,
    dumps: usize,
}

impl<'a> Journal<'a> {
    pub fn new(listener: Listener<'a>, dump_folder: Option<PathBuf>) -> Self {
        Self {
            listener,
            dump_folder,
            state: RefCell::default(),
        }
    }

    pub fn expect(&self, stages: impl IntoIterator<Item = (Stage, f64)>) {
        self.state.borrow_mut().expected.extend(stages);
    }

    pub fn run<T, E: Into<Error>>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        self.state.borrow_mut().current = Some((stage, start));
        (self.listener)(Event::Stage(stage.names().1));
        self.progress(0.0);
        let result = work();
        *self.state.borrow_mut().spent.entry(stage).or_default() += start.elapsed().as_secs_f64();
        result.map_err(Into::into)
    }

    /// Verifies what the pass `name` gave, so that a fault shows where it was made, and dumps it.
    pub fn pass(&self, name: &str, graph: Graph) -> Result<Graph, Error> {
        if let Some(folder) = &self.dump_folder {
            let dumps = &mut self.state.borrow_mut().dumps;
            let path = folder.join(format!("{dumps:02}-{name}.ir"));
            std::fs::write(&path, graph.to_string()).map_err(Error::io("write", &path))?;
            *dumps += 1;
        }
        ptero_exir::verify(std::slice::from_ref(&graph))?;
        Ok(graph)
    }

    /// The same for each of a program's methods.
    pub fn methods(&self, label: &str, methods: &[Graph]) -> Result<(), Error> {
        let pass = |it: &Graph| self.pass(&format!("{label}.{}", it.name()), it.clone());
        methods.iter().try_for_each(|it| pass(it).map(drop))
    }

    pub fn matched(&self, pattern: &str, count: usize) {
        let matches = &mut self.state.borrow_mut().matches;
        matches.insert(pattern.into(), count);
    }

    pub fn matches(&self) -> BTreeMap<String, usize> {
        self.state.borrow().matches.clone()
    }

    /// Reports the share of the current stage that is done.
    pub fn progress(&self, share: f64) {
        let state = self.state.borrow();
        let Some((current, start)) = state.current.filter(|_| !state.expected.is_empty()) else {
            return;
        };
        let (mut behind, mut ahead, mut spent) = (0.0, 0.0, start.elapsed().as_secs_f64());
        for (&stage, &seconds) in &state.expected {
            if stage == current {
                (behind, ahead) = (behind + seconds * share, ahead + seconds * (1.0 - share));
            } else if stage > current {
                ahead += seconds;
            } else if let Some(taken) = state.spent.get(&stage) {
                (behind, spent) = (behind + seconds, spent + taken);
            }
        }
        let pace = pace(behind, spent);
        (self.listener)(Event::Progress {
            done: behind / (behind + ahead).max(f64::MIN_POSITIVE),
            left: Duration::try_from_secs_f64(ahead * pace.unwrap_or(1.0)).unwrap_or_default(),
            is_measured: pace.is_some(),
        });
    }

    pub fn note(&self, text: impl Into<Text>) {
        (self.listener)(Event::Note(&text.into()));
    }

    pub fn warn(&self, text: impl Into<Text>) {
        let text = text.into();
        (self.listener)(Event::Warning(&text));
        self.state.borrow_mut().warnings.push(text.to_string());
    }

    pub fn warnings(&self) -> Vec<String> {
        self.state.borrow().warnings.clone()
    }

    pub fn seconds(&self) -> BTreeMap<String, f64> {
        let rounded = |(stage, seconds): (&Stage, &f64)| {
            (stage.names().0.into(), (seconds * 1e3).round() / 1e3)
        };
        self.state.borrow().spent.iter().map(rounded).collect()
    }
}

/// How many times as long as the reference this machine takes, once enough work shows it.
fn pace(reference_seconds: f64, spent_seconds: f64) -> Option<f64> {
    const LEAST_SPENT_SECONDS: f64 = 2.0;
    const LEAST_REFERENCE_SECONDS: f64 = 0.5;
    (spent_seconds >= LEAST_SPENT_SECONDS && reference_seconds >= LEAST_REFERENCE_SECONDS)
        .then(|| spent_seconds / reference_seconds)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn the_time_left_follows_the_measured_pace() {
        let heard = Mutex::new(Vec::new());
        let listener = |event: Event<'_>| {
            if let Event::Progress {
                left, is_measured, ..
            } = event
            {
                heard
                    .lock()
                    .unwrap()
                    .push(is_measured.then_some(left.as_secs()));
            }
        };
        let journal = Journal::new(&listener, None);
        journal.expect([(Stage::Continue, 3.0), (Stage::Solve, 117.0)]);
        journal.run(Stage::Continue, || Ok::<_, Error>(())).unwrap();
        // This machine took four times as long as the reference.
        journal
            .state
            .borrow_mut()
            .spent
            .insert(Stage::Continue, 12.0);
        journal.run(Stage::Solve, || Ok::<_, Error>(())).unwrap();
        let heard = heard.lock().unwrap().clone();
        let [None, Some(seconds)] = heard[..] else {
            panic!("{heard:?}");
        };
        assert!((4 * 117..5 * 117).contains(&seconds), "{seconds}");
    }
}
