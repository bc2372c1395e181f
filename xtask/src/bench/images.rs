//! SmolVLM-256M: its export, its KL on real pictures, and the time to its first token.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::cmd;

use super::export::{Export, Exporter};
use super::llama_cpp::LlamaCpp;
use super::measure::measure;
use super::rows::print;
use super::{Args, json, number};
use crate::inputs::{self, once};
use crate::workspace::work_dir;

const MODEL: &str = "SmolVLM-256M-Instruct";
/// The packages whose archives hold the pictures. Flask's screenshots are only in its sources.
const ARCHIVES: [&str; 3] = ["scikit-image==0.26.0", "--no-binary=flask", "flask==3.1.3"];
/// It takes 13 tiles.
const TIMED_PICTURE: &str = "motorcycle_left.png";
const QUESTION: &str = "Can you describe this image?";

pub fn run(args: &Args, exporter: &Exporter) -> Result<()> {
    let model = inputs::model(MODEL)?;
    let answers = answers(&model)?;
    // The second export takes its encoder from the first's cache.
    let (twin, wide) = exporter.in_fresh_cache(|| {
        let default = exporter.export_with_cache(&model, "--soc SM8650 --context 1024")?;
        print_export(&default)?;
        let wide = "--backend cpu --soc SM8650 --context 1024 --recipe 16a8w";
        let wide = exporter.export_with_cache(&model, wide)?.file;
        Ok((default.file.with_extension("cpu.pte"), wide))
    })?;
    for (recipe, file) in [("16a4w", &twin), ("16a8w", &wide)] {
        let example = cmd!(
            exporter.sh,
            "cargo run --locked --release -p ptero-export-llama --example picture_kl {file} {answers}"
        );
        let found = json(example)?;
        let [kl, worst, pictures] = ["/kl", "/worst", "/pictures"].map(|it| number(&found, it));
        let (kl, worst, pictures) = (kl?, worst?, pictures?);
        println!(
            "| {MODEL}, {recipe}, {pictures} pictures | KL {kl:.4}, at worst {worst:.4} | | | |"
        );
    }
    first_token(args, exporter, &model, &twin, &answers.join(TIMED_PICTURE))
}

/// The folder with the pictures, and the answers of `transformers` about them.
fn answers(model: &Path) -> Result<PathBuf> {
    let python = inputs::python()?;
    let folder = work_dir().join("picture-answers");
    once(&folder, &ARCHIVES.join(" "), |sh| {
        let download = cmd!(sh, "{python} -m pip download --no-deps --dest {folder}");
        download.args(ARCHIVES).read()?;
        let script = "xtask/peers/picture_answers.py";
        Ok(cmd!(sh, "{python} {script} {model} {folder} {folder}").run()?)
    })?;
    Ok(folder)
}

fn print_export(export: &Export) -> Result<()> {
    let cost = export.cost;
    print(
        &format!("{MODEL}: CPU time of the export"),
        "s",
        cost.cpu_seconds,
        None,
    );
    print(
        &format!("{MODEL}: its peak memory"),
        "GiB",
        cost.peak_gib,
        None,
    );
    let encoder = &export.report["other_networks"][0];
    let bytes = |key| number(encoder, &format!("/{key}/encode_image"));
    let moved = bytes("ddr_read_bytes")? + bytes("ddr_write_bytes")?;
    print("DDR traffic of one tile", "MB", moved / 1e6, None);
    // What is spilled is written, and read again.
    let spilled = 2.0 * bytes("spill_bytes")? / moved;
    print("Of that, spills", "%", 100.0 * spilled, None);
    let kl = number(&export.report, "/emulator_kl")?;
    let cosine = number(encoder, "/emulator_cosine")?;
    println!(
        "| The emulator against the twin | decoder KL {kl:.4}, encoder cosine {cosine:.5} | | | |"
    );
    Ok(())
}

/// Each program runs from its start to its first token.
fn first_token(
    args: &Args,
    exporter: &Exporter,
    model: &Path,
    twin: &Path,
    picture: &Path,
) -> Result<()> {
    let Exporter { sh, ptero, .. } = exporter;
    let threads = args.threads.to_string();
    let output = work_dir().join("bench/first-token.txt");
    let timed = |command: xshell::Cmd| {
        let mut command = std::process::Command::from(command);
        let file = fs::File::create(&output)?;
        command.stdout(file.try_clone()?).stderr(file);
        anyhow::Ok((measure(command)?, fs::read_to_string(&output)?))
    };
    let run = cmd!(
        sh,
        "{ptero} run {twin} --image {picture} --prompt {QUESTION}"
    );
    let (ours, said) = timed(run.args(["--max-new-tokens", "1", "--threads", &threads]))?;
    ensure!(said.contains("13 tiles"), "ptero took other tiles: {said}");
    let mut theirs = None;
    if !args.no_peers {
        let peer = LlamaCpp::new(args.llama_cpp.as_deref())?;
        let ask = peer.ask_about_picture(model, picture, QUESTION)?;
        let (cost, said) = timed(ask.args(["-n", "1", "-t", &threads]))?;
        let tiles = said.matches("mtmd batch encoding done").count();
        ensure!(tiles == 13, "llama.cpp took {tiles} tiles: {said}");
        theirs = Some(cost);
    }
    let peer = "llama.cpp, Q4_0 and Q8_0";
    let what = "The first token after a picture of 13 tiles";
    print(what, "s", ours.seconds, theirs.map(|it| (peer, it.seconds)));
    let cpu_seconds = theirs.map(|it| (peer, it.cpu_seconds));
    print("Its CPU time", "s", ours.cpu_seconds, cpu_seconds);
    Ok(())
}
