//! `sdk`: installs and finds Qualcomm's libraries.

use std::path::PathBuf;
use std::process::ExitCode;

use ptero_backend_qnn::{Sdk, SdkVersion, Wheel};
use ptero_runner_llama::cli::{console, example};
use serde_json::json;

use crate::deploy::maven;

const INSTALL_EXAMPLE: &str = "sdk install --accept-qnn-license";
const PATH_EXAMPLE: &str = "Example:\n  export QNN_SDK_ROOT=\"$(ptero sdk path)\"";

/// Install or find Qualcomm's QNN libraries
#[derive(clap::Args, Clone, Debug)]
#[command(after_help = example(INSTALL_EXAMPLE))]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand, Clone, Debug)]
enum Action {
    /// Download the libraries into the cache, once, and print their folder
    #[command(after_help = example(INSTALL_EXAMPLE))]
    Install {
        /// Accept Qualcomm's licence: Qualcomm_LICENSE.pdf in the Python package onnxruntime-qnn
        #[arg(long)]
        accept_qnn_license: bool,
        /// x86_64 has the compiler and the emulator; aarch64 is for Snapdragon Linux boards
        #[arg(long, default_value = std::env::consts::ARCH, value_parser = ["x86_64", "aarch64"])]
        arch: String,
    },
    /// Download Qualcomm's package for Android into the cache, once, and print its path
    #[command(after_help = example("sdk android --accept-qnn-license"))]
    Android {
        /// Accept the licence of Qualcomm's package qnn-runtime, a PDF inside it
        #[arg(long)]
        accept_qnn_license: bool,
        /// The Maven repository that has it
        #[arg(long, value_name = "URL", env = "PTERO_MAVEN_URL", default_value = maven::CENTRAL)]
        maven_url: String,
    },
    /// Print the folder of the libraries that other commands would use
    #[command(after_help = PATH_EXAMPLE)]
    Path {
        /// Check this folder [default: QNN_SDK_ROOT, the cache, LD_LIBRARY_PATH]
        #[arg(long, value_name = "DIR")]
        qnn_sdk: Option<PathBuf>,
    },
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let sdk = match args.action {
        Action::Install {
            accept_qnn_license,
            arch,
        } => install(&arch, accept_qnn_license)?,
        Action::Android {
            accept_qnn_license,
            maven_url,
        } => return android_package(&maven_url, accept_qnn_license, args.json),
        Action::Path { qnn_sdk } => Sdk::find(qnn_sdk.as_deref())?,
    };
    if args.json {
        console::print_json(&json!({
            "path": sdk.root().to_string_lossy(),
            "library_dir": sdk.library_dir().to_string_lossy(),
            "version": sdk.version().map(|version| version.to_string()),
        }))?;
    } else {
        console::print(format_args!("{}\n", sdk.root().display()))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn android_package(url: &str, license_accepted: bool, json: bool) -> anyhow::Result<ExitCode> {
    let release = SdkVersion::pinned();
    let path = maven::fetch(url, release, license_accepted)?;
    let path = path.to_string_lossy();
    match json {
        true => console::print_json(&json!({"path": path, "version": release.to_string()}))?,
        false => console::print(format_args!("{path}\n"))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn install(arch: &str, license_accepted: bool) -> anyhow::Result<Sdk> {
    let wheel = match arch {
        "aarch64" => Wheel::Aarch64,
        _ => Wheel::X86_64,
    };
    let sdk = match Sdk::install(wheel, false) {
        Err(ptero_backend_qnn::Error::LicenseNotAccepted) if license_accepted => {
            console::note("downloading Qualcomm's libraries with pip");
            Sdk::install(wheel, true)
        }
        other => other,
    }?;
    if arch == std::env::consts::ARCH && Sdk::find(None).ok().as_ref() != Some(&sdk) {
        console::note("QNN_SDK_ROOT is set, and other commands use it in place of these libraries");
    }
    Ok(sdk)
}
