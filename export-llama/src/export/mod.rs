//! The export pipeline: plan, quantize, finish.

mod cache;
mod emulator;
mod figures;
mod finish;
mod journal;
mod needs;
mod npu;
mod options;
mod program;
mod quantize;
mod shards;
mod size;
mod trial;
mod verdict;
mod worker;

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};

use ptero_exir::Graph;

use crate::checkpoint::{Checkpoint, ModelSource};
use crate::decoder::{self, Shape};
use crate::language::Language;
use crate::listener::downloads;
use crate::scratch::{Scratch, check_replaceable};
use crate::{Error, Listener, Recipe, Report};
use journal::{Journal, Stage};
use npu::Npu;
pub use options::{Backend, ExportOptions, Mode};
use options::{Lengths, Paths};
pub use quantize::Quantized;
use size::Size;
pub use worker::serve_as_worker;

/// An export that has passed every check that needs no weight.
///
/// [`run`](Self::run) does the rest. Its steps are also there one by one, for a caller with
/// calibration tokens or a pass of its own: [`calibration`](Self::calibration),
/// [`quantize`](Self::quantize), [`finish`](Self::finish).
pub struct Export<'a> {
    name: String,
    options: ExportOptions,
    /// As fitted to the chip.
    recipe: Recipe,
    recipe_changes: Vec<String>,
    checkpoint: Checkpoint,
    language: Language,
    /// The start token that the model's files name, whether or not prompts use it.
    named_bos_id: Option<u32>,
    lengths: Lengths,
    size: Size,
    /// `None` for the CPU alone.
    npu: Option<Npu>,
    paths: Paths,
    scratch: Scratch,
    cache: PathBuf,
    journal: Journal<'a>,
    dumps: Cell<usize>,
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
        let journal = Journal::new(listener);
        options.without_effect().for_each(|text| journal.warn(text));
        let source = journal.run(Stage::Read, || {
            Ok(ModelSource::resolve(
                model,
                &options.source,
                &downloads(listener),
            )?)
        })?;
        if let Some(reason) = source.offline_reason() {
            journal.note(format!("the model comes from the hub's cache, as {reason}"));
        }
        let language = language(&source, &options, &journal)?;
        let lengths = Lengths::of(&options, source.config())?;
        let (mut recipe, mut recipe_changes) = match options.soc {
            Some(soc) => options.recipe.fitted_to(soc),
            None => (options.recipe.clone(), Vec::new()),
        };

        let paths = Paths::of(&options, source.name())?;
        let scratch = Scratch::beside(&paths.program, listener)?;
        paths
            .reports(true)
            .iter()
            .chain([&paths.twin()])
            .try_for_each(|path| check_replaceable(path))?;
        if let Some(folder) = &options.dump_ir {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        }
        let size = Size::of(source.config(), &recipe);
        let soc = options.soc.filter(|_| options.backend == Backend::Qnn);
        let npu = soc
            .map(|soc| Npu::plan(soc, &options, &size, lengths, &journal))
            .transpose()?;
        let old_sdk = npu
            .as_ref()
            .and_then(|npu| npu.sdk_version)
            .filter(|it| !it.supports_lpbq());
        if let Some(version) = old_sdk.filter(|_| recipe.drop_blocks()) {
            recipe_changes.push(format!(
                "SDK {version} has no LPBQ, so 4-bit weights have one scale a channel"
            ));
        }
        recipe_changes
            .iter()
            .for_each(|change| journal.note(change));
        options
            .calibration
            .iter()
            .try_for_each(|file| file.metadata().map(drop).map_err(Error::io("read", file)))?;

        let export = Self {
            checkpoint: journal.run(Stage::Read, || Ok(source.open(&downloads(listener))?))?,
            cache: cache_folder(&options, &scratch, &journal)?,
            name: source.name().into(),
            named_bos_id: source.bos_id(),
            dumps: Cell::new(0),
            options,
            recipe,
            recipe_changes,
            language,
            lengths,
            size,
            npu,
            paths,
            scratch,
            journal,
        };
        if let Some(recipe) = export.recipe.quantize() {
            let graph = decoder::build(&export.checkpoint, lengths.context, Shape::window(1))?;
            ptero_quantizer::prepare(&graph, &*export.rules(), &recipe.config())?;
        }
        export.state_needs()?;
        Ok(export)
    }

    /// The path that the program will have.
    pub fn output(&self) -> &Path {
        &self.paths.program
    }

    /// Calibrates, quantizes, judges, compiles and writes.
    pub fn run(self) -> Result<Report, Error> {
        let quantized = self.quantize(&self.calibration()?)?;
        self.finish(&quantized)
    }

    fn dump(&self, pass: &str, graph: &Graph) -> Result<(), Error> {
        let Some(folder) = &self.options.dump_ir else {
            return Ok(());
        };
        let path = folder.join(format!(
            "{:02}-{pass}.ir",
            self.dumps.replace(self.dumps.get() + 1)
        ));
        fs::write(&path, graph.to_string()).map_err(Error::io("write", &path))
    }
}

/// The model's language, with the ids that the user gave.
fn language(
    source: &ModelSource,
    options: &ExportOptions,
    journal: &Journal,
) -> Result<Language, Error> {
    let mut language = Language::of(source)?;
    let vocabulary = source.config().vocab_size;
    let exists = |id: &u32| {
        let exists = (*id as usize) < vocabulary;
        if !exists {
            journal.warn(format!(
                "the token id {id} is left out, as the model has only {vocabulary} tokens"
            ));
        }
        exists
    };
    language.bos_id = options.bos_id.filter(exists).or(language.bos_id);
    let given: Vec<u32> = options.stop_ids.iter().copied().filter(exists).collect();
    language.stop_ids.retain(|id| !given.contains(id));
    language.stop_ids.splice(..0, given);
    Ok(language)
}

/// The user's cache, or a folder that goes with the export if there is none to write to.
fn cache_folder(
    options: &ExportOptions,
    scratch: &Scratch,
    journal: &Journal,
) -> Result<PathBuf, Error> {
    if let Some(folder) = &options.cache {
        let made = fs::create_dir_all(folder).map_err(Error::io("create", folder));
        match made.and_then(|()| Scratch::inside(folder, journal.listener)) {
            Ok(inside) => return Ok(inside.path().parent().unwrap_or(folder).to_owned()),
            Err(error) => {
                journal.warn(format!("the quantized weights will not be cached: {error}"))
            }
        }
    }
    scratch.folder("cache")
}
