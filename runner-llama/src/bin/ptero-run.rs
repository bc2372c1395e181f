//! The runner that goes to the device.

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use ptero_runner_llama::cli::supervisor::supervise;
use ptero_runner_llama::cli::{self, Completions, UpstreamFlags};

/// Runs language models from .pte files on Qualcomm's NPU or the CPU
#[derive(Parser)]
#[command(
    name = "ptero-run",
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true,
    after_help = "Examples:\n  \
        ptero-run run model.pte --prompt \"What is the capital of France?\"\n  \
        ptero-run --model_path model.pte --tokenizer_path tokenizer.json --prompt hello"
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    upstream: UpstreamFlags,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Runner(Box<cli::Command>),
    Completions(Completions),
}

fn main() -> ExitCode {
    let Cli { command, upstream } = Cli::parse();
    match command {
        Some(Command::Runner(command)) => supervise(|| command.run()),
        Some(Command::Completions(completions)) => completions.run(Cli::command()),
        None => supervise(|| upstream.run()),
    }
}
