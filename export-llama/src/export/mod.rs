//! The export pipeline. This page calls the stages in order, and each has a module of its own.

mod cache;
mod emulator;
mod figures;
mod journal;
mod needs;
mod npu;
mod options;
mod plan;
mod program;
mod quality;
mod quantize;
mod shards;
mod size;
mod trial;
mod worker;
mod workspace;

use std::path::Path;

use crate::checkpoint::ModelSource;
use crate::listener::downloads;
use crate::scratch::Scratch;
use crate::{Calibration, Error, Listener, Report};
use journal::{Journal, Stage};
pub use options::{Backend, ExportOptions, Mode};
use plan::{Model, Target};
pub use quantize::Quantized;
pub use worker::serve_as_worker;
use workspace::Workspace;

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
        options.without_effect().for_each(|text| journal.warn(text));
        let find = || ModelSource::resolve(model, &options.source, &downloads(listener));
        let source = journal.run(Stage::Read, find)?;
        if let Some(reason) = source.offline_reason() {
            journal.note(format!("the model comes from the hub's cache, as {reason}"));
        }
        let language = plan::language(&source, &options, &journal)?;
        let workspace = Workspace::open(&options, source.name(), &journal)?;
        let target = Target::plan(options, source.config(), &journal)?;
        let model = journal.run(Stage::Read, || Model::open(&source, language, listener))?;
        quantize::check_recipe(&model, &target)?;
        needs::state(&model.name, &target, &workspace, &journal)?;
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
            self.target.calibration_tokens(),
            |text| self.journal.note(text),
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
        let entry = workspace.cache.join(cache::key(model, target, calibration));
        if let Some(found) = cache::find(&entry, journal) {
            return Ok(found);
        }
        cache::prune(&workspace.cache);
        needs::check_cache_room(target, &workspace.cache)?;
        if let Some(npu) = &target.npu {
            let folder = workspace.scratch.folder("trial")?;
            journal.run(Stage::Trial, || {
                trial::compile(model, target, npu, recipe, &folder)
            })?;
        }
        let aside = Scratch::inside(&workspace.cache, journal.listener)?;

        let generated = quantize::continuations(model, target, calibration, journal)?;
        let (windows, used) = calibration.windows(&generated, context, model.language.bos_id);
        let float = journal.pass("float", model.graph(context, windows[0].len())?)?;
        let batches = quantize::Batches::of(&windows, &float)?;
        let float = quantize::transform(float, recipe, target.options.seed, &batches, journal)?;
        let config = quantize::choose_formats(&float, recipe, &*target.rules(), &batches, journal)?;
        let prepared = ptero_quantizer::prepare(&float, &*target.rules(), &config)?;
        let graph = quantize::solve(prepared, &batches, aside.path(), journal)?;
        let locate = || quantize::errors_by_layer(model, context, &float, &graph);
        let summary = quantize::Summary {
            calibration: used,
            errors: journal.run(Stage::Locate, locate)?,
            matches: journal.matches(),
        };
        cache::keep(&graph, &summary, aside.path(), &entry)
    }

    /// Judges `quantized`, compiles it and writes the files.
    ///
    /// # Errors
    /// [`Error::Rejected`] if it fails the gate. Then only `X.rejected.report.*` are written.
    pub fn finish(self, quantized: &Quantized) -> Result<Report, Error> {
        let (model, target, journal) = (&self.model, &self.target, &self.journal);
        let (graph, scratch) = (&quantized.graph, &self.workspace.scratch);
        let mut report = figures::report(model, target, quantized);
        quantize::warn_of_idle_passes(&quantized.summary, journal);

        let (fast, shipped) = (target.lengths.for_cpu(), target.twin_lengths());
        let pack = |lengths, label| program::twin(model, graph, lengths, label, scratch, journal);
        let mut twin = target
            .recipe
            .quantize()
            .map(|_| pack(fast, "twin"))
            .transpose()?;
        let probe = journal.run(Stage::Verdict, || match &twin {
            Some(twin) => quality::judge_twin(model, target, twin, scratch, &mut report, journal),
            None => quality::probe_from_question(model, target),
        })?;
        if twin.is_some() && report.failures.is_empty() && shipped.prefill != fast.prefill {
            twin = Some(pack(shipped, "twin-as-asked")?);
        }

        let mut compiled = None;
        if let Some(npu) = target.npu.as_ref().filter(|_| report.failures.is_empty()) {
            let methods = program::methods(graph, target.lengths)?;
            journal.methods("npu", &methods)?;
            let mut lowered = journal.run(Stage::Compile, || {
                npu.lower(&methods, "shard", scratch, |done| journal.progress(done))
            })?;
            program::add_metadata(&mut lowered.program, model, target.lengths, graph);
            npu::warn_of_large_shards(&lowered, journal);
            let emulate = || emulator::run(model, target, &methods, &lowered, &probe, scratch);
            let (rows, bytes) = journal.run(Stage::Emulate, emulate)?;
            report.add_npu(&lowered.shards, lowered.peak_memory, bytes);
            quality::judge_emulator(model, target, &probe, &rows, &mut report, journal);
            compiled = Some(lowered.program);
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
