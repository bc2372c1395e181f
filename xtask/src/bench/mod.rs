//! `cargo xtask bench`: ptero and its peers on the same machine, in one run.

mod executorch;
mod export;
mod llama_cpp;
mod measure;
mod random_model;
mod rows;
mod sizes;
mod traffic;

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
    /// For one twin row: an exported .cpu.pte with a context of 1024, in place of a fresh export
    #[arg(long, value_name = "FILE")]
    twin: Option<PathBuf>,
    /// A folder with llama.cpp's sources in `src` and their native build in `build`
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// A Python that has the packages of xtask/peers/executorch.txt
    #[arg(long, value_name = "FILE")]
    executorch_python: Option<PathBuf>,
    /// For the row `lengths`: the `ptero` binary of an earlier release to compare with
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

/// The number at a JSON pointer.
fn number(json: &Value, pointer: &str) -> Result<f64> {
    (json.pointer(pointer).and_then(Value::as_f64))
        .with_context(|| format!("no {pointer} in {json}"))
}
