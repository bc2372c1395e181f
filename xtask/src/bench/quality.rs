//! KL against bytes, for ptero and for llama.cpp's best formats.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::cmd;

use super::export::Exporter;
use super::llama_cpp::LlamaCpp;
use super::{Args, json, number};
use crate::inputs::{self, GRANITE, SMALL_MODEL};
use crate::workspace::root;

const FORMATS: [&str; 3] = ["IQ4_XS", "Q4_K_M", "Q5_K_M"];
/// Each model with the sizes that it gets besides the default.
const MODELS: [(&str, &[&str]); 2] = [(SMALL_MODEL, &["110MB"]), (GRANITE, &[])];
const WINDOWS: usize = 8;
const CHART: &str = "docs/quality.svg";

pub struct Point {
    label: &'static str,
    megabytes: f64,
    pub kl: f64,
}

/// Prints a line for each file, and draws the chart.
pub fn against_bytes(args: &Args, exporter: &Exporter) -> Result<()> {
    let texts = inputs::shared_data()
        .context("this needs PTERO_TEST_DATA")?
        .join("text");
    let (eval, dev) = (texts.join("eval.txt"), texts.join("dev.txt"));
    let (peer, mut panels) = (LlamaCpp::new(args.llama_cpp.as_deref())?, String::new());
    for (index, (name, sizes)) in MODELS.into_iter().enumerate() {
        let (model, mut ours) = (inputs::model(name)?, Vec::new());
        let goals = sizes.iter().map(|size| format!(" --target-read {size}"));
        for goal in [String::new()].into_iter().chain(goals) {
            let (twin, report) =
                exporter.twin_for_quality(&model, &format!("--recipe 16a4w{goal}"))?;
            ours.push(Point {
                label: if goal.is_empty() { "default" } else { "" },
                megabytes: number(&report, "/weight_bytes")? / 1e6,
                kl: kl(exporter, &twin, &model, &eval, WINDOWS)?,
            });
        }
        let files = FORMATS.map(|format| peer.quantized(&model, format, Some(&dev)));
        let files = files.into_iter().collect::<Result<Vec<_>>>()?;
        let texts = std::slice::from_ref(&eval);
        let mut theirs = peer_points(&peer, exporter, &model, &files, texts, WINDOWS)?;
        for (point, format) in theirs.iter_mut().zip(FORMATS) {
            point.label = format;
        }
        for (who, points) in [("ptero", &ours), ("llama.cpp", &theirs)] {
            for Point {
                label,
                megabytes,
                kl,
            } in points
            {
                println!("| {name}, {who} {label} | KL {kl:.4} at {megabytes:.0} MB | | | |");
            }
        }
        panel(&mut panels, 400 * index, name, [&ours, &theirs])?;
    }
    let chart = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 320" font-family="sans-serif" font-size="12">
<rect width="800" height="320" fill="white"/>
{panels}</svg>
"#
    );
    Ok(exporter.sh.write_file(root().join(CHART), chart)?)
}

/// On the first so many `windows` of 512 tokens.
pub fn kl(
    exporter: &Exporter,
    twin: &Path,
    model: &Path,
    text: &Path,
    windows: usize,
) -> Result<f64> {
    let Exporter { sh, ptero, .. } = exporter;
    let windows = windows.to_string();
    let eval = cmd!(
        sh,
        "{ptero} eval {twin} --against {model} --text {text} --windows {windows} --window 512 --json"
    );
    number(&json(eval)?, "/kl")
}

/// A point without a label for each of llama.cpp's `files` on each of `texts`, file by file.
pub fn peer_points(
    peer: &LlamaCpp,
    exporter: &Exporter,
    model: &Path,
    files: &[PathBuf],
    texts: &[PathBuf],
    windows: usize,
) -> Result<Vec<Point>> {
    let (python, float) = (inputs::python()?, peer.float_file(model)?);
    let windows = windows.to_string();
    let script = cmd!(
        exporter.sh,
        "{python} xtask/peers/llama_cpp_kl.py {model} {float} {windows} --files {files...} --texts {texts...}"
    );
    let script = script.env("PYTHONPATH", peer.root.join("src/gguf-py"));
    let point = |line: &str| {
        let (kl, bytes) = line
            .split_once(' ')
            .context("the script gives two numbers")?;
        Ok(Point {
            label: "",
            megabytes: bytes.parse::<f64>()? / 1e6,
            kl: kl.parse()?,
        })
    };
    script.read()?.lines().map(point).collect()
}

/// One model's chart, `left` pixels in. `series` are ptero's points, then llama.cpp's.
fn panel(svg: &mut String, left: usize, title: &str, series: [&[Point]; 2]) -> Result<()> {
    const KL_STEP: f64 = 0.02;
    const MEGABYTE_STEP: f64 = 10.0;
    let extreme = |of: fn(&Point) -> f64| {
        series
            .into_iter()
            .flatten()
            .map(of)
            .fold(f64::MIN, f64::max)
    };
    let first = (-extreme(|it| -it.megabytes) / MEGABYTE_STEP - 0.3).floor();
    let last = (extreme(|it| it.megabytes) / MEGABYTE_STEP + 0.5).ceil();
    let top = (extreme(|it| it.kl) / KL_STEP + 0.2).ceil();
    let x = |megabytes: f64| 55.0 + 325.0 * (megabytes / MEGABYTE_STEP - first) / (last - first);
    let y = |kl: f64| 270.0 - 230.0 * kl / KL_STEP / top;

    writeln!(
        svg,
        r#"<g transform="translate({left})" text-anchor="middle">"#
    )?;
    writeln!(
        svg,
        r#"<text x="217" y="22" font-weight="bold">{title}</text>"#
    )?;
    writeln!(
        svg,
        r#"<text x="217" y="308">MB of weights read for a token</text>"#
    )?;
    writeln!(
        svg,
        r#"<text transform="translate(14 155) rotate(-90)">KL, nats</text>"#
    )?;
    for kl in (0..=top as usize).map(|step| step as f64 * KL_STEP) {
        let y = y(kl);
        writeln!(
            svg,
            r#"<path d="M55 {y:.0}H380" stroke="gainsboro"/><text x="36" y="{y:.0}" dy="4">{kl:.2}</text>"#
        )?;
    }
    for megabytes in (first as usize..=last as usize).map(|step| step as f64 * MEGABYTE_STEP) {
        writeln!(
            svg,
            r#"<text x="{:.0}" y="288">{megabytes}</text>"#,
            x(megabytes)
        )?;
    }
    let styles = [("ptero", "teal"), ("llama.cpp", "chocolate")];
    for (row, ((who, colour), points)) in styles.into_iter().zip(series).enumerate() {
        let places = points
            .iter()
            .map(|it| format!("{:.0},{:.0}", x(it.megabytes), y(it.kl)));
        let (places, legend) = (Vec::from_iter(places).join(" "), 56 + 16 * row);
        writeln!(
            svg,
            r#"<g fill="{colour}" text-anchor="start"><text x="315" y="{legend}" font-weight="bold">{who}</text>"#
        )?;
        writeln!(
            svg,
            r#"<polyline points="{places}" fill="none" stroke="{colour}"/>"#
        )?;
        for Point {
            label,
            megabytes,
            kl,
        } in points
        {
            let (x, y) = (x(*megabytes), y(*kl));
            writeln!(
                svg,
                r#"<circle cx="{x:.0}" cy="{y:.0}" r="4"/><text x="{x:.0}" y="{y:.0}" dx="6" dy="-6">{label}</text>"#
            )?;
        }
        writeln!(svg, "</g>")?;
    }
    Ok(writeln!(svg, "</g>")?)
}
