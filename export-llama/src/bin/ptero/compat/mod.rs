//! `compat`: turns a command line of ExecuTorch's exporters into `ptero export`.

mod export_llama;
mod export_llm;
mod flags;
mod hydra;
mod llama_py;
mod models;
mod translation;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Args as _, FromArgMatches};
use ptero_export_llama::hub;
use ptero_runner_llama::cli::{console, example};
use serde_json::json;

use self::flags::Upstream;
use self::translation::Translation;
use crate::export;

const EXAMPLE: &str =
    "compat export_llama -c consolidated.00.pth -p params.json -kv --qnn --pt2e_quantize qnn_16a4w";
const RUNNERS: &str = "the file is for ptero-run, which also takes llama_main's flags, and for \
                       ExecuTorch's qnn_llama_runner; ExecuTorch's llama_main cannot run it, as it \
                       has no `forward` method";

/// Export with the flags of ExecuTorch's exporters
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = example(EXAMPLE))]
pub struct Args {
    #[command(subcommand)]
    exporter: Exporter,
}

#[derive(clap::Subcommand, Clone, Debug)]
enum Exporter {
    /// In place of `python -m executorch.examples.models.llama.export_llama`
    #[command(name = "export_llama", alias = "export_llama.py")]
    ExportLlama(Words),
    /// In place of `python examples/qualcomm/oss_scripts/llama/llama.py`
    #[command(name = "llama.py")]
    LlamaPy(Words),
    /// In place of `python -m executorch.extension.llm.export.export_llm`
    #[command(name = "export_llm", alias = "export_llm.py")]
    ExportLlm(export_llm::Args),
}

/// Left unparsed, as clap cannot read flags such as `-kv`.
#[derive(clap::Args, Clone, Debug)]
#[command(disable_help_flag = true)]
struct Words {
    /// The exporter's flags; --help lists them
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

/// The options that every exporter gains.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Options of ptero", about = None)]
struct Native {
    /// Only print the native command
    #[arg(long)]
    dry_run: bool,
    /// Write a file that the x86 emulator can load
    #[arg(long)]
    emulator: bool,
    /// The largest KL divergence from the float model to accept
    #[arg(long, value_name = "X")]
    max_kl: Option<String>,
    /// Qualcomm's SDK, or a folder with its libraries
    #[arg(long, value_name = "DIR")]
    qnn_sdk: Option<String>,
    /// Accept Qualcomm's licence, and install its libraries if they are missing
    #[arg(long)]
    accept_qnn_license: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let outcome = match args.exporter {
        Exporter::ExportLlama(words) => translate::<export_llama::Flags>(words.flags),
        Exporter::LlamaPy(words) => translate::<llama_py::Flags>(words.flags),
        Exporter::ExportLlm(args) => args.translate(),
    };
    outcome.and_then(execute).or_else(|error| {
        // Help comes this way too.
        let usage: clap::Error = error.downcast()?;
        _ = usage.print();
        Ok(ExitCode::from(usage.exit_code() as u8))
    })
}

/// An exporter's command line, understood.
struct Request {
    translation: Translation,
    native: Native,
    output: PathBuf,
}

fn translate<U: Upstream>(words: Vec<String>) -> anyhow::Result<Request> {
    let mut translation = Translation::default();
    let (flags, native) = flags::parse::<U>(words, &mut translation)?;
    Ok(Request {
        output: flags.translate(&mut translation)?,
        translation,
        native,
    })
}

fn execute(request: Request) -> anyhow::Result<ExitCode> {
    let Request {
        mut translation,
        native,
        output,
    } = request;
    translation.check_chip()?;
    if !native.dry_run {
        drop_unserved_data_sets(&mut translation)?;
    }
    translation.switch("--emulator", native.emulator);
    translation.optional("--max-kl", native.max_kl);
    translation.optional("--qnn-sdk", native.qnn_sdk);
    translation.switch("--accept-qnn-license", native.accept_qnn_license);
    translation.switch("--json", native.json);
    translation.option("--output", output.display());
    translation.note(RUNNERS);

    let Translation {
        words,
        notes,
        names_output,
        ..
    } = translation;
    let command = clap::Command::new("ptero export").no_binary_name(true);
    let matches = export::Args::augment_args(command).try_get_matches_from(&words)?;
    notes.iter().for_each(console::note);
    let line = format!("ptero export {}", translation::shell_line(&words));
    match (native.json, native.dry_run) {
        (false, _) => console::print(line + "\n")?,
        (true, true) => console::print_json(&json!({"command": line, "arguments": words}))?,
        (true, false) => console::note(format_args!("running {line}")),
    }
    if native.dry_run {
        return Ok(ExitCode::SUCCESS);
    }
    let _folders = NewFolders::for_file(output)?;
    let mut args = export::Args::from_arg_matches(&matches)?;
    args.output_is_default = !names_output;
    export::run(args)
}

/// A command that worked with upstream's calibration should not fail for want of its text.
fn drop_unserved_data_sets(translation: &mut Translation) -> anyhow::Result<()> {
    use hub::Error::{Denied, Gated, Network, NoSuchDataSet, Offline, TokenRejected};
    for id in translation.data_sets.clone() {
        match ptero_datasets::check_source(id.as_ref(), &export::hub()) {
            Err(ptero_datasets::Error::Hub(
                error @ (Denied { .. }
                | Gated { .. }
                | Network { .. }
                | NoSuchDataSet { .. }
                | Offline { .. }
                | TokenRejected { .. }),
            )) => {
                translation.drop_data_set(&id);
                translation.note(format_args!(
                    "the built-in text takes the place of {id}, which the hub does not serve: {error}"
                ));
            }
            other => other?,
        }
    }
    Ok(())
}

/// The folders that were made for the output, innermost first. Those left empty go again on drop.
struct NewFolders(Vec<PathBuf>);

impl NewFolders {
    fn for_file(mut path: PathBuf) -> anyhow::Result<Self> {
        path.pop();
        let missing = path.ancestors().take_while(|it| !it.exists());
        let folders = Self(missing.map(PathBuf::from).collect());
        std::fs::create_dir_all(&path)
            .with_context(|| format!("cannot create the folder {}", path.display()))?;
        Ok(folders)
    }
}

impl Drop for NewFolders {
    fn drop(&mut self) {
        for folder in &self.0 {
            _ = std::fs::remove_dir(folder);
        }
    }
}
