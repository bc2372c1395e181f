//! The export pipeline. This page calls the stages in order, and each has a module of its own.

mod batches;
mod cache;
mod compile;
mod emulator;
mod figures;
mod formats;
mod held_out;
mod journal;
mod layer_outputs;
mod lengths;
mod needs;
mod npu;
mod options;
mod plan;
mod program;
mod quality;
mod quantize;
mod recompile;
mod samples;
mod shards;
mod size;
mod speed;
mod trial;
mod twin;
mod worker;
mod workspace;

use std::path::{Path, PathBuf};

use crate::checkpoint::ModelSource;
use crate::listener::downloads;
use crate::{Calibration, Error, Listener, Report};
use journal::{Journal, Stage};
pub use options::{Backend, Effort, ExportOptions, Goal, Mode};
use plan::{Model, Target};
pub use quantize::Quantized;
use twin::Twin;
pub use worker::serve_as_worker;
use workspace::{Finished, Workspace};

/// An export that has passed every check that needs no weight.
///
/// [`run`](Self::run) does the rest. Its steps are also there one by one, for a caller with
/// calibration tokens or a pass of its own: [`calibration`](Self::calibration),
/// [`quantize`](Self::quantize), [`finish`](Self::finish).
pub struct Export<'a> {
    model: Model,
    target: Target,
    workspace: Workspace,
    journal: Journal<'a>,
}

impl<'a> Export<'a> {
    /// Finds `model`, which is a Hugging Face id, a folder or a checkpoint file, and checks it and
    /// `options` against each other. Weights are fetched only after that.
    pub fn plan(
        model: impl AsRef<Path>,
        options: ExportOptions,
        listener: Listener<'a>,
    ) -> Result<Self, Error> {
        options.check()?;
        let journal = Journal::new(listener, options.dump_ir.clone());
        for text in options.without_effect() {
            journal.warn(text);
        }
        let find = || ModelSource::resolve(model, &options.source, &downloads(listener));
        let source = journal.run(Stage::Read, find)?;
        if let Some(reason) = source.offline_reason() {
            journal.note(format!("the model comes from the hub's cache, as {reason}"));
        }
        source.notes().iter().for_each(|text| journal.note(text));
        let language = plan::language(&source, &options, &journal)?;
        let workspace = Workspace::open(&options, source.name(), &journal)?;
        let target = Target::plan(options, source.config(), &journal)?;
        let model = journal.run(Stage::Read, || Model::open(&source, language, listener))?;
        quantize::check_recipe(&model, &target)?;
        formats::check_goal(&target)?;
        needs::state(&model, &target, &workspace, &journal)?;
        Ok(Self {
            model,
            target,
            workspace,
            journal,
        })
    }

    /// The path that the program will have.
    pub fn output(&self) -> &Path {
        &self.workspace.program
    }

    /// The path that the report's page will have, if the export is `accepted` or if it is not.
    pub fn report_page(&self, accepted: bool) -> PathBuf {
        self.workspace.page(accepted)
    }

    /// Calibrates, quantizes, judges, compiles and writes.
    pub fn run(self) -> Result<Report, Error> {
        let quantized = self.quantize(&self.calibration()?)?;
        self.finish(&quantized)
    }

    /// The user's calibration text and the built-in one, as tokens.
    pub fn calibration(&self) -> Result<Calibration, Error> {
        if self.target.recipe.quantize().is_none() {
            return Ok(Calibration::from_tokens(Vec::new()));
        }
        Calibration::gather(
            &self.model.language,
            &self.target.options.calibration,
            &self.target.options.source.hub,
            self.target.calibration_tokens(),
            self.journal.listener,
            |text| self.journal.warn(text),
        )
    }

    /// Quantizes the model, or takes the result of an earlier export from the cache.
    pub fn quantize(&self, calibration: &Calibration) -> Result<Quantized, Error> {
        let (model, target, journal) = (&self.model, &self.target, &self.journal);
        let (workspace, context) = (&self.workspace, target.lengths.context);
        let Some(recipe) = target.recipe.quantize() else {
            return Ok(Quantized::new(
                journal.pass("float", model.graph(context, 1)?)?,
            ));
        };
        calibration.check(model.checkpoint.config.vocab_size)?;
        let key = journal.run(Stage::Read, || cache::key(model, target, calibration))?;
        if let Some(found) = cache::find(&workspace.readable_cache.join(&key), journal) {
            return Ok(found);
        }
        let entry = workspace.cache.join(key);
        let aside = cache::Partial::of(&entry)?;
        cache::prune(&workspace.cache);
        needs::check_cache_room(target, &workspace.cache)?;
        if let Some(npu) = &target.npu {
            let folder = workspace.scratch.folder("trial")?;
            journal.run(Stage::Trial, || {
                trial::compile(model, target, npu, recipe, &folder)
            })?;
        }

        let folders = (&*aside.path, &workspace.scratch);
        let (graph, summary) =
            quantize::run((model, target), recipe, calibration, folders, journal)?;
        let kept = cache::keep(&graph, &summary, &aside.path, &entry)?;
        let work = workspace.scratch.folder(quantize::WORK_FOLDER)?;
        std::fs::remove_dir_all(&work).map_err(Error::io("remove", &work))?;
        Ok(kept)
    }

    /// Judges `quantized`, compiles it and writes the files.
    ///
    /// # Errors
    /// [`Error::Rejected`] if it fails the quality check. Then only `X.rejected.report.*` are written.
    pub fn finish(mut self, quantized: &Quantized) -> Result<Report, Error> {
        self.target.take_formats(&quantized.graph)?;
        let (model, target, journal) = (&self.model, &self.target, &self.journal);
        let (graph, scratch) = (&quantized.graph, &self.workspace.scratch);
        let mut report = figures::report(model, target, quantized);
        quantize::warn_of_idle_passes(&quantized.summary, journal);

        let texts = held_out::whole_contexts(&model.language, target.lengths.context)?;
        let (text, is_float) = (&texts[0], target.recipe.quantize().is_none());
        let answer = || samples::float_answer(model, text.len());
        let answer = is_float
            .then(|| journal.run(Stage::Verdict, answer))
            .transpose()?;
        let mut checks = emulator::plan(model, target, text, answer.as_ref(), scratch);

        let (mut twin, mut probe) = (None, None);
        if is_float {
            journal.run(Stage::Verdict, || {
                quality::prepare_float_checks(model, text, &mut checks)
            })?;
        } else {
            let (fast, shipped) = (target.lengths.for_cpu(), target.twin_lengths());
            let mut judged = Twin::pack(model, graph, fast, "twin", scratch, journal)?;
            journal.run(Stage::Verdict, || {
                quality::judge_twin(
                    model,
                    target,
                    &mut judged.decoder,
                    &texts,
                    &mut checks,
                    &mut report,
                    journal,
                )
            })?;
            journal.run(Stage::Samples, || {
                samples::compare(model, &mut judged.decoder, &mut report, journal)
            })?;
            if target.npu.is_some() {
                probe =
                    Some(judged.probe(text, target.lengths, target.options.emulator_limit())?);
            }
            if shipped.prefill != fast.prefill {
                judged = Twin::pack(model, graph, shipped, "twin-as-asked", scratch, journal)?;
            }
            twin = Some(Finished {
                probe: Some(judged.probe(text, shipped, twin::MAX_SELFTEST_KL)?),
                methods: program::methods(graph, shipped)?,
                program: judged.program,
            });
        }

        let mut compiled = None;
        if let Some(npu) = target.npu.as_ref().filter(|_| report.failures.is_empty()) {
            let methods = program::methods(graph, target.lengths)?;
            journal.methods("npu", &methods)?;
            let subject = emulator::Subject {
                model,
                target,
                npu,
                methods: &methods,
                scratch,
            };
            let answer = answer.as_ref();
            let lowered =
                compile::and_check(&subject, graph, &checks, answer, &mut report, journal)?;
            compiled = Some(Finished {
                program: lowered.program,
                methods,
                probe,
            });
        } else if target.npu.is_some() {
            report
                .not_checked
                .push("The emulator, as the twin failed first".into());
        }

        report.accepted = report.failures.is_empty();
        self.workspace
            .write(model, target, [compiled, twin], &mut report, journal)?;
        if report.accepted {
            Ok(report)
        } else {
            Err(Error::Rejected(Box::new(report)))
        }
    }
}
