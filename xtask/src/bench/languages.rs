//! Granite's KL on one manual in several translations, beside llama.cpp's Q4_K_M.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::cmd;

use super::Args;
use super::export::Exporter;
use super::llama_cpp::LlamaCpp;
use super::quality::{kl, peer_points};
use crate::inputs::{self, GRANITE, once};
use crate::workspace::work_dir;

/// Debian's package of its installation guide. Nothing is calibrated or tuned on it.
const PACKAGE: &str = "installation-guide-amd64";
const LANGUAGES: [&str; 8] = ["en", "de", "fr", "vi", "ru", "zh_CN", "ja", "ko"];
const WINDOWS: usize = 2;
const FORMAT: &str = "Q4_K_M";

pub fn run(args: &Args, exporter: &Exporter) -> Result<()> {
    let english = inputs::shared_data()
        .context("this needs PTERO_TEST_DATA")?
        .join("text/dev.txt");
    let (model, texts) = (inputs::model(GRANITE)?, texts()?);
    let twin = match &args.twin {
        Some(file) => std::path::absolute(file)?,
        None => exporter.twin_for_quality(&model, "--recipe 16a4w")?.0,
    };
    let peer = LlamaCpp::new(args.llama_cpp.as_deref())?;
    let file = peer.quantized(&model, FORMAT, Some(&english))?;
    let theirs = peer_points(&peer, exporter, &model, &[file], &texts, WINDOWS)?;
    for ((language, text), theirs) in LANGUAGES.iter().zip(&texts).zip(theirs) {
        let ours = kl(exporter, &twin, &model, text, WINDOWS)?;
        let (theirs, ratio) = (theirs.kl, ours / theirs.kl);
        println!(
            "| KL in {language} | {ours:.4} | llama.cpp {FORMAT} | {theirs:.4} | {ratio:.2} |"
        );
    }
    Ok(())
}

/// The paragraphs of the first chapter in each language.
fn texts() -> Result<Vec<PathBuf>> {
    let (python, folder) = (inputs::python()?, work_dir().join(PACKAGE));
    let texts = LANGUAGES.map(|it| folder.join(format!("{it}.txt")));
    once(&folder, &LANGUAGES.join(" "), |sh| {
        let script = sh.current_dir().join("xtask/peers/paragraphs.py");
        sh.change_dir(&folder);
        cmd!(sh, "apt-get download {PACKAGE}").read()?;
        let package = sh.read_dir(".")?.pop().context("no package")?;
        cmd!(sh, "dpkg -x {package} files").run()?;
        for (language, text) in LANGUAGES.iter().zip(&texts) {
            let pages = format!("files/usr/share/doc/{PACKAGE}/{language}");
            sh.write_file(
                text,
                cmd!(sh, "{python} {script} {pages} ch01*.html").read()?,
            )?;
        }
        Ok(())
    })?;
    Ok(texts.into())
}
