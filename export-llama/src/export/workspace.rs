//! The files of one export. They are written aside, and appear together at the end.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_runner_llama::Manifest;
use ptero_runtime::schema::ProgramBuilder;

use super::journal::{Journal, Stage};
use super::{Backend, ExportOptions, Model, Target};
use crate::scratch::{Scratch, check_replaceable};
use crate::{Error, Report};

const TWIN: &str = ".cpu.pte";
const REPORTS: [&str; 2] = [".report.json", ".report.html"];
/// A rejected export leaves an earlier export's reports alone.
const REJECTED_REPORTS: [&str; 2] = [".rejected.report.json", ".rejected.report.html"];

pub(super) struct Workspace {
    pub program: PathBuf,
    pub scratch: Scratch,
    /// The user's cache, or a folder that goes with the export if there is none to write to.
    pub cache: PathBuf,
}

impl Workspace {
    /// Refuses now what could not be written later.
    pub fn open(options: &ExportOptions, model: &str, journal: &Journal) -> Result<Self, Error> {
        let soc = options.soc.filter(|_| options.backend == Backend::Qnn);
        let usual = format!("{model}-{}.pte", soc.map_or("cpu", |soc| soc.name));
        let program = options.output.clone().unwrap_or(usual.into());
        if program.file_name().is_none() || program.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::Option(format!(
                "the option `output` is `{}`, but must name a file, such as model.pte",
                program.display()
            )));
        }
        let scratch = Scratch::beside(&program, journal.listener)?;
        for ending in REPORTS.iter().chain([&TWIN]) {
            check_replaceable(&beside(&program, ending))?;
        }
        if let Some(folder) = &options.dump_ir {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        }
        let try_cache = |folder: &PathBuf| {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
            Scratch::inside(folder, journal.listener)?;
            folder.canonicalize().map_err(Error::io("read", folder))
        };
        let warn = |error: &Error| {
            journal.warn(format!("the quantized weights will not be cached: {error}"))
        };
        let cache = options.cache.as_ref().map(try_cache);
        let cache = cache.and_then(|it| it.inspect_err(warn).ok());
        let cache = cache.map_or_else(|| scratch.folder("cache"), Ok)?;
        Ok(Self {
            program,
            scratch,
            cache,
        })
    }

    /// Writes the reports and, if the export is accepted, the NPU's program and the twin.
    pub fn write(
        &self,
        model: &Model,
        target: &Target,
        [compiled, twin]: [Option<ProgramBuilder>; 2],
        report: &mut Report,
        journal: &Journal,
    ) -> Result<(), Error> {
        let aside = |index: usize| self.scratch.path().join(format!("finished{index}"));
        let (mut paths, mut programs) = (Vec::new(), Vec::new());
        let (manifest, mut twin_path) = (manifest(model, report), self.program.clone());
        if let Some((compiled, npu)) = compiled.zip(target.npu.as_ref()) {
            twin_path = beside(&self.program, TWIN);
            let mut manifest = manifest.clone();
            manifest.sdk_version = report.sdk_version.clone();
            manifest.emulator = !npu.options.share_weights;
            manifest.twin = twin.as_ref().map(|_| file_name(&twin_path));
            programs.push((compiled, manifest, self.program.clone()));
        }
        programs.extend(twin.map(|twin| (twin, manifest, twin_path)));
        programs.retain(|_| report.accepted);
        for (mut program, manifest, path) in programs {
            program.add_named_data(Manifest::KEY, manifest.to_bytes());
            program.add_named_data(Manifest::TOKENIZER_KEY, &model.language.tokenizer_file[..]);
            let bytes = journal.run(Stage::Write, || program.write_to_path(aside(paths.len())))?;
            report.files.insert(file_name(&path), bytes);
            paths.push(path);
        }

        (report.stages, report.warnings) = (journal.seconds(), journal.warnings());
        report.peak_memory_bytes = super::size::peak_memory();
        let endings = if report.accepted {
            REPORTS
        } else {
            REJECTED_REPORTS
        };
        for (ending, text) in endings.iter().zip([report.to_json(), report.to_html()]) {
            let path = beside(&self.program, ending);
            fs::write(aside(paths.len()), text).map_err(Error::io("write", &path))?;
            paths.push(path);
        }
        for (index, path) in paths.iter().enumerate().rev() {
            fs::rename(aside(index), path).map_err(Error::io("write", path))?;
        }
        Ok(())
    }
}

/// What both programs say of themselves.
fn manifest(model: &Model, report: &Report) -> Manifest {
    let language = &model.language;
    let mut manifest = Manifest::new(&report.model, model.checkpoint.config.vocab_size as u32);
    manifest.chat_template = language.template.as_ref().map(|it| it.config().clone());
    (manifest.bos_id, manifest.stop_ids) = (language.bos_id, language.stop_ids.clone());
    (manifest.soc, manifest.recipe) = (report.soc.clone(), Some(report.recipe.clone()));
    manifest.bits_per_weight = Some(report.bits_per_weight);
    let quality = &mut manifest.quality;
    (quality.kl, quality.top1) = (Some(report.kl), Some(report.top1));
    (quality.emulator_kl, quality.emulator_top1) = (report.emulator_kl, report.emulator_top1);
    manifest
}

/// `program` with `ending` in place of `.pte`.
fn beside(program: &Path, ending: &str) -> PathBuf {
    let mut path = match program.extension() {
        Some(extension) if extension == "pte" => program.with_extension(""),
        _ => program.to_owned(),
    };
    path.as_mut_os_string().push(ending);
    path
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
