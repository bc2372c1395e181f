//! The exporter, with the runner's commands for use on the host.

mod allocator;
mod chips;
mod compat;
mod coverage;
mod deploy;
mod eval;
mod export;
mod progress;
mod recipe;
mod sdk;
mod several_chips;
mod tokenize;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use ptero_export_llama::Error;
use ptero_runner_llama::cli::supervisor::supervise;
use ptero_runner_llama::cli::{self, Completions, Failure, console, explained};

/// The hidden command under which an export starts this program again.
const WORKER: &str = "qnn-worker";

/// Exports language models to ExecuTorch programs for Qualcomm's NPU, and runs them
#[derive(Parser)]
#[command(
    name = "ptero",
    version,
    after_help = "Examples:\n  \
        ptero export HuggingFaceTB/SmolLM2-135M-Instruct --soc SM8650 --accept-qnn-license -o m.pte\n  \
        ptero run m.cpu.pte --prompt \"What is the capital of France?\"\n\n\
        Exit status: 0 done, 1 failed, 2 wrong usage, 3 quality gate not met"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Export(Box<export::Args>),
    #[command(flatten)]
    Runner(Box<cli::Command>),
    Eval(eval::Args),
    Recipe(recipe::Args),
    Tokenize(tokenize::Args),
    Compat(Box<compat::Args>),
    Deploy(deploy::Args),
    Chips(chips::Args),
    Sdk(sdk::Args),
    Completions(Completions),
    #[command(name = WORKER, hide = true)]
    Worker,
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    supervise(|| run(command).unwrap_or_else(|error| cli::conclude(Err(failure(error)))))
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Export(args) => export::run(*args),
        Command::Runner(command) => Ok(command.run()),
        Command::Eval(args) => eval::run(args),
        Command::Recipe(args) => recipe::run(args),
        Command::Tokenize(args) => tokenize::run(args),
        Command::Compat(args) => compat::run(*args),
        Command::Deploy(args) => deploy::run(args),
        Command::Chips(args) => chips::run(args),
        Command::Sdk(args) => sdk::run(args),
        Command::Completions(completions) => Ok(completions.run(Cli::command())),
        Command::Worker => {
            allocator::keep_no_free_memory();
            cli::supervisor::step("working for an export");
            ptero_export_llama::serve_as_worker()?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn failure(error: anyhow::Error) -> Failure {
    error
        .downcast()
        .unwrap_or_else(|error: anyhow::Error| match error.downcast_ref() {
            Some(rejected @ Error::Rejected(_)) => Failure::Message(3, explained(rejected)),
            Some(wrong @ Error::Option(_)) => Failure::usage(explained(wrong)),
            // The library's messages hold their causes already.
            Some(other) => Failure::failed(explained(other)),
            None => Failure::failed(Vec::from_iter(error.chain().map(for_terminal)).join(": ")),
        })
}

/// `anyhow` keeps only the words of an error, so the types that name options are asked for.
fn for_terminal(error: &(dyn std::error::Error + 'static)) -> String {
    if let Some(error) = error.downcast_ref::<ptero_runner_llama::Error>() {
        explained(error)
    } else if let Some(error) = error.downcast_ref::<ptero_backend_qnn::Error>() {
        explained(error)
    } else {
        error.to_string()
    }
}
