//! The compiler's count of bytes that the NPU reads and writes in main memory.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::cmd;

use super::export::{Export, Exporter};
use super::number;
use super::rows::print;
use crate::inputs::{self, SMALL_MODEL};

const PROMPT_TOKENS: usize = 2000;

/// Two layers of each shape: a prefill call of 128 tokens against a decode call.
pub fn prefill_against_decode(exporter: &Exporter) -> Result<()> {
    let (sh, sdk) = (&exporter.sh, exporter.sdk()?);
    for (soc, context) in [("SM8650", "4096"), ("SA8295", "4096"), ("SM8750", "8192")] {
        for model in ["llama3.2-1b", "llama3.2-3b", "qwen3-0.6b"] {
            let example = cmd!(
                sh,
                "cargo run --quiet --release -p ptero-tests --example graph_forms -- {model} 2 {context} 128 default {soc}"
            );
            let table = example.env("QNN_SDK_ROOT", &sdk).read()?;
            let cells = table.lines().last().unwrap_or_default().split('|');
            let sizes: Vec<f64> = cells.filter_map(|it| it.trim().parse().ok()).collect();
            let &[decode, prefill, spills] = sizes.first_chunk().context("no counts")?;
            let what =
                format!("{model}, {soc}, context {context}: prefill, with {spills} MB spilled");
            print(&what, "MB", prefill, Some(("decode", decode)));
        }
    }
    Ok(())
}

/// The default file against files with one length. `released` is an earlier `ptero`.
pub fn lengths(exporter: &Exporter, released: Option<&Path>) -> Result<()> {
    let model = inputs::model(SMALL_MODEL)?;
    let export = |options| exporter.export(&model, &format!("--soc SM8650{options}"));
    let (ladder, long, short) = (
        export("")?,
        export(" --context 4096")?,
        export(" --context 512 --effort quick")?,
    );
    let megabytes = |export: &Export| anyhow::Ok(export.file.metadata()?.len() as f64 / 1e6);
    print(
        "The default file",
        "MB",
        megabytes(&ladder)?,
        Some(("one length", megabytes(&long)?)),
    );
    print(
        "Its export",
        "s",
        ladder.cost.seconds,
        Some(("one length", long.cost.seconds)),
    );
    let alone = ("a file of 512", moved(&short.report, "kv_forward")?);
    print(
        "A token at position 200",
        "MB",
        moved(&ladder.report, "verify_forward_512")?,
        Some(alone),
    );

    let earlier = released.map(|ptero| {
        let exporter = exporter.of(ptero);
        let recipe = exporter.quick_recipe("16a4w")?;
        let export = exporter.export(
            &model,
            &format!("--soc SM8650 --context 4096 --recipe {recipe} --max-kl 9"),
        )?;
        anyhow::Ok(("the release", prompt(&export.report)?))
    });
    print(
        "A prompt of 2,000 tokens",
        "MB",
        prompt(&ladder.report)?,
        earlier.transpose()?,
    );
    Ok(())
}

/// The report of compiling `model`, roughly quantized, with one length. Nothing is checked.
pub fn count_only(exporter: &Exporter, model: &Path, soc: &str, context: usize) -> Result<Value> {
    let sh = &exporter.sh;
    let context = context.to_string();
    let example = cmd!(
        sh,
        "cargo run --quiet --release -p ptero-export-llama --example traffic -- {model} {soc} {context}"
    );
    super::json(example.env("QNN_SDK_ROOT", exporter.sdk()?))
}

/// In MB, for one call.
pub fn moved(report: &Value, method: &str) -> Result<f64> {
    let count = |key| number(report, &format!("/{key}/{method}"));
    Ok((count("ddr_read_bytes")? + count("ddr_write_bytes")?) / 1e6)
}

/// In MB. Each chunk goes to the shortest length that holds it, and the last also runs the head.
fn prompt(report: &Value) -> Result<f64> {
    let (width, longest) = (
        number(report, "/prefill")? as usize,
        number(report, "/context")?,
    );
    let contexts = report["contexts"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_f64);
    let chunk = |start: usize| {
        let fitting = contexts
            .clone()
            .find(|&it| it >= (start + width) as f64 && it < longest);
        let method = fitting.map_or("prefill_forward".into(), |it| {
            format!("prefill_forward_{it}")
        });
        let head = report["head_bytes"][&method]
            .as_f64()
            .filter(|_| start + width < PROMPT_TOKENS);
        Ok(moved(report, &method)? - head.unwrap_or(0.0) / 1e6)
    };
    (0..PROMPT_TOKENS).step_by(width).map(chunk).sum()
}
