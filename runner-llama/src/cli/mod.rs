//! The command line that `ptero-run` and `ptero` share.
//!
//! ```no_run
//! use clap::Parser;
//! use ptero_runner_llama::cli::{Command, supervisor};
//!
//! #[derive(Parser)]
//! struct Cli {
//!     #[command(subcommand)]
//!     command: Command,
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     let cli = Cli::parse();
//!     supervisor::supervise(|| cli.command.run())
//! }
//! ```

mod advice;
mod args;
mod bench;
mod bench_encoder;
mod call;
mod catalog;
mod chat;
pub mod console;
mod embed;
mod explain;
mod failure;
mod generation_args;
mod library_call;
mod output;
mod profile;
mod prompt_file;
mod run;
mod saved;
mod selftest;
mod serve;
pub mod supervisor;
mod texts;
mod upstream;

use std::process::ExitCode;

use clap::{Args, Subcommand};

pub use advice::{explained, with_flags};
pub use catalog::pick_from_catalog;
pub use failure::{Failure, conclude};
pub use upstream::UpstreamFlags;

/// The commands that run or explain a `.pte` file.
#[derive(Subcommand, Clone, Debug)]
#[non_exhaustive]
pub enum Command {
    /// Answer one prompt
    #[command(after_help = example("run model.pte --prompt \"What is the capital of France?\""))]
    Run(run::Run),
    /// Hold a conversation
    #[command(after_help = example("chat model.pte --system \"Answer in one sentence.\""))]
    Chat(chat::Chat),
    /// Turn texts into vectors with an embedding model
    #[command(after_help = example("embed embedder.cpu.pte --text \"A cat sleeps.\" \"Rain is due.\""))]
    Embed(embed::Embed),
    /// Put texts in the order of how well they answer a query
    #[command(after_help = example("rerank reranker.cpu.pte --query \"Will it rain?\" --text-file passages.txt"))]
    Rerank(embed::Rerank),
    /// Answer over HTTP, with OpenAI's interface
    #[command(after_help = example("serve model.cpu.pte --port 8080"))]
    Serve(serve::Serve),
    /// Run a method of any .pte file on .npy files
    #[command(after_help = example("call model.pte --input image.npy --output results"))]
    Call(call::Call),
    /// Show what is in a .pte file
    #[command(after_help = example("inspect model.pte"))]
    Inspect(explain::Inspect),
    /// Check that a file, a chip and Qualcomm's libraries go together
    #[command(after_help = example("doctor model.pte --soc SM8650"))]
    Doctor(explain::Doctor),
    /// Check that this machine answers as the model did when it was exported
    #[command(after_help = example("selftest model.pte --json"))]
    Selftest(selftest::Selftest),
    /// Measure the speed of prefill and decode, or of embedding
    #[command(after_help = example("bench model.cpu.pte --prompt-tokens 128 --new-tokens 64 --threads 2"))]
    Bench(bench::Bench),
}

impl Command {
    /// Runs the command and prints its failure, if any. Call it within [`supervisor::supervise`].
    pub fn run(self) -> ExitCode {
        conclude(match self {
            Self::Run(run) => run.run(),
            Self::Chat(chat) => chat.run(),
            Self::Embed(embed) => embed.run(),
            Self::Rerank(rerank) => rerank.run(),
            Self::Serve(serve) => serve.run(),
            Self::Call(call) => call.run(),
            Self::Inspect(inspect) => inspect.run(),
            Self::Doctor(doctor) => doctor.run(),
            Self::Selftest(selftest) => selftest.run(),
            Self::Bench(bench) => bench.run(),
        })
    }
}

/// Print a shell's completion script
#[derive(Args, Clone, Debug)]
#[command(after_help = example("completions bash >> ~/.bash_completion"))]
pub struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

impl Completions {
    /// Prints the script for `command`, which is the binary's whole command line.
    pub fn run(self, mut command: clap::Command) -> ExitCode {
        let (name, mut script) = (command.get_name().to_owned(), Vec::new());
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        conclude(console::print(String::from_utf8_lossy(&script)))
    }
}

/// The end of a `--help`: `arguments` after the name of whichever binary is running.
pub fn example(arguments: &str) -> String {
    let invoked = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let binary = invoked.file_name().unwrap_or_default().display();
    format!("Example:\n  {binary} {arguments}")
}
