//! `ptero eval`

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use ptero_export_llama::{Error, EvalOptions, evaluate};
use ptero_runner_llama::cli::{console, example, supervisor};
use ptero_runner_llama::{LoadOptions, Model};

use crate::export::SourceArgs;
use crate::progress::Progress;

/// Compare an exported file with the float model on a text
#[derive(clap::Args)]
#[command(after_help = example("eval model.cpu.pte --against HuggingFaceTB/SmolLM2-135M-Instruct --text notes.txt"))]
pub struct Args {
    /// The .pte file: a twin, ExecuTorch's for XNNPACK, or one for the emulator, which takes seconds a call
    file: PathBuf,
    /// The float model: a Hugging Face id, a folder or a checkpoint file
    #[arg(long, value_name = "MODEL")]
    against: PathBuf,
    /// The text, which gets no chat template: a file, wikitext, or a data set as owner/name:config:split
    #[arg(long, value_name = "FILE|ID")]
    text: PathBuf,
    /// The most windows to compare
    #[arg(long, value_name = "N", default_value_t = EvalOptions::default().windows)]
    windows: usize,
    /// The tokens in a window [default: 512, or the file's context if less]
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Write the file's logits as f32 [windows, window, vocabulary]
    #[arg(long, value_name = "X.npy")]
    save_logits: Option<PathBuf>,
    #[command(flatten)]
    source: SourceArgs,
    /// A .ptd file with the weights of an ExecuTorch file; repeat it for more
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Threads for a CPU file [default: all cores]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Qualcomm's SDK [default: QNN_SDK_ROOT, else the installed one]
    #[arg(long, value_name = "DIR")]
    qnn_sdk: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Show the log of Qualcomm's library
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    ptero_backend_qnn::diagnostics::set_verbose(args.verbose);
    if let Some(path) = &args.save_logits {
        let checked = ptero_pipeline::npy::check_replaceable(path, "save_logits", &[&args.file]);
        checked.map_err(Error::from)?;
    }
    supervisor::step("loading the file");
    let mut load = LoadOptions::default();
    load.threads = args.threads;
    load.qnn_sdk = args.qnn_sdk;
    load.data = args.data;
    let mut model = Model::load(&args.file, &load).map_err(Error::from)?;
    model.findings().iter().for_each(console::finding);

    let mut options = EvalOptions::default();
    (options.window, options.windows) = (args.window, args.windows);
    (options.source, options.save_logits) = (args.source.into(), args.save_logits);
    let progress = Progress::new();
    let found = evaluate(&mut model, &args.against, &args.text, &options, &|event| {
        progress.show(event)
    })?;
    drop(progress);
    if args.json {
        console::print_json(&found)?;
    } else {
        console::print(format_args!(
            "KL          {:.4}\ntop-1       {:.1}%\nperplexity  {:.2} (float {:.2})\ntokens      {}\n",
            found.kl,
            100.0 * found.top1,
            found.perplexity,
            found.float_perplexity,
            found.tokens
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}
