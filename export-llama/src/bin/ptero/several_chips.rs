//! `export --soc A,B`: one file for each chip.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use ptero_export_llama::{Backend, Error, Event, Export, ExportOptions, Soc};
use ptero_runner_llama::cli::{Failure, console, explained, supervisor};
use serde_json::json;

use crate::progress::Progress;

/// Exports in turn. Chips with the same features share one quantization, through the cache.
pub fn export(
    model: &Path,
    mut options: ExportOptions,
    chips: &[Soc],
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
    options.cache = options
        .cache
        .take()
        .or(own_cache.as_ref().map(|it| it.path().into()));

    let progress = Progress::new();
    let listener = |event: Event<'_>| progress.show(event);
    // What any chip rules out is refused before the first long export.
    let plan = |&chip: &Soc| Export::plan(model, for_chip(&options, chip), &listener);
    let exports = chips.iter().map(plan).collect::<Result<Vec<_>, _>>()?;

    let (mut reports, mut rejections) = (Vec::new(), Vec::new());
    for (export, chip) in exports.into_iter().zip(chips) {
        console::note(format_args!("exporting {}", export.output().display()));
        reports.push(match export.run() {
            Ok(report) => report,
            Err(Error::Rejected(report)) => {
                let rejection = explained(&Error::Rejected(report.clone()));
                rejections.push(format!("for {chip}, {rejection}"));
                *report
            }
            Err(other) => return Err(other.into()),
        });
    }
    drop(progress);
    let shown = match json {
        true => {
            console::print_json(&json!({"accepted": rejections.is_empty(), "reports": reports}))
        }
        false => console::print(Vec::from_iter(reports.iter().map(ToString::to_string)).join("\n")),
    };
    if !rejections.is_empty() {
        return Err(Failure::Message(3, rejections.join("\n")).into());
    }
    Ok(shown.map(|()| ExitCode::SUCCESS)?)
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
