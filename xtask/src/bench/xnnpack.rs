//! A file that ExecuTorch exported for XNNPACK, on ptero and on ExecuTorch's own runtime.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use xshell::cmd;

use super::export::Exporter;
use super::measure::measure;
use super::rows::print;
use super::{Args, executorch, json, number};
use crate::inputs::{self, SMALL_MODEL};
use crate::workspace::work_dir;

/// The tokens of the prompt, and as many of the answer.
const TOKENS: &str = "128";
/// SmolLM2's chat turn "Write a short story about a lighthouse.", up to the start of the answer.
const QUESTION: &str = "1,4093,198,19161,253,1890,1977,563,253,33059,30,2,198,1,520,9531,198";

pub fn run(args: &Args, exporter: &Exporter) -> Result<()> {
    let sh = &exporter.sh;
    let runner = exporter.ptero.with_file_name("ptero-run");
    let threads = args.threads.to_string();
    let file = match &args.xnnpack {
        Some(file) => std::path::absolute(file)?,
        None => export(exporter)?,
    };
    let report = sh
        .create_dir(work_dir().join("bench"))?
        .join("xnnpack.json");
    // Both sides load from the page cache.
    std::io::copy(&mut File::open(&file)?, &mut std::io::sink())?;
    let mut bench = Command::from(cmd!(
        sh,
        "{runner} bench {file} --threads {threads} --prompt-tokens {TOKENS} --new-tokens {TOKENS} --json"
    ));
    bench.stdout(File::create(&report)?);
    let cost = measure(bench)?;
    let mut ours: Value = serde_json::from_str(&sh.read_file(&report)?)?;
    ours["peak_mib"] = (cost.peak_gib * 1024.0).into();

    let peer = (!args.no_peers).then(|| peer(exporter, &runner, &file, &threads));
    let peer = peer.transpose()?;
    for (what, unit, pointer) in [
        ("decode", "tokens/s", "/decode_tokens_per_s"),
        ("prefill", "tokens/s", "/prefill_tokens_per_s"),
        ("peak memory", "MiB", "/peak_mib"),
        ("load", "s", "/load_s"),
    ] {
        let theirs = peer
            .as_ref()
            .map(|peer| number(peer, pointer))
            .transpose()?;
        let theirs = theirs.map(|value| (executorch::NAME, value));
        print(
            &format!("XNNPACK file: {what}"),
            unit,
            number(&ours, pointer)?,
            theirs,
        );
    }
    let Some(peer) = &peer else { return Ok(()) };
    for (what, unit, key) in [
        (
            "greedy tokens that ExecuTorch picks too",
            "of 128",
            "same_tokens",
        ),
        (
            "the most that ExecuTorch prefers another by",
            "nats",
            "largest_gap",
        ),
    ] {
        let ours = number(peer, &format!("/{key}"))?;
        let own = number(peer, &format!("/own_{key}"))?;
        let itself = ("ExecuTorch, given the prompt token by token", own);
        print(&format!("XNNPACK file: {what}"), unit, ours, Some(itself));
    }
    Ok(())
}

fn peer(exporter: &Exporter, runner: &Path, file: &Path, threads: &str) -> Result<Value> {
    let sh = &exporter.sh;
    let python = inputs::python()?;
    let answer = json(cmd!(
        sh,
        "{runner} run {file} --prompt-ids {QUESTION} --max-new-tokens {TOKENS} --ignore-eos --temperature 0 --json"
    ))?;
    let ids = [format!("[{QUESTION}]"), answer["token_ids"].to_string()];
    json(cmd!(
        sh,
        "{python} xtask/peers/executorch_speed.py {file} {threads} {TOKENS} {TOKENS} {ids...}"
    ))
}

/// This takes a quarter of an hour, so the file is kept.
fn export(exporter: &Exporter) -> Result<PathBuf> {
    let folder = work_dir().join("bench/xnnpack");
    let python = inputs::python()?;
    let model = inputs::model(SMALL_MODEL)?;
    let name = format!(
        "{}.8da4w.pte",
        model.file_name().unwrap_or_default().display()
    );
    inputs::once(&folder, executorch::NAME, |_| {
        let script = "backend-xnnpack/tests/oracle/export_llama.py";
        Ok(cmd!(exporter.sh, "{python} {script} {folder} --from {model}").run()?)
    })?;
    Ok(folder.join(name))
}
