//! The paths that an export writes, and which earlier files it may replace there.
//!
//! The user names at most the program. Every other path is ptero's choice, so a file there is
//! replaced only if an earlier export of the same program wrote it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use ptero_problem::{option, option_set, problem};
use ptero_runner_llama::Manifest;
use ptero_runtime::Program;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::choices::TwinFile;
use crate::error::Error;
use crate::log::Log;
use crate::options::Options;
use crate::report::is_report_page;

const TWIN: &str = ".cpu.pte";
const REPORTS: [&str; 2] = [".report.json", ".report.html"];
/// A rejected export leaves an earlier export's reports alone.
const REJECTED_REPORTS: [&str; 2] = [".rejected.report.json", ".rejected.report.html"];
const MAX_REPORT_BYTES: u64 = 64 << 20;

/// What an export is made from.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Origin {
    /// The model's name, which is also the start of the program's default name.
    pub name: String,
    /// What tells it from other models of that name, such as its folder's path. A report stores
    /// only a hash of it.
    pub identity: Vec<u8>,
    /// The files that the user gave. None of them is ever replaced.
    pub inputs: Vec<PathBuf>,
}

impl Origin {
    /// A model that is known only by its name.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }

    pub(crate) fn source_id(&self) -> String {
        format!("{:.16x}", Sha256::digest(&self.identity))
    }
}

pub(crate) struct Outputs {
    pub origin: Origin,
    pub program: PathBuf,
    is_named_by_user: bool,
    /// The twin that the program names.
    pub twin: PathBuf,
    pub writes_twin: bool,
}

impl Outputs {
    pub fn new(origin: Origin, options: &Options) -> Result<Self, Error> {
        let target = options.npu().map_or("cpu".into(), |soc| soc.to_string());
        let usual = || format!("{}-{target}.pte", origin.name).into();
        let program = options.output.clone().unwrap_or_else(usual);
        if program.file_name().is_none() || program.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(Error::Option(problem!(
                option("output"),
                " is `",
                program.display(),
                "`, but must name a file, such as model.pte"
            )));
        }
        let twin = match options.twin {
            TwinFile::Own => beside(&program, TWIN),
            TwinFile::Shared | TwinFile::Borrowed => for_all_chips(&program, &target, TWIN),
        };
        let has_twin = options.npu().is_some() && options.recipe.quantization().is_some();
        Ok(Self {
            origin,
            program,
            twin,
            is_named_by_user: options.output.is_some() && !options.output_is_default,
            writes_twin: has_twin && options.twin != TwinFile::Borrowed,
        })
    }

    /// The report as JSON, and as a page.
    pub fn reports(&self, accepted: bool) -> [PathBuf; 2] {
        let endings = if accepted { REPORTS } else { REJECTED_REPORTS };
        endings.map(|ending| self.beside(ending))
    }

    /// Refuses if any of the files could not be written, or would take the place of a file that
    /// is not the export's to replace.
    pub fn check(&self) -> Result<(), Error> {
        self.check_program()?;
        let mut others = Vec::new();
        for [json, page] in [self.reports(true), self.reports(false)] {
            others.push((is_at_stake(&json)? && report_at(&json).is_none(), json));
            others.push((is_at_stake(&page)? && !is_page(&page), page));
        }
        if self.writes_twin {
            let twin = self.twin.clone();
            others.push((is_at_stake(&twin)? && !self.owns_twin(&twin), twin));
        }
        let mut others = others.into_iter();
        match others.find(|(is_foreign, path)| *is_foreign || self.is_input(path)) {
            Some((_, path)) => Err(Error::Option(problem!(
                "exporting to ", self.program.display(), " would replace ", path.display(),
                ", which no earlier export of that name wrote";
                "give ", option("output"), " another name, or move that file away"
            ))),
            None => Ok(()),
        }
    }

    fn check_program(&self) -> Result<(), Error> {
        let path = &self.program;
        if !is_at_stake(path)? {
            return Ok(());
        }
        let problem = if self.is_input(path) {
            problem!(
                "the program would replace ", path.display(), ", which the export reads";
                "give ", option("output"), " another path"
            )
        } else if self.is_named_by_user && !is_program(path) {
            problem!(
                option("output"), " would replace ", path.display(), ", which is no .pte file";
                "give another path, or remove that file"
            )
        } else if !self.is_named_by_user && !self.is_from_same_source() {
            problem!(
                path.display(), " exists, and no report beside it says that it is this model's export";
                "give ", option("output"), " another name, or replace it with ",
                option_set("output", path.display())
            )
        } else {
            return Ok(());
        };
        Err(Error::Option(problem))
    }

    fn is_input(&self, path: &Path) -> bool {
        let mut inputs = self.origin.inputs.iter();
        inputs.any(|input| ptero_files::is_same_file(input, path))
    }

    fn is_from_same_source(&self) -> bool {
        let bytes = self.program.metadata().map(|it| it.len()).ok();
        report_at(&self.beside(REPORTS[0])).is_some_and(|report| {
            report["source_id"] == self.origin.source_id()
                && report["files"][file_name(&self.program)].as_u64() == bytes
        })
    }

    /// Whether the file at `path` is the twin of this program. Either may say so.
    fn owns_twin(&self, path: &Path) -> bool {
        let Some(twin) = manifest_at(path) else {
            return false;
        };
        twin.twin_of == Some(file_name(&self.program))
            || manifest_at(&self.program).is_some_and(|program| {
                program.twin == Some(file_name(path)) && program.quality == twin.quality
            })
    }

    /// What an earlier export of this name left, and an accepted one will not replace.
    pub fn stale(&self) -> Vec<PathBuf> {
        let mut stale = Vec::from(self.reports(false));
        let own_twin = self.beside(TWIN);
        let is_replaced = self.writes_twin && own_twin == self.twin;
        if !is_replaced && self.owns_twin(&own_twin) {
            stale.push(own_twin);
        }
        stale.retain(|path| path.is_file());
        stale
    }

    fn beside(&self, ending: &str) -> PathBuf {
        beside(&self.program, ending)
    }
}

/// The program's path with `ending` in place of `.pte`.
fn beside(program: &Path, ending: &str) -> PathBuf {
    let mut path = match has_pte_extension(program) {
        true => program.with_extension(""),
        false => program.into(),
    };
    path.as_mut_os_string().push(ending);
    path
}

/// The path of a file that belongs to the programs of several chips: `X-CHIP.pte` with `ending` in
/// place of all that follows `X`.
pub fn for_all_chips(program: &Path, chip: &str, ending: &str) -> PathBuf {
    match file_name(program).strip_suffix(&format!("-{chip}.pte")) {
        Some(stem) => program.with_file_name(format!("{stem}{ending}")),
        None => beside(program, ending),
    }
}

pub(crate) fn remove_stale(paths: &[PathBuf], log: &Log) {
    for path in paths {
        let name = path.display();
        match fs::remove_file(path) {
            Ok(()) => log.note(format!("removed {name}, which an earlier export wrote")),
            Err(error) => log.warn(format!(
                "{name} is from an earlier export, and cannot be removed: {error}"
            )),
        }
    }
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// Whether `path` holds any bytes. A folder or a device is refused.
fn is_at_stake(path: &Path) -> Result<bool, Error> {
    let error = match path.metadata() {
        Ok(found) if found.is_file() => return Ok(found.len() > 0),
        Ok(_) => io::Error::other("it is a folder or a device; name a file"),
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        Err(error) => error,
    };
    Err(Error::io("write", path)(error))
}

fn has_pte_extension(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "pte")
}

/// A program may be damaged, so its name counts too. A link's own name does not.
fn is_program(path: &Path) -> bool {
    let mut start = [0; 8];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start.ends_with(b"ET12")
        || path.canonicalize().is_ok_and(|it| has_pte_extension(&it))
}

fn manifest_at(path: &Path) -> Option<Manifest> {
    Manifest::of(&Program::open_unverified(path).ok()?).ok()?
}

fn report_at(path: &Path) -> Option<Value> {
    let bytes = ptero_files::read(path, MAX_REPORT_BYTES).ok()?;
    let report: Value = serde_json::from_slice(&bytes).ok()?;
    report["ptero_version"].is_string().then_some(report)
}

fn is_page(path: &Path) -> bool {
    let bytes = ptero_files::read(path, MAX_REPORT_BYTES);
    bytes.is_ok_and(|bytes| is_report_page(&String::from_utf8_lossy(&bytes)))
}
