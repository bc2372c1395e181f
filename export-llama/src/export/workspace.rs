//! The files of one export. They are written aside, and appear together at the end.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_exir::Graph;
use ptero_problem::{option, problem};
use ptero_runner_llama::{Manifest, Probe};
use ptero_runtime::schema::ProgramBuilder;

use super::journal::{Journal, Stage};
use super::{Backend, ExportOptions, Model, Target, figures, formats};
use crate::scratch::{Scratch, check_replaceable};
use crate::{Error, Report, decoder};

const TWIN: &str = ".cpu.pte";
const REPORTS: [&str; 2] = [".report.json", ".report.html"];
/// A rejected export leaves an earlier export's reports alone.
const REJECTED_REPORTS: [&str; 2] = [".rejected.report.json", ".rejected.report.html"];

pub(super) struct Workspace {
    pub program: PathBuf,
    pub scratch: Scratch,
    /// The user's cache, or a folder that goes with the export if there is none to write to.
    pub cache: PathBuf,
    /// The user's cache even if it is read-only, or else the same.
    pub readable_cache: PathBuf,
}

impl Workspace {
    /// Refuses now what could not be written later.
    pub fn open(options: &ExportOptions, model: &str, journal: &Journal) -> Result<Self, Error> {
        let soc = options.soc.filter(|_| options.backend == Backend::Qnn);
        let usual = format!(
            "{model}-{}.pte",
            soc.map_or("cpu".into(), |soc| soc.to_string())
        );
        let program = options.output.clone().unwrap_or(usual.into());
        if program.file_name().is_none() || program.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::Option(problem!(
                option("output"),
                " is `",
                program.display(),
                "`, but must name a file, such as model.pte"
            )));
        }
        let scratch = Scratch::beside(&program, journal.listener)?;
        for ending in REPORTS.iter().chain([&TWIN]) {
            check_replaceable(&beside(&program, ending))?;
        }
        for folder in options.dump_ir.iter().chain(&options.dump_layers) {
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
        let own = options.cache.as_ref().and_then(|it| it.canonicalize().ok());
        Ok(Self {
            program,
            scratch,
            readable_cache: own.unwrap_or_else(|| cache.clone()),
            cache,
        })
    }

    /// Writes the reports and, if the export is accepted, the NPU's program and the twin.
    pub fn write(
        &self,
        model: &Model,
        target: &Target,
        [compiled, twin]: [Option<Finished>; 2],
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
        for (
            Finished {
                mut program,
                methods,
                probe,
            },
            mut manifest,
            path,
        ) in programs
        {
            manifest.methods = methods.iter().map(decoder::roles).collect();
            if let Some(probe) = probe {
                program.add_named_data(Probe::KEY, probe.to_bytes());
            }
            program.add_named_data(Manifest::KEY, manifest.to_bytes());
            program.add_named_data(Manifest::TOKENIZER_KEY, &model.language.tokenizer_file[..]);
            let bytes = journal.run(Stage::Write, || program.write_to_path(aside(paths.len())))?;
            report.files.insert(file_name(&path), bytes);
            if path == self.program {
                let spills = report.shards.iter().map(|it| it.spill_fill_bytes).max();
                let working = figures::working_bytes(&methods) + spills.unwrap_or(0);
                (report.program, report.device_memory_bytes) =
                    (Some(file_name(&path)), Some(bytes + working));
            }
            paths.push(path);
        }

        let missed = target
            .options
            .goal
            .and_then(|it| formats::missed_goal(it, report));
        missed.into_iter().for_each(|text| journal.warn(text));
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
        if report.accepted {
            self.remove_stale(&paths, journal);
        }
        Ok(())
    }

    /// The page of the report.
    pub fn page(&self, accepted: bool) -> PathBuf {
        beside(
            &self.program,
            if accepted {
                REPORTS[1]
            } else {
                REJECTED_REPORTS[1]
            },
        )
    }

    /// Removes what an earlier export of this name left, and no longer describes the program.
    fn remove_stale(&self, written: &[PathBuf], journal: &Journal) {
        let twin = beside(&self.program, TWIN);
        // A file that some other export wrote under the twin's name has a report of its own.
        let twin = Some(twin).filter(|twin| !beside(twin, REPORTS[0]).exists());
        let stale = REJECTED_REPORTS.map(|it| beside(&self.program, it));
        for path in stale
            .iter()
            .chain(&twin)
            .filter(|it| !written.contains(it) && it.is_file())
        {
            let name = path.display();
            match fs::remove_file(path) {
                Ok(()) => journal.note(format!("removed {name}, which an earlier export wrote")),
                Err(error) => journal.warn(format!(
                    "{name} is from an earlier export, and cannot be removed: {error}"
                )),
            }
        }
    }
}

/// A program that lacks only its description.
pub(super) struct Finished {
    pub program: ProgramBuilder,
    pub methods: Vec<Graph>,
    pub probe: Option<Probe>,
}

/// What both programs say of themselves.
fn manifest(model: &Model, report: &Report) -> Manifest {
    let language = &model.language;
    let mut manifest = Manifest::new(&report.model, model.checkpoint.config.vocab_size as u32);
    let chat = language.template.as_ref().map(|it| it.config().clone());
    manifest.set_language(chat, language.tokenizer_settings.clone());
    (manifest.bos_id, manifest.stop_ids) = (language.bos_id, language.stop_ids.clone());
    manifest.generation_config = language.sampling.clone();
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
