//! `deploy`: from a file on this machine to an answer on a phone.

mod adb;
mod device;
pub mod maven;
mod report;
mod transfer;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use ptero_backend_qnn::{BACKEND_ID, DeviceOs, Error, Sdk, SdkVersion, Soc};
use ptero_runner_llama::cli::{Failure, pick_from_catalog};
use ptero_runner_llama::{
    Catalog, DoctorOptions, Inspection, Severity, doctor, has_probe, inspect,
};
use ptero_runtime::Program;

use self::adb::{Adb, quote};
use self::device::Device;
use self::report::Deployed;
use self::transfer::{Item, claim, transfer};
use crate::console;

const RUNNER: &str = "ptero-run";
const DEFAULT_FOLDER: &str = "/data/local/tmp/ptero";
/// The options of `ptero-run run` that give it something to answer.
const INPUTS: [&str; 4] = ["--prompt", "--prompt-file", "--prompt-ids", "--messages"];
const QUALITY_NOT_MET: u8 = 3;
const DEFAULT_PROMPT: &str = "What is the capital of France?";
const HOW_TO_BUILD: &str = "build one with `cargo xtask build`, adding `--target aarch64-unknown-linux-gnu` for a Linux board";

/// Push a model, a runner and Qualcomm's libraries to a phone, and run the model there
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = "Example:\n  \
    ptero deploy model.pte --runner ptero-run --accept-qnn-license --prompt \"Hello\" -- --max-new-tokens 64")]
pub struct Args {
    /// The model, a .pte file or a catalog
    file: PathBuf,
    /// The user's message [default: a short question, unless RUN_OPTIONS give a prompt or messages]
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
    /// An SDK with the device's libraries, or Qualcomm's qnn-runtime .aar [default: QNN_SDK_ROOT,
    /// or else that package, from Maven Central]
    #[arg(long, value_name = "PATH")]
    qnn_sdk: Option<PathBuf>,
    /// Accept the licence of Qualcomm's package qnn-runtime, and download it if it is needed
    #[arg(long)]
    accept_qnn_license: bool,
    /// The Maven repository that has that package
    #[arg(long, value_name = "URL", env = "PTERO_MAVEN_URL", default_value = maven::CENTRAL)]
    maven_url: String,
    /// A tokenizer file, for a model that holds none
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The folder on the device
    #[arg(long, value_name = "DIR", default_value = DEFAULT_FOLDER, value_parser = device_folder)]
    device_dir: String,
    /// Go straight to the prompt, without running the file's selftest on the device
    #[arg(long)]
    no_selftest: bool,
    /// Run the selftest and time every length, and write the results, with no personal data, to
    /// this file [default: X.device.json]
    #[arg(long, value_name = "FILE", conflicts_with = "no_selftest")]
    report: Option<Option<PathBuf>>,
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

pub fn run(mut args: Args) -> Result<ExitCode> {
    let runner = args.runner.as_deref();
    let runner = runner.with_context(|| format!("no --runner is given; {HOW_TO_BUILD}"))?;
    let runner = Item::new(runner, RUNNER.into())?;
    if Catalog::is_named_like_one(&args.file) {
        args.file = file_for_device(&args)?;
    }
    let model = inspect(&args.file)?;
    let report = args.report.as_ref();
    let report = report.map(|named| report::checked_path(named.as_deref(), &args.file));
    let report = report.transpose()?;
    let mut items = vec![Item::in_folder(&args.file, "models")?];
    if let Some(tokenizer) = &args.tokenizer {
        items.push(Item::in_folder(tokenizer, "tokenizers")?);
    }
    let command = run_command(&args, &items);

    let adb = Adb::connect(args.serial.as_deref())?;
    let unpacked = tempfile::tempdir().context("cannot create a temporary folder")?;
    let mut options = DoctorOptions::default();
    options.tokenizer.clone_from(&args.tokenizer);
    if model.backends.iter().any(|id| id == BACKEND_ID) {
        let device = Device::probe(&adb)?;
        let soc = args.soc.map_or_else(|| device.soc(), Ok)?;
        options.soc = Some(soc);
        check_file(&args.file, &options)?;
        for library in libraries(&model, soc, device.os, &args, unpacked.path())? {
            items.push(Item::in_folder(&library, "lib")?);
        }
    } else {
        console::note(
            "this file runs on the device's CPU, so none of Qualcomm's libraries go with it",
        );
        check_file(&args.file, &options)?;
    }

    if args.device_dir != DEFAULT_FOLDER {
        claim(&adb, &args.device_dir, items.iter().chain([&runner]))?;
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
    if let Some(path) = &report {
        let deployed = Deployed {
            adb: &adb,
            args: &args,
            model: &model,
            name: &items[0].name,
            chip: options.soc,
        };
        deployed.report(path)?;
        if args.prompt.is_none() && args.run_options.is_empty() {
            return Ok(ExitCode::SUCCESS);
        }
    } else if !args.no_selftest && !passes_selftest(&adb, &args, &items[0])? {
        let message = "the file fails its selftest on this device, so its answers cannot be trusted; \
                       `ptero-run selftest --json` there gives a record for a bug report, and \
                       --no-selftest runs it anyway";
        return Err(Failure::Message(QUALITY_NOT_MET, message.into()).into());
    }
    adb.stream(&command)
}

/// The file that the catalog in `args` has for the device.
fn file_for_device(args: &Args) -> Result<PathBuf> {
    let chip = match args.soc {
        Some(chip) => Some(chip),
        None => (Device::probe(&Adb::connect(args.serial.as_deref())?)?.soc()).ok(),
    };
    let (entry, file) = pick_from_catalog(&args.file, chip)?;
    entry.verify(&file)?;
    Ok(file)
}

/// A file or a runner that cannot be tested gets a note, and passes. If the file does not load,
/// the run that follows says why.
fn passes_selftest(adb: &Adb, args: &Args, model: &Item) -> Result<bool> {
    if !has_probe(&Program::open(&args.file)?) {
        console::note("the file has no probe, so its answers on this device cannot be checked");
        return Ok(true);
    }
    // Stdout is for the answer alone.
    let status = adb.stream(&on_device(
        args,
        &format!("selftest {} >&2", quote(&model.name)),
    ))?;
    let has_failed = status == ExitCode::from(QUALITY_NOT_MET);
    if !has_failed && status != ExitCode::SUCCESS {
        console::warn("the selftest could not run on the device");
    }
    Ok(!has_failed)
}

/// Refuses a file that is damaged, or that the chip cannot run.
fn check_file(file: &Path, options: &DoctorOptions) -> Result<()> {
    let findings = doctor(Some(file), options).findings;
    // Without a chip, the doctor measures this machine's memory, which is not the device's.
    for finding in findings.iter().filter(|it| it.check != "memory") {
        match finding.severity {
            Severity::Error => bail!(ptero_runner_llama::cli::explained(finding)),
            Severity::Warning => console::finding(finding),
            Severity::Note => {}
        }
    }
    Ok(())
}

/// The libraries for the device's NPU, if they are new enough for the file.
fn libraries(
    model: &Inspection,
    soc: Soc,
    os: DeviceOs,
    args: &Args,
    scratch: &Path,
) -> Result<Vec<PathBuf>> {
    let compiler = model.sdk_version.as_deref().and_then(SdkVersion::parse);
    let delegates = model.methods.iter().flat_map(|method| &method.delegates);
    let mut binaries = delegates.filter_map(|delegate| delegate.qnn.as_ref());
    let prepares = binaries.any(|binary| binary.prepared_on_device);
    let from_package =
        |aar: PathBuf| anyhow::Ok((maven::unpack(&aar, soc.arch, prepares, scratch)?, aar, None));
    let from_sdk = |path| {
        let sdk = Sdk::find(path)?;
        let mut libraries = Vec::from(sdk.device_libraries(soc.arch, os)?);
        if prepares {
            let compiler = libraries[0].with_file_name(Sdk::PREPARE_LIBRARY);
            if !compiler.is_file() {
                let folder = compiler.parent().unwrap_or(sdk.root()).into();
                return Err(Error::MissingPrepareLibrary { folder });
            }
            libraries.push(compiler);
        }
        Ok((libraries, sdk.root().to_owned(), sdk.version()))
    };
    let (libraries, source, stated) = match args.qnn_sdk.as_deref() {
        Some(aar) if aar.is_file() || aar.extension() == Some("aar".as_ref()) => {
            ensure!(
                os == DeviceOs::Android,
                "an .aar has libraries for Android, and the device runs Linux; pass the folder \
                 that `ptero sdk install --arch aarch64` prints as --qnn-sdk"
            );
            from_package(aar.into())?
        }
        named => match from_sdk(named) {
            Err(Error::SdkNotFound { .. } | Error::MissingDeviceLibraries { .. })
                if named.is_none() && os == DeviceOs::Android =>
            {
                let release = SdkVersion::for_device(soc.arch, compiler).max(SdkVersion::pinned());
                from_package(maven::fetch(
                    &args.maven_url,
                    release,
                    args.accept_qnn_license,
                )?)?
            }
            found => found?,
        },
    };
    match (SdkVersion::of_library(&libraries[0]).or(stated), compiler) {
        (Some(runtime), Some(file)) => ensure!(
            runtime.loads(file),
            "the file was compiled with QNN {file}, and the device's libraries in {} are {runtime}, \
             which cannot load it; use a newer SDK, or export again with this one as --qnn-sdk",
            source.display()
        ),
        _ => console::warn("cannot tell whether the device's libraries are as new as the file"),
    }
    Ok(libraries)
}

/// What the device's shell runs. `inputs` are the model, then the tokenizer if there is one.
fn run_command(args: &Args, inputs: &[Item]) -> String {
    let mut words = vec![inputs[0].name.clone()];
    words.extend(inputs.get(1).map(|it| format!("--tokenizer={}", it.name)));
    let is_input = |word: &String| {
        let name = word.split('=').next().unwrap_or_default();
        INPUTS.contains(&name) || word.starts_with("-p")
    };
    let has_own_prompt = args.run_options.iter().any(is_input);
    let prompt = (args.prompt.as_deref()).or((!has_own_prompt).then_some(DEFAULT_PROMPT));
    words.extend(prompt.map(|text| format!("--prompt={text}")));
    let words: Vec<_> = (words.iter().chain(&args.run_options))
        .map(|it| quote(it))
        .collect();
    on_device(args, &format!("run {}", words.join(" ")))
}

/// The shell command that gives the device's runner `arguments`, which are quoted already.
fn on_device(args: &Args, arguments: &str) -> String {
    let libraries = quote(&format!("{}/lib", args.device_dir));
    format!(
        "cd {} && export LD_LIBRARY_PATH={libraries}\"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}\" \
         ADSP_LIBRARY_PATH={libraries} DSP_LIBRARY_PATH={libraries} && exec ./{RUNNER} {arguments}",
        quote(&args.device_dir),
    )
}
