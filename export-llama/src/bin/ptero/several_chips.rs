//! `export --soc A,B` and `--soc phones`: a file for each chip, and their catalog.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use ptero_export_llama::{Backend, Error, Event, Export, ExportOptions, Report, Soc};
use ptero_pipeline::{TwinFile, for_all_chips};
use ptero_runner_llama::cli::{Failure, console, explained, supervisor};
use ptero_runner_llama::{Catalog, CatalogError, CatalogFile};
use serde_json::json;

use crate::coverage::coverage;
use crate::progress::Progress;

const PHONES: &str = "phones";

/// What `--soc` names.
#[derive(Default)]
pub struct Chips {
    pub list: Vec<Soc>,
    /// With `phones`, only the first chip's twin is written.
    pub share_a_twin: bool,
}

impl Chips {
    /// Reads a list with commas, in which `phones` stands for the fewest chips that serve them all.
    pub fn parse(names: &str, in_fp16: bool) -> Result<Self, Failure> {
        let mut chips = Self::default();
        let is_phones = |name: &&str| name.trim().eq_ignore_ascii_case(PHONES);
        let (phones, others): (Vec<_>, Vec<_>) = names.split(',').partition(is_phones);
        if !phones.is_empty() {
            chips.list = Soc::for_phones(in_fp16);
            chips.share_a_twin = true;
        }
        for name in others {
            let chip = Soc::named(name).map_err(Failure::usage)?;
            if !chips.list.contains(&chip) {
                chips.list.push(chip);
            }
        }
        Ok(chips)
    }

    /// Whether the export makes a catalog.
    pub fn are_several(&self) -> bool {
        self.share_a_twin || self.list.len() > 1
    }
}

/// Exports in turn. Chips with the same features share one quantization, through the cache.
pub fn export(
    model: &Path,
    mut options: ExportOptions,
    chips: &Chips,
    json: bool,
) -> anyhow::Result<ExitCode> {
    if options.backend == Backend::Cpu {
        return Err(Failure::usage("--backend cpu makes one file; give --soc one chip").into());
    }
    let own_cache = options
        .cache
        .is_none()
        .then(|| cache_beside(options.output.as_deref()));
    let own_cache = own_cache.transpose()?;
    if let Some(folder) = &own_cache {
        options.cache = Some(folder.path().into());
    }

    let progress = Progress::new();
    let listener = |event: Event<'_>| progress.show(event);
    // What any chip rules out is refused before the first long export.
    let mut exports = Vec::new();
    for &chip in &chips.list {
        let mut options = for_chip(&options, chip);
        options.twin = match chips.share_a_twin {
            true if exports.is_empty() => TwinFile::Shared,
            true => TwinFile::Borrowed,
            false => TwinFile::Own,
        };
        exports.push(Export::plan(model, options, &listener)?);
    }
    let first_chip = chips.list[0].to_string();
    let catalog_path = for_all_chips(exports[0].output(), &first_chip, Catalog::ENDING);
    check_replaceable(&catalog_path)?;

    let mut reports = Vec::new();
    let mut rejections = Vec::new();
    for (export, chip) in exports.into_iter().zip(&chips.list) {
        console::note(format_args!("exporting {}", export.output().display()));
        reports.push(match export.run() {
            Ok(report) => report,
            Err(Error::Rejected(report)) => {
                let rejection = explained(&Error::Rejected(report.clone()));
                rejections.push(format!("for {chip}, {rejection}"));
                *report
            }
            Err(other) => {
                // An earlier catalog must not describe files that have just been replaced.
                if catalog_path.exists() {
                    write_catalog(&catalog_path, &chips.list, &reports, &options)?;
                }
                return Err(other.into());
            }
        });
    }
    drop(progress);
    let catalog = write_catalog(&catalog_path, &chips.list, &reports, &options)?;
    let shown = show(&reports, catalog.as_ref(), &catalog_path, json);
    if !rejections.is_empty() {
        return Err(Failure::Message(3, rejections.join("\n")).into());
    }
    Ok(shown.map(|()| ExitCode::SUCCESS)?)
}

/// The catalog's name is ptero's choice, so only a catalog is replaced there.
fn check_replaceable(path: &Path) -> Result<(), Failure> {
    let is_free = match Catalog::open(path) {
        Ok(_) | Err(CatalogError::TooNew { .. }) => true,
        Err(_) => !path.exists(),
    };
    is_free.then_some(()).ok_or_else(|| {
        Failure::usage(format!(
            "the export would replace {}, which is no catalog; give --output another name, or \
             move that file away",
            path.display()
        ))
    })
}

/// Lists the files that were accepted, and the twin of the newest NPU among them, whose recipe
/// lost the least. If none was accepted, nothing is written.
fn write_catalog(
    path: &Path,
    chips: &[Soc],
    reports: &[Report],
    options: &ExportOptions,
) -> anyhow::Result<Option<Catalog>> {
    let mut files = Vec::new();
    let mut twins = Vec::new();
    for (&chip, report) in chips.iter().zip(reports).filter(|it| it.1.accepted) {
        for name in report.files.keys() {
            if Some(name) == report.program.as_ref() {
                let mut file = CatalogFile::of(&path.with_file_name(name), Some(chip))?;
                file.sdk_version.clone_from(&report.sdk_version);
                file.fp16 = options.recipe.quantization().is_none();
                files.push(file);
            } else {
                twins.push((chip.arch, name));
            }
        }
    }
    if files.is_empty() {
        return Ok(None);
    }
    match twins.into_iter().max() {
        Some((_, name)) => files.push(CatalogFile::of(&path.with_file_name(name), None)?),
        None => console::warn("the catalog has no twin, so other phones have nothing to run"),
    }
    let catalog = Catalog::new(&reports[0].model, files)?;
    check_replaceable(path)?;
    ptero_files::write(path, catalog.to_json())
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(Some(catalog))
}

fn show(
    reports: &[Report],
    catalog: Option<&Catalog>,
    path: &Path,
    json: bool,
) -> Result<(), Failure> {
    let files = catalog.map_or(Vec::new(), |catalog| coverage(catalog, reports));
    let path = catalog.map(|_| path.display().to_string());
    if json {
        return console::print_json(&json!({
            "accepted": reports.iter().all(|report| report.accepted),
            "catalog": path,
            "files": files,
            "reports": reports,
        }));
    }
    let mut parts = Vec::from_iter(reports.iter().map(ToString::to_string));
    let files = String::from_iter(files.iter().map(ToString::to_string));
    parts.extend(path.map(|path| format!("{files}{:9} {path}\n", "catalog")));
    console::print(parts.join("\n"))
}

fn for_chip(options: &ExportOptions, chip: Soc) -> ExportOptions {
    let mut options = options.clone();
    options.soc = Some(chip);
    options.output = options.output.take().map(|path| named_for(path, chip));
    let own_folder = |folder: PathBuf| folder.join(chip.to_string());
    options.dump_ir = options.dump_ir.take().map(own_folder);
    options.dump_layers = options.dump_layers.take().map(own_folder);
    options
}

/// `X.pte` as `X-CHIP.pte`. What names no file is left for the export to refuse.
fn named_for(mut path: PathBuf, chip: Soc) -> PathBuf {
    if path.file_name().is_none() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return path;
    }
    if path.extension() == Some("pte".as_ref()) {
        path.set_extension("");
    }
    path.as_mut_os_string().push(format!("-{chip}.pte"));
    path
}

/// Beside the output, as the system's temporary folder may be too small for a model.
fn cache_beside(output: Option<&Path>) -> anyhow::Result<tempfile::TempDir> {
    let output = std::path::absolute(output.unwrap_or("model.pte".as_ref()))?;
    let folder = output.parent().unwrap_or(&output);
    let cache = tempfile::TempDir::with_prefix_in(".ptero-cache-", folder);
    let cache = cache.with_context(|| format!("cannot write in {}", folder.display()))?;
    supervisor::remove_at_exit(cache.path());
    Ok(cache)
}
