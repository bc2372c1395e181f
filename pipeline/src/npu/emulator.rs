//! Runs every method on Qualcomm's emulator, which keeps the twin honest.

use std::sync::{Mutex, MutexGuard, PoisonError};

use ptero_problem::problem;

use super::{Subject, layer_outputs, recompile};
use crate::error::Error;
use crate::kind::Case;
use crate::quality::{self, Comparison};
use crate::report::Report;
use crate::twin::Lowered;
use crate::worker::{Emulator, PROGRAM_FILE};

/// The check of a network's methods, which several threads may work on.
pub(super) struct Checks<'a> {
    subject: Subject<'a>,
    /// Without these binaries, each method is compiled a second time.
    exported: Option<&'a Lowered>,
    cases: &'a [Case<'a>],
    state: Mutex<State<'a>>,
}

struct State<'a> {
    report: &'a mut Report,
    /// The methods that no thread has taken. The last has the head, takes longest, and goes first.
    waiting: Vec<usize>,
    done: Vec<Checked<'a>>,
}

/// What the emulator gave for one method.
struct Checked<'a> {
    index: usize,
    /// Words for the part of it that the emulator ran, unless that is all.
    part: String,
    cases: Vec<(&'a Case<'a>, Comparison)>,
}

impl<'a> Checks<'a> {
    pub fn new(
        subject: Subject<'a>,
        exported: Option<&'a Lowered>,
        cases: &'a [Case<'a>],
        report: &'a mut Report,
    ) -> Self {
        let state = Mutex::new(State {
            report,
            waiting: (0..subject.methods.len()).collect(),
            done: Vec::new(),
        });
        Self {
            subject,
            exported,
            cases,
            state,
        }
    }

    /// Checks methods until none is waiting. Each thread has a `name` for its folders. `progress`
    /// hears the share that is done.
    pub fn work(&self, name: &str, progress: impl Fn(f64)) -> Result<(), Error> {
        let file_prefix = format!("{}{name}.", self.subject.context.file_prefix);
        let mut subject = self.subject;
        subject.context.file_prefix = &file_prefix;
        let outcome = self.take_turns(subject, progress);
        outcome.inspect_err(|_| self.give_up())
    }

    /// Lets no further method begin.
    pub fn give_up(&self) {
        self.state().waiting.clear();
    }

    fn take_turns(&self, subject: Subject, progress: impl Fn(f64)) -> Result<(), Error> {
        let folder = subject.context.folder("emulator")?;
        let program = folder.join(PROGRAM_FILE);
        if let Some(exported) = self.exported {
            exported.write_alone(&program, |method, it| subject.kind.add_metadata(method, it))?;
        }
        for index in std::iter::from_fn(|| self.state().waiting.pop()) {
            let graph = subject.methods[index].graph();
            let (name, part) = match self.exported {
                Some(_) => (graph.name(), String::new()),
                None => recompile::write_share(subject, index, &program)?,
            };
            let emulator = Emulator {
                worker: &subject.npu.worker,
                folder: &folder,
                graph,
                name,
            };
            let own = self.cases.iter().filter(|it| it.method == graph.name());
            let cases = own.map(|case| Ok((case, self.run(case, &emulator)?)));
            let cases = cases.collect::<Result<_, Error>>()?;
            self.state().done.push(Checked { index, part, cases });
            let done = self.state().done.len();
            progress(done as f64 / subject.methods.len() as f64);
        }
        std::fs::remove_dir_all(&folder).map_err(Error::io("remove", &folder))
    }

    /// One row can be far off by chance, so a case that seems to fail gets all its calls.
    fn run(&self, case: &Case, emulator: &Emulator) -> Result<Comparison, Error> {
        let measure = self.state().report.measure;
        let mut rows = case.calls.run(emulator)?;
        let first = Comparison::of(measure, case, &rows);
        let failures = first.failures(case, self.subject.context.options, self.state().report);
        if !failures.is_empty() {
            rows = case.calls.run_all(emulator)?.unwrap_or(rows);
        }
        case.calls.report(&rows, self.state().report);
        Ok(Comparison::of(measure, case, &rows))
    }

    fn state(&self) -> MutexGuard<'_, State<'a>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts the figures and any failure into the report, once all methods are checked.
    pub fn record(self) -> Result<(), Error> {
        let Self { subject, cases, .. } = self;
        let state = self.state.into_inner();
        let State {
            report, mut done, ..
        } = state.unwrap_or_else(PoisonError::into_inner);
        let context = subject.context;
        let has_twin = context.plan.recipe.quantization().is_some();
        report.emulator_ran = Some(match self.exported {
            Some(_) => "the exported binaries".into(),
            None => "a second compile of each method, without shared weights".into(),
        });
        let mut all = Comparison::new(report.measure);
        let mut by_position = Vec::new();
        let mut suspect = None;
        done.sort_by_key(|it| it.index);
        for (method, Checked { part, cases, .. }) in subject.methods.iter().zip(done) {
            let name = method.graph().name();
            let mut own = Comparison::new(report.measure);
            let mut positions = Vec::new();
            for (case, found) in cases {
                for failure in found.failures(case, context.options, report) {
                    suspect.get_or_insert((method, case));
                    report.fail(failure);
                }
                own.merge(&found);
                positions.extend(case.position.map(|it| it.to_string()));
                by_position.push((case.position.unwrap_or(0), found.from_float));
            }
            if own.from_float.rows() == 0 {
                return Err(Error::Mismatch(problem!(
                    "the quality check has no case for the method `{name}`"
                )));
            }
            let start = match positions.join(" and ") {
                none if none.is_empty() => none,
                positions => format!(", after {positions} cached tokens"),
            };
            let checked = format!("{name} on Qualcomm's emulator{start}{part}");
            report.checked.push(checked);
            let figure = own.nearest(has_twin).mean();
            report.checked_methods.insert(name.into(), figure);
            all.merge(&own);
        }

        all.record(has_twin, context.options, report);
        if !has_twin {
            quality::record(&by_position, context.options, report);
            return Ok(());
        }
        let first = &subject.methods[0];
        let asked = cases.iter().find(|it| it.method == first.graph().name());
        let asked = asked.filter(|_| context.options.dump_layers.is_some());
        if let Some((method, case)) = suspect.or(asked.map(|case| (first, case))) {
            report.layer_differences = layer_outputs::compare(subject, method, case)?;
        }
        Ok(())
    }
}
