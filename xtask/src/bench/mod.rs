//! `cargo xtask bench`: ptero and its peers on the same machine, in one run.

mod arm;
mod busy;
mod embeddings;
mod executorch;
mod export;
mod gemma4;
mod hybrids;
mod images;
mod languages;
mod llama_cpp;
mod measure;
mod networks;
mod quality;
mod random_model;
mod rows;
mod sizes;
mod speculation;
mod traffic;
mod twin;
mod xnnpack;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::Value;

use self::rows::{Bench, Row};
pub use self::sizes::{SizeArgs, sizes};
use crate::inputs::License;
use crate::workspace::{all_of, step};

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: everything, which takes hours]
    #[arg(value_enum)]
    rows: Vec<Row>,
    #[command(flatten)]
    license: License,
    /// Threads for the twin and for llama.cpp
    #[arg(long, value_name = "N", default_value = "2")]
    threads: NonZeroUsize,
    /// Measure ptero alone
    #[arg(long)]
    no_peers: bool,
    /// For one twin row: an exported .cpu.pte with its report, in place of a fresh export
    #[arg(long, value_name = "FILE")]
    twin: Option<PathBuf>,
    /// For the row `xnnpack`: SmolLM2-135M as ExecuTorch exports it, in place of a fresh export
    #[arg(long, value_name = "FILE")]
    xnnpack: Option<PathBuf>,
    /// A folder with llama.cpp's sources in `src` and their native build in `build`
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// A Python that has the packages of xtask/python/executorch.txt
    #[arg(long, value_name = "FILE")]
    executorch_python: Option<PathBuf>,
    /// The instruction set that ptero is held to; with avx2, llama.cpp is built for that alone
    #[arg(long, value_parser = ["avx2", "avx-vnni", "avx512-vnni"])]
    isa: Option<String>,
    /// For the row `arm`: llvm-mca, of LLVM 17 or later
    #[arg(long, value_name = "FILE", default_value = "llvm-mca")]
    llvm_mca: PathBuf,
    #[command(flatten)]
    toolchain: crate::device::Toolchain,
    /// Take the exports that earlier runs left in target/xtask/bench, with their times
    #[arg(long)]
    reuse: bool,
    /// For `export`, `lengths`, `quantize` and the twin's rows: the `ptero` binary of a release to compare with
    #[arg(long, value_name = "FILE")]
    released: Option<PathBuf>,
}

/// Prints a Markdown table, each line as soon as it is known.
pub fn run(args: &Args) -> Result<()> {
    let rows = match &args.rows[..] {
        [] => Row::value_variants(),
        rows => rows,
    };
    anyhow::ensure!(
        args.twin.is_none() || rows.len() == 1,
        "--twin goes with exactly one row"
    );
    if rows.iter().any(|row| row.needs_sdk()) {
        args.license.check()?;
    }
    let mut bench = Bench::new(args)?;
    println!("{}\n", measure::machine());
    println!("| What | ptero | Peer | The peer's | ptero / peer |\n|---|---|---|---|---|");
    all_of(rows.iter().map(|&row| {
        let name = row.to_possible_value().context("a hidden row")?;
        step(name.get_name(), || bench.run(row))
    }))
}

fn json(command: xshell::Cmd) -> Result<Value> {
    Ok(serde_json::from_str(&command.read()?)?)
}

/// The number at a JSON pointer.
fn number(json: &Value, pointer: &str) -> Result<f64> {
    (json.pointer(pointer).and_then(Value::as_f64))
        .with_context(|| format!("no {pointer} in {json}"))
}
