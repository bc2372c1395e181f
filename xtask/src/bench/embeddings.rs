//! Embedding models and a reranker: quality against `sentence-transformers`, and the twin's speed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Cmd, cmd};

use super::export::Exporter;
use super::llama_cpp::LlamaCpp;
use super::rows::print;
use super::{Args, json, number};
use crate::inputs::{self, once};
use crate::workspace::work_dir;

const MINILM: &str = "sentence-transformers/all-MiniLM-L6-v2";
const MODELS: [&str; 4] = [
    MINILM,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
];
/// Django is there for its translations.
const PACKAGES: [&str; 2] = ["django==5.2.20", "onnxruntime==1.32.0"];
const PASSAGE_TOKENS: [usize; 3] = [32, 128, 256];

pub fn run(args: &Args, exporter: &Exporter) -> Result<()> {
    let data = inputs::shared_data().context("this needs PTERO_TEST_DATA")?;
    let folder = exporter
        .sh
        .create_dir(work_dir().join("bench/embeddings"))?;
    for id in MODELS {
        let export = exporter.export(Path::new(id), "--soc SM8650")?;
        let twin = export.file.with_extension("cpu.pte");
        let report = &export.report;
        let name = report["model"].as_str().unwrap_or(id);
        let line = |what: &str, unit, value| print(&format!("{name}: {what}"), unit, value, None);
        let cosine = |what: &str, value: f64| println!("| {name}: {what} | {value:.5} | | | |");
        line("export", "s", export.cost.seconds);
        let spills = report["spill_bytes"].as_object().into_iter().flatten();
        let spills = spills.filter_map(|(_, bytes)| bytes.as_f64());
        line("spills", "MB", spills.sum::<f64>() / 1e6);
        cosine(
            "the emulator's cosine with the twin",
            number(report, "/emulator_cosine")?,
        );

        let files = [&exporter.ptero, &twin, &data.join("text/eval.txt"), &folder];
        let found = json(peer(exporter, "embedding_quality.py")?.arg(id).args(files))?;
        if report["encoder"]["task"] == "rerank" {
            line(
                "queries with the same best passage",
                "%",
                100.0 * number(&found, "/best")?,
            );
        } else {
            cosine("the twin's lowest cosine", number(&found, "/lowest")?);
            line(
                "the ten best that stay",
                "%",
                100.0 * number(&found, "/ten_best")?,
            );
        }
        if id == MINILM {
            speed(args, exporter, &twin)?;
        }
    }
    Ok(())
}

fn speed(args: &Args, exporter: &Exporter, twin: &Path) -> Result<()> {
    let Exporter { sh, ptero, .. } = exporter;
    let threads = args.threads.to_string();
    for tokens in PASSAGE_TOKENS {
        let what = format!("Passages of {tokens} tokens");
        let count = tokens.to_string();
        let ours = cmd!(
            sh,
            "{ptero} bench {twin} --json --threads {threads} --prompt-tokens {count}"
        );
        let ours = number(&json(ours)?, "/passages_per_s")?;
        if args.no_peers {
            print(&what, "/s", ours, None);
            continue;
        }
        let onnx = json(peer(exporter, "onnx_speed.py")?.args([&count, &threads]))?;
        let onnx = number(&onnx, "/passages_per_s")?;
        print(&what, "/s", ours, Some(("ONNX Runtime, int8", onnx)));

        let llama_cpp = LlamaCpp::new(args.llama_cpp.as_deref())?;
        let file = llama_cpp.quantized(&minilm_folder()?, "Q8_0", None)?;
        let options = format!("-embd 1 -n 0 -p {tokens} -r 32 -t {threads}");
        let passages = llama_cpp.tokens_per_s(&file, &options)? / tokens as f64;
        print(&what, "/s", ours, Some(("llama.cpp, Q8_0", passages)));
    }
    Ok(())
}

fn peer<'a>(exporter: &'a Exporter, script: &str) -> Result<Cmd<'a>> {
    let python = inputs::python()?;
    let packages = work_dir().join("embedding-peers");
    once(&packages, &PACKAGES.join(" "), |sh| {
        let install = cmd!(
            sh,
            "{python} -m pip install -q --no-deps --target {packages} {PACKAGES...}"
        );
        Ok(install.run()?)
    })?;
    Ok(cmd!(exporter.sh, "{python} xtask/peers/{script}").env("PYTHONPATH", packages))
}

/// llama.cpp's converter takes no id.
fn minilm_folder() -> Result<PathBuf> {
    inputs::download(MINILM, &["*.json", "model.safetensors"])
}
