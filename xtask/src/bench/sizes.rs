//! `cargo xtask bench-size`: exports of models at their full size.

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use super::export::Exporter;
use super::random_model::{self, LLAMA_1B, LLAMA_3B, QWEN3};
use super::{gemma4, hybrids, measure, number};
use crate::inputs::{self, LARGE_MODEL, License};
use crate::workspace::all_of;

#[derive(clap::Args)]
pub struct SizeArgs {
    /// What to export [default: all]
    #[arg(value_enum)]
    models: Vec<Model>,
    #[command(flatten)]
    license: License,
    /// Only write the models, and print their folders
    #[arg(long)]
    write_only: bool,
    /// Numbers of shards; all after the first reuse its quantization [default: automatic, and 4 for
    /// the 3B model]
    #[arg(long, value_name = "N,...", value_delimiter = ',')]
    shards: Vec<usize>,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Model {
    /// Random weights in the shape of Qwen3-0.6B, for SM8650
    #[value(name = "qwen3-0.6b")]
    Qwen3,
    /// Random weights in the shape of Llama 3.2 1B, for SM8550
    #[value(name = "llama3.2-1b")]
    Llama1B,
    /// The real SmolLM2-1.7B-Instruct, for SM8750
    #[value(name = "smollm2-1.7b")]
    SmolLm2,
    /// Random weights in the shape of Llama 3.2 3B, for SA8295
    #[value(name = "llama3.2-3b")]
    Llama3B,
    /// The real SmolLM3-3B, for SM8750
    #[value(name = "smollm3-3b")]
    SmolLm3,
    /// Random weights in the shape of Gemma 4 E2B, for SM8750
    #[value(name = "gemma4-e2b")]
    Gemma4,
    /// Random weights in the shape of LFM2-350M, for SM8750
    #[value(name = "lfm2-350m")]
    Lfm2,
    /// Random weights in the shape of Qwen3.5-0.8B, for SM8750
    #[value(name = "qwen3.5-0.8b")]
    Qwen3_5,
}

impl Model {
    fn folder(self) -> Result<PathBuf> {
        match self {
            Self::Qwen3 => random_model::folder(&QWEN3),
            Self::Llama1B => random_model::folder(&LLAMA_1B),
            Self::SmolLm2 => inputs::model(LARGE_MODEL),
            Self::SmolLm3 => inputs::model("SmolLM3-3B"),
            Self::Llama3B => random_model::folder(&LLAMA_3B),
            Self::Gemma4 => gemma4::E2B.folder(),
            Self::Lfm2 => hybrids::LFM2_350M.folder(),
            Self::Qwen3_5 => hybrids::QWEN3_5_800M.folder(),
        }
    }

    fn target(self) -> (&'static str, Option<usize>) {
        match self {
            Self::Qwen3 => ("SM8650", None),
            Self::Llama1B => ("SM8550", None),
            Self::SmolLm2 | Self::SmolLm3 | Self::Gemma4 | Self::Lfm2 | Self::Qwen3_5 => {
                ("SM8750", None)
            }
            Self::Llama3B => ("SA8295", Some(4)),
        }
    }
}

pub fn sizes(args: &SizeArgs) -> Result<()> {
    let models = match &args.models[..] {
        [] => Model::value_variants(),
        models => models,
    };
    if args.write_only {
        return all_of(
            models
                .iter()
                .map(|it| it.folder().map(|it| println!("{}", it.display()))),
        );
    }
    args.license.check()?;
    let exporter = Exporter::new(args.license, false)?;
    println!("{}; default options\n", measure::machine());
    println!(
        "| Model | SoC | Shards | Time | Of that, Qualcomm's compiler | Peak memory \
         | The compiler alone | ptero alone | File | KL |"
    );
    println!("{}|", "|---".repeat(10));
    let measure_model = |&model| exporter.in_fresh_cache(|| rows(&exporter, model, &args.shards));
    all_of(models.iter().map(measure_model))
}

fn rows(exporter: &Exporter, model: Model, shard_counts: &[usize]) -> Result<()> {
    let (folder, (soc, usual_shards)) = (model.folder()?, model.target());
    let mut counts = shard_counts.iter().copied();
    let first = counts.next().or(usual_shards);
    for (index, shards) in [first].into_iter().chain(counts.map(Some)).enumerate() {
        let mut options = format!("--soc {soc}");
        options.extend(shards.map(|count| format!(" --shards {count}")));
        if !matches!(model, Model::SmolLm2 | Model::SmolLm3) {
            // Random weights have no quality to keep.
            options += " --max-kl 1000";
        }
        let export = exporter.export_with_cache(&folder, &options)?;
        let gib = |key| number(&export.report, key).map(|bytes| bytes / f64::from(1 << 30));
        println!(
            "| {} | {soc} | {} | {:.1} min{} | {:.1} min | {:.1} GiB | {:.1} GiB | {:.1} GiB | {} MB | {:.3} |",
            folder.file_name().unwrap_or_default().display(),
            export.report["shards"].as_array().map_or(0, Vec::len),
            export.cost.seconds / 60.0,
            if index > 0 { ", from the cache" } else { "" },
            export.compiler_seconds() / 60.0,
            export.cost.peak_gib,
            gib("/compiler_peak_memory_bytes")?,
            gib("/peak_memory_bytes")?,
            export.file.metadata()?.len() / 1_000_000,
            number(&export.report, "/kl")?,
        );
    }
    Ok(())
}
