//! Times the stages, estimates the time left, and remembers what the user was told.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ptero_exir::Graph;
use ptero_problem::Text;

use crate::error::Error;
use crate::event::{Event, Listener};
use crate::network::Network;

/// The stages of an export, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// Finding and hashing the weights.
    Read,
    /// Compiling a small part.
    Trial,
    /// Letting the network make samples of its own.
    Continue,
    /// The passes on the float graph.
    Equalize,
    /// The backward pass.
    Sensitivity,
    /// Calibrating, and rounding the weights.
    Solve,
    /// Measuring each layer's error.
    Locate,
    /// Packing the twin.
    Twin,
    /// Comparing the twin with the float network.
    Check,
    /// Making results for a person to compare.
    Samples,
    /// Recording the twin's answers, which a device is later held against.
    Probe,
    /// Compiling for the NPU.
    Compile,
    /// Running Qualcomm's emulator.
    Emulate,
    /// Writing the files.
    Write,
}

impl Stage {
    /// The words of its [`Event::Stage`].
    pub fn doing(self) -> &'static str {
        self.names().1
    }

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
            Self::Check => ("verdict", "comparing the twin with the float model"),
            Self::Samples => ("samples", "letting both models answer"),
            Self::Probe => ("probe", "recording the answers for a device's self-test"),
            Self::Compile => ("compile", "compiling for the NPU"),
            Self::Emulate => ("emulator", "checking on Qualcomm's emulator"),
            Self::Write => ("write", "writing the files"),
        }
    }
}

/// The progress log of an export, which passes all that happens on to a [`Listener`].
pub struct Log<'a> {
    listener: Listener<'a>,
    /// Gets the graph's text after each pass.
    dump_folder: Option<PathBuf>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The seconds that each stage takes on the machine of `docs/performance.md`.
    expected: BTreeMap<Stage, f64>,
    spent: BTreeMap<Stage, f64>,
    current: Option<(Stage, Instant)>,
    warnings: Vec<String>,
    dumps: usize,
}

impl<'a> Log<'a> {
    /// With a `dump_folder`, the graph's text is written there after each pass.
    pub fn new(listener: Listener<'a>, dump_folder: Option<PathBuf>) -> Self {
        Self {
            listener,
            dump_folder,
            state: Mutex::default(),
        }
    }

    /// Who hears the events.
    pub fn listener(&self) -> Listener<'a> {
        self.listener
    }

    /// Announces `stage`, and times `work` as part of it.
    pub fn run<T, E: Into<Error>>(
        &self,
        stage: Stage,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, Error> {
        self.time(stage, work).map_err(Into::into)
    }

    /// Like [`Self::run`], for work with any result.
    pub fn time<T>(&self, stage: Stage, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        self.state().current = Some((stage, start));
        (self.listener)(Event::Stage(stage.doing()));
        self.progress(0.0);
        let result = work();
        *self.state().spent.entry(stage).or_default() += start.elapsed().as_secs_f64();
        result
    }

    /// Verifies what the pass `name` gave, so that a fault shows where it was made, and dumps it.
    pub fn pass(&self, name: &str, graph: Graph) -> Result<Graph, Error> {
        if let Some(folder) = &self.dump_folder {
            let dumps = &mut self.state().dumps;
            let path = folder.join(format!("{dumps:02}-{name}.ir"));
            ptero_files::write(&path, graph.to_string()).map_err(Error::io("write", &path))?;
            *dumps += 1;
        }
        ptero_exir::verify(std::slice::from_ref(&graph))?;
        Ok(graph)
    }

    /// Reports the share of the current stage that is done.
    pub fn progress(&self, share: f64) {
        let state = self.state();
        let Some((current, start)) = state.current.filter(|_| !state.expected.is_empty()) else {
            return;
        };
        let mut behind = 0.0;
        let mut ahead = 0.0;
        let mut spent = start.elapsed().as_secs_f64();
        for (&stage, &seconds) in &state.expected {
            if stage == current {
                behind += seconds * share;
                ahead += seconds * (1.0 - share);
            } else if stage > current {
                ahead += seconds;
            } else if let Some(taken) = state.spent.get(&stage) {
                behind += seconds;
                spent += taken;
            }
        }
        drop(state);
        let pace = pace(behind, spent);
        (self.listener)(Event::Progress {
            done: behind / (behind + ahead).max(f64::MIN_POSITIVE),
            left: Duration::try_from_secs_f64(ahead * pace.unwrap_or(1.0)).unwrap_or_default(),
            is_measured: pace.is_some(),
        });
    }

    /// Says something that the user should know.
    pub fn note(&self, text: impl Into<Text>) {
        (self.listener)(Event::Note(&text.into()));
    }

    /// Says something that may be a mistake, and keeps it for the report.
    pub fn warn(&self, text: impl Into<Text>) {
        let text = text.into();
        (self.listener)(Event::Warning(&text));
        self.state().warnings.push(text.to_string());
    }

    /// Adds to the seconds that the stages are expected to take.
    pub(crate) fn expect(&self, stages: impl IntoIterator<Item = (Stage, f64)>) {
        for (stage, seconds) in stages {
            *self.state().expected.entry(stage).or_default() += seconds;
        }
    }

    /// [`Self::pass`] for each of a program's methods.
    pub(crate) fn methods(&self, label: &str, methods: &[Network]) -> Result<(), Error> {
        for graph in methods.iter().map(Network::graph) {
            self.pass(&format!("{label}.{}", graph.name()), graph.clone())?;
        }
        Ok(())
    }

    pub(crate) fn dumps_passes(&self) -> bool {
        self.dump_folder.is_some()
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.state().warnings.clone()
    }

    pub(crate) fn seconds(&self) -> BTreeMap<String, f64> {
        let rounded = |(stage, seconds): (&Stage, &f64)| {
            (stage.names().0.into(), (seconds * 1e3).round() / 1e3)
        };
        self.state().spent.iter().map(rounded).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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
        let log = Log::new(&listener, None);
        log.expect([(Stage::Continue, 3.0), (Stage::Solve, 117.0)]);
        log.run(Stage::Continue, || Ok::<_, Error>(())).unwrap();
        // This machine took four times as long as the reference.
        log.state().spent.insert(Stage::Continue, 12.0);
        log.run(Stage::Solve, || Ok::<_, Error>(())).unwrap();
        let heard = heard.lock().unwrap().clone();
        let [None, Some(seconds)] = heard[..] else {
            panic!("{heard:?}");
        };
        assert!((4 * 117..5 * 117).contains(&seconds), "{seconds}");
    }
}
