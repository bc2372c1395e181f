//! `deploy`: from a file on this machine to an answer on a phone.

mod adb;
mod device;
mod transfer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ptero_backend_qnn::{BACKEND_ID, DeviceOs, Sdk, SdkVersion, Soc};
use ptero_runner_llama::{DoctorOptions, Inspection, Severity, doctor, inspect};

use self::adb::{Adb, quote};
use self::device::Device;
use self::transfer::{Item, transfer};
use crate::console;

const RUNNER: &str = "ptero-run";
const DEFAULT_PROMPT: &str = "What is the capital of France?";
const HOW_TO_BUILD: &str = "build one with `cargo xtask build`, adding `--target aarch64-unknown-linux-gnu` for a Linux board";

/// Push a model, a runner and Qualcomm's libraries to a phone, and run the model there
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = "Example:\n  \
    ptero deploy model.pte --runner ptero-run --qnn-sdk ~/qairt/2.51.0 --prompt \"Hello\" -- --max-new-tokens 64")]
pub struct Args {
    /// The model, a .pte file
    file: PathBuf,
    /// The user's message [default: a short question]
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A ptero-run built for the device; `cargo xtask deploy` builds and passes one
    #[arg(long, value_name = "FILE", env = "PTERO_RUNNER")]
    runner: Option<PathBuf>,
    /// The device, as `adb devices` names it [default: ANDROID_SERIAL, or the only one]
    #[arg(short, long)]
    serial: Option<String>,
    /// The device's chip, if it does not say itself
    #[arg(long, value_name = "NAME")]
    soc: Option<Soc>,
    /// The SDK that has the device's libraries [default: QNN_SDK_ROOT]
    #[arg(long, value_name = "DIR")]
    qnn_sdk: Option<PathBuf>,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The folder on the device
    #[arg(long, value_name = "DIR", default_value = "/data/local/tmp/ptero", value_parser = device_folder)]
    device_dir: String,
    /// More options for `ptero-run run`, such as --json or --max-new-tokens
    #[arg(last = true, value_name = "RUN_OPTIONS")]
    run_options: Vec<String>,
}

fn device_folder(text: &str) -> Result<String, &'static str> {
    match text.starts_with('/') && !text.contains([':', ';']) {
        true => Ok(text.into()),
        false => Err("it must start with `/` and hold no `:` or `;`, which divide library paths"),
    }
}

/// The chip of the attached device, for `--soc auto`.
pub fn attached_soc() -> Result<Soc> {
    Device::probe(&Adb::connect(None)?)?.soc()
}

pub fn run(args: Args) -> Result<ExitCode> {
    let runner = args.runner.as_deref();
    let runner = runner.with_context(|| format!("no --runner is given; {HOW_TO_BUILD}"))?;
    let runner = Item::new(runner, RUNNER.into())?;
    let model = inspect(&args.file)?;
    let mut items = vec![Item::in_folder(&args.file, "models")?];
    if let Some(tokenizer) = &args.tokenizer {
        items.push(Item::in_folder(tokenizer, "tokenizers")?);
    }
    let command = run_command(&args, &items);

    let adb = Adb::connect(args.serial.as_deref())?;
    let mut options = DoctorOptions::default();
    options.tokenizer.clone_from(&args.tokenizer);
    if model.backends.iter().any(|id| id == BACKEND_ID) {
        let device = Device::probe(&adb)?;
        let soc = args.soc.map_or_else(|| device.soc(), Ok)?;
        options.soc = Some(soc);
        check_file(&args.file, &options)?;
        for library in libraries(&model, soc, device.os, args.qnn_sdk.as_deref())? {
            items.push(Item::in_folder(&library, "lib")?);
        }
    } else {
        console::note(
            "this file runs on the device's CPU, so none of Qualcomm's libraries go with it",
        );
        check_file(&args.file, &options)?;
    }

    // The runner goes first, so that a wrong one is found out before gigabytes follow it.
    let folder = quote(&args.device_dir);
    transfer(&adb, &args.device_dir, &[runner])?;
    adb.shell(&format!(
        "cd {folder} && chmod 755 {RUNNER} && ./{RUNNER} --version"
    ))
    .map_err(|error| {
        anyhow::anyhow!("the runner does not start on the device ({error}); {HOW_TO_BUILD}")
    })?;
    transfer(&adb, &args.device_dir, &items)?;
    adb.stream(&command)
}

/// Refuses a file that is damaged, or that the chip cannot run.
fn check_file(file: &Path, options: &DoctorOptions) -> Result<()> {
    let findings = doctor(Some(file), options).findings;
    // Without a chip, the doctor measures this machine's memory, which is not the device's.
    for finding in findings.iter().filter(|it| it.check != "memory") {
        match finding.severity {
            Severity::Error => bail!("{finding}"),
            Severity::Warning => console::warn(finding),
            Severity::Note => {}
        }
    }
    Ok(())
}

/// The four libraries for the device's NPU, if they are new enough for the file.
fn libraries(
    model: &Inspection,
    soc: Soc,
    os: DeviceOs,
    sdk: Option<&Path>,
) -> Result<[PathBuf; 4]> {
    let sdk = match Sdk::find(sdk) {
        Err(ptero_backend_qnn::Error::SdkNotFound { .. }) if os == DeviceOs::Android => bail!(
            "there are no QNN libraries for Android; they come only with the full Qualcomm AI Runtime \
             (QAIRT) SDK, from Qualcomm's Software Center. Unzip it and pass it as --qnn-sdk, or deploy \
             the .cpu.pte file, which needs none"
        ),
        found => found?,
    };
    let libraries = sdk.device_libraries(soc.arch, os)?;
    let runtime = SdkVersion::of_library(&libraries[0]).or_else(|| sdk.version());
    match (
        runtime,
        model.sdk_version.as_deref().and_then(SdkVersion::parse),
    ) {
        (Some(runtime), Some(file)) => ensure!(
            runtime.loads(file),
            "the file was compiled with QNN {file}, and the device's libraries in {} are {runtime}, \
             which cannot load it; use a newer SDK, or export again with this one as --qnn-sdk",
            sdk.root().display()
        ),
        _ => console::warn("cannot tell whether the device's libraries are as new as the file"),
    }
    Ok(libraries)
}

/// What the device's shell runs. `inputs` are the model, then the tokenizer if there is one.
fn run_command(args: &Args, inputs: &[Item]) -> String {
    let mut words = vec![inputs[0].name.clone()];
    words.extend(inputs.get(1).map(|it| format!("--tokenizer={}", it.name)));
    let has_own_prompt = args.run_options.iter().any(|it| it.starts_with("--prompt"));
    let prompt = (args.prompt.as_deref()).or((!has_own_prompt).then_some(DEFAULT_PROMPT));
    words.extend(prompt.map(|text| format!("--prompt={text}")));
    let words: Vec<_> = (words.iter().chain(&args.run_options))
        .map(|it| quote(it))
        .collect();
    let libraries = quote(&format!("{}/lib", args.device_dir));
    format!(
        "cd {} && export LD_LIBRARY_PATH={libraries}\"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}\" \
         ADSP_LIBRARY_PATH={libraries} && exec ./{RUNNER} run {}",
        quote(&args.device_dir),
        words.join(" ")
    )
}
