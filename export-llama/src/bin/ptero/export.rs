//! `ptero export`

use std::path::PathBuf;
use std::process::ExitCode;

use ptero_export_llama::checkpoint::SourceOptions;
use ptero_export_llama::hub::Hub;
use ptero_export_llama::{Backend, Effort, Error, Export, ExportOptions, Goal, Mode, Report, Soc};
use ptero_runner_llama::cli::{Failure, console, example};

use crate::progress::Progress;
use crate::several_chips::Chips;

/// Quantize a model, compile it for a chip, and measure what it lost
#[derive(clap::Args)]
#[command(after_help = example("export HuggingFaceTB/SmolLM2-135M-Instruct --soc SM8650 --accept-qnn-license"))]
pub struct Args {
    /// A Hugging Face id, a folder, a checkpoint file, or a .pt2 file from torch.export
    model: PathBuf,
    /// The chip, such as SM8650; `auto` for the attached phone's; or `phones` for the fewest files
    /// that serve all phones. Several give X-CHIP.pte each, and X.catalog.json
    #[arg(long, value_name = "NAME,...")]
    soc: Option<String>,
    /// The program; X.cpu.pte and X.report.* go beside it [default: <model>-<soc>.pte]
    #[arg(short, long, value_name = "X.pte")]
    output: Option<PathBuf>,
    /// Set where `output` is another tool's default name, which the user did not choose.
    #[arg(skip)]
    pub output_is_default: bool,
    /// 16a4w, 16a8w, 16a16w, 8a8w, fp16, or a file from `ptero recipe` [default: 16a4w for a
    /// language model, else 16a8w]
    #[arg(long)]
    recipe: Option<String>,
    /// How long to quantize
    #[arg(long, value_enum, default_value = "normal")]
    effort: Effort,
    /// Make the best file of at most this size, such as 140MB or 1.2GB
    #[arg(long, value_name = "SIZE", value_parser = bytes, group = "goal")]
    target_size: Option<u64>,
    /// Make the best file that reads at most so many bytes of weights for a token
    #[arg(long, value_name = "SIZE", value_parser = bytes, group = "goal")]
    target_read: Option<u64>,
    /// Make the smallest file with at most this KL; it may quantize three times
    #[arg(long, value_name = "X", group = "goal")]
    target_kl: Option<f64>,
    /// Which methods the file has
    #[arg(long, value_enum, default_value = "hybrid")]
    mode: Mode,
    /// The most tokens of prompt and answer; several lengths share one file [default: 512,2048,4096
    /// where the chip shares weights between methods, else 4096]
    #[arg(long, value_name = "N,...", value_delimiter = ',', num_args = 1, action = clap::ArgAction::Set)]
    context: Vec<usize>,
    /// The tokens in one prefill call [default: 128]
    #[arg(long, value_name = "N")]
    prefill: Option<usize>,
    /// The number of context binaries [default: one for the head, and the others within 1 GB and
    /// this machine's memory]
    #[arg(long, value_name = "N")]
    shards: Option<usize>,
    /// How hard Qualcomm's compiler works, from 1 to 3 [default: 1]
    #[arg(long, value_name = "N")]
    optimization_level: Option<u8>,
    /// What to calibrate on: a text, JSON, CSV or Parquet file, wikitext, or a data set as
    /// owner/name:config:split; for a model that takes pictures, also a picture or a folder of them;
    /// for a .pt2 file, X.npz with samples of each input; may be repeated
    #[arg(long, value_name = "FILE|ID")]
    calibration: Vec<PathBuf>,
    /// For a .pt2 file, the shape of an input with dynamic sizes; may be repeated [default: the samples']
    #[arg(long, value_name = "NAME=N,...", value_parser = shape)]
    shape: Vec<(String, Vec<usize>)>,
    /// Reject an export whose KL from the float model is higher
    #[arg(long, value_name = "X", default_value_t = ExportOptions::DEFAULT_MAX_KL)]
    max_kl: f64,
    /// Reject an export on which Qualcomm's emulator is further from the twin [default: 0.03; 0.05 on v68]
    #[arg(long, value_name = "X")]
    max_emulator_kl: Option<f64>,
    /// For outputs that are not logits, reject an export whose mean cosine with the float model is lower
    #[arg(long, value_name = "X", default_value_t = ExportOptions::DEFAULT_MIN_COSINE)]
    min_cosine: f64,
    /// The same limit for Qualcomm's emulator against the twin
    #[arg(long, value_name = "X", default_value_t = ExportOptions::DEFAULT_MIN_EMULATOR_COSINE)]
    min_emulator_cosine: f64,
    /// Make a file that the x86 emulator can load; in hybrid mode it is twice as large
    #[arg(long)]
    emulator: bool,
    /// What runs the file
    #[arg(long, value_enum, default_value = "qnn")]
    backend: Backend,
    /// Seeds the rotations and the model's own calibration text
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    source: SourceArgs,
    /// The token before a plain prompt [default: the tokenizer's]
    #[arg(long, value_name = "ID")]
    bos_id: Option<u32>,
    /// Tokens that end an answer, besides the model's own
    #[arg(long, value_name = "ID,ID", value_delimiter = ',')]
    stop_ids: Vec<u32>,
    /// Qualcomm's SDK [default: QNN_SDK_ROOT, else the installed one]
    #[arg(long, value_name = "DIR")]
    qnn_sdk: Option<PathBuf>,
    /// Accept Qualcomm's licence, so that its libraries may be downloaded
    #[arg(long)]
    accept_qnn_license: bool,
    /// Neither read nor keep quantized weights in the user's cache
    #[arg(long)]
    no_cache: bool,
    /// Write the graph's text after each pass to this folder
    #[arg(long, value_name = "DIR")]
    dump_ir: Option<PathBuf>,
    /// Write each layer's output on the twin and on the emulator to this folder, as .npy files
    #[arg(long, value_name = "DIR")]
    dump_layers: Option<PathBuf>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// The most threads to compute on [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Show the log of Qualcomm's library
    #[arg(short, long)]
    verbose: bool,
}

/// Files to use in place of a model's own.
#[derive(clap::Args)]
pub struct SourceArgs {
    /// The model's config.json or params.json, if it is not beside the weights
    #[arg(long, value_name = "FILE")]
    params: Option<PathBuf>,
    /// The model's tokenizer, if it is not beside the weights
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// A PEFT LoRA adapter to merge into the model: a folder or a Hugging Face id
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Whether Meta's quantized checkpoint is a SpinQuant one [default: yes, unless it is QLoRA]
    #[arg(long, value_name = "true|false")]
    spinquant: Option<bool>,
}

impl From<SourceArgs> for SourceOptions {
    fn from(args: SourceArgs) -> Self {
        let mut options = Self::default();
        options.hub = hub();
        (options.config, options.tokenizer) = (args.params, args.tokenizer);
        (options.adapter, options.spinquant) = (args.adapter, args.spinquant);
        options
    }
}

/// The hub of the environment, whose retries the user hears of.
pub fn hub() -> Hub {
    let mut hub = Hub::from_env();
    hub.notify = |text| console::note(text);
    hub
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (model, json) = (args.model.clone(), args.json);
    if let Some(threads) = args.threads {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.into());
        pool.build_global()?;
    }
    let chips = chips(&args)?;
    let options = options(args, chips.list.first().copied())?;
    if chips.are_several() {
        return crate::several_chips::export(&model, options, &chips, json);
    }
    let progress = Progress::new();
    let listener = |event: ptero_export_llama::Event<'_>| progress.show(event);
    let export = Export::plan(model, options, &listener)?;
    let [page, rejected_page] = [true, false].map(|accepted| export.report_page(accepted));
    let outcome = export.run();
    drop(progress);
    let show = |report: &Report, page: PathBuf| {
        if json {
            console::say(format_args!("the report is {}", page.display()));
            console::print_json(report)
        } else {
            console::print(format_args!("{report}{:9} {}\n", "report", page.display()))
        }
    };
    match outcome {
        Ok(report) => {
            show(&report, page)?;
            console::say(format_args!(
                "done in {:.0} s",
                report.stages.values().sum::<f64>()
            ));
            Ok(ExitCode::SUCCESS)
        }
        Err(Error::Rejected(report)) => {
            // The gate's status matters more than a closed pipe.
            let _ = show(&report, rejected_page);
            Err(Error::Rejected(report).into())
        }
        Err(other) => Err(other.into()),
    }
}

fn shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let form = "give an input's name and its sizes, such as image=1,3,224,224";
    let (name, sizes) = text.split_once('=').ok_or(form)?;
    let sizes = sizes
        .split(',')
        .map(|size| size.trim().parse().map_err(|_| form));
    Ok((name.into(), sizes.collect::<Result<_, _>>()?))
}

fn bytes(text: &str) -> Result<u64, String> {
    let bytes = parse_size::parse_size(text).ok();
    // A bare number is more likely megabytes than bytes.
    let has_unit = text.ends_with(char::is_alphabetic);
    (bytes.filter(|_| has_unit)).ok_or("give a number and a unit, such as 140MB or 1.2GB".into())
}

fn chips(args: &Args) -> anyhow::Result<Chips> {
    let recipe = args.recipe.as_deref().map(crate::recipe::find);
    let in_fp16 = recipe
        .transpose()?
        .is_some_and(|it| it.quantization().is_none());
    match args.soc.as_deref() {
        Some("auto") => Ok(Chips {
            list: vec![crate::deploy::attached_soc()?],
            share_a_twin: false,
        }),
        Some(names) => Ok(Chips::parse(names, in_fp16)?),
        None if args.backend == Backend::Cpu => Ok(Chips::default()),
        None => Err(Failure::usage(
            "--soc is needed and has no default, as a file for one chip may not load on another; \
             name the chip (such as --soc SM8650), give --soc phones for all phones, or give --soc auto with the phone attached",
        )
        .into()),
    }
}

fn options(args: Args, soc: Option<Soc>) -> anyhow::Result<ExportOptions> {
    let mut options = ExportOptions::for_cpu();
    options.soc = soc;
    options.backend = args.backend;
    options.output = args.output;
    options.output_is_default = args.output_is_default;
    if let Some(name) = &args.recipe {
        options.recipe = crate::recipe::find(name)?;
    }
    options.effort = args.effort;
    options.goal = (args.target_size.map(Goal::FileBytes))
        .or(args.target_read.map(Goal::ReadBytes))
        .or(args.target_kl.map(Goal::Kl));
    options.mode = args.mode;
    options.contexts = args.context;
    options.prefill = args.prefill;
    options.shards = args.shards;
    options.optimization_level = args.optimization_level;
    options.calibration = args.calibration;
    options.shapes = args.shape.into_iter().collect();
    options.max_kl = args.max_kl;
    options.max_emulator_kl = args.max_emulator_kl;
    options.min_cosine = args.min_cosine;
    options.min_emulator_cosine = args.min_emulator_cosine;
    options.dump_layers = args.dump_layers;
    options.emulator = args.emulator;
    options.seed = args.seed;
    options.source = args.source.into();
    options.bos_id = args.bos_id;
    options.stop_ids = args.stop_ids;
    options.qnn_sdk = args.qnn_sdk;
    options.accept_qnn_license = args.accept_qnn_license;
    options.cache = options.cache.take().filter(|_| !args.no_cache);
    options.dump_ir = args.dump_ir;
    options.worker = Some(vec![own_program()?.into(), crate::WORKER.into()]);
    options.verbose = args.verbose;
    Ok(options)
}

/// This very program, even if an update replaces its file during a long export.
fn own_program() -> std::io::Result<PathBuf> {
    let running = PathBuf::from("/proc/self/exe");
    if running.exists() {
        Ok(running)
    } else {
        std::env::current_exe()
    }
}
