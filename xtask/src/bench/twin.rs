//! The twin's speed, beside llama.cpp and beside what the machine can do.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use xshell::cmd;

use super::busy::Busy;
use super::export::Exporter;
use super::llama_cpp::LlamaCpp;
use super::rows::print;
use super::{Args, json, number};
use crate::inputs::{self, SMALL_MODEL};

/// Each figure is the median of so many rounds, in each of which all run in turn.
const ROUNDS: usize = 3;

pub struct Race<'a> {
    args: &'a Args,
    exporter: &'a Exporter,
    peer: Option<LlamaCpp>,
}

/// One measurement: the stage, the tokens of prompt and answer, and `llama-bench`'s options for it.
struct Test {
    stage: &'static str,
    tokens: [usize; 2],
    options: String,
}

impl<'a> Race<'a> {
    pub fn new(args: &'a Args, exporter: &'a Exporter) -> Result<Self> {
        let peer = (!args.no_peers).then(|| LlamaCpp::new(args.llama_cpp.as_deref()));
        let peer = peer.transpose()?;
        if let (Some(peer), Some("avx2")) = (&peer, args.isa.as_deref()) {
            peer.limit_to_avx2()?;
        }
        Ok(Self {
            args,
            exporter,
            peer,
        })
    }

    /// `more` is appended to the options of the export.
    pub fn prefill_and_decode(
        &self,
        model: &Path,
        recipe: &str,
        format: &str,
        more: &str,
    ) -> Result<()> {
        let name = model.file_name().unwrap_or_default().display();
        let options = format!("--recipe {recipe}{more}");
        let (file, report) =
            self.given_twin_or(|| self.exporter.twin_for_quality(model, &options))?;
        let released = self.args.released.as_ref().map(|ptero| {
            let exporter = self.exporter.of(ptero);
            let options = format!("--backend cpu --recipe {}", exporter.quick_recipe(recipe)?);
            anyhow::Ok((ptero, exporter.export(model, &options)?.file))
        });
        let (released, mut speeds) = (released.transpose()?, Vec::new());
        // Like llama-bench, each starts from an empty cache.
        for (stage, tokens, options) in [
            ("prefill", [512, 1], "-p 512 -n 0"),
            ("decode", [1, 128], "-p 0 -n 128"),
        ] {
            let options = options.into();
            let test = Test {
                stage,
                tokens,
                options,
            };
            let what = format!("Twin {stage}, {name}, {recipe}");
            speeds.push(self.against_peer(&what, &test, &file, (model, format))?);
            if let Some((ptero, own)) = &released {
                let rounds = Rounds::of(|| {
                    Ok([
                        self.speed(&self.exporter.ptero, &file, &test)?,
                        self.speed(ptero, own, &test)?,
                    ])
                })?;
                rounds.print(&what, Some("the release"));
            }
        }
        self.against_limits(&report, speeds[0], speeds[1])
    }

    fn given_twin_or(
        &self,
        export: impl FnOnce() -> Result<(PathBuf, Value)>,
    ) -> Result<(PathBuf, Value)> {
        let Some(file) = &self.args.twin else {
            return export();
        };
        let report = file.with_extension("").with_extension("report.json");
        let report =
            serde_json::from_str(&self.exporter.sh.read_file(std::path::absolute(report)?)?)?;
        Ok((std::path::absolute(file)?, report))
    }

    pub fn beside_a_busy_process(&self) -> Result<()> {
        let model = inputs::model(SMALL_MODEL)?;
        let (file, _) = self.given_twin_or(|| self.exporter.default_files(&model))?;
        let test = Test {
            stage: "decode",
            tokens: [1, 128],
            options: "-p 0 -n 128".into(),
        };
        let _busy = Busy::start()?;
        let what = "Twin decode, beside a busy process";
        self.against_peer(what, &test, &file, (&model, "Q4_0"))
            .map(drop)
    }

    pub fn end_of_context(&self) -> Result<()> {
        let model = inputs::model(SMALL_MODEL)?;
        let (file, _) = self.given_twin_or(|| self.exporter.default_files(&model))?;
        for context in [512, 4096] {
            let depth = context - 128;
            let test = Test {
                stage: "decode",
                tokens: [depth, 128],
                options: format!("-p 0 -n 128 -d {depth}"),
            };
            let what = format!("Twin decode, the last 128 tokens of {context}");
            self.against_peer(&what, &test, &file, (&model, "Q4_0"))?;
        }
        Ok(())
    }

    fn against_peer(
        &self,
        what: &str,
        test: &Test,
        file: &Path,
        (model, format): (&Path, &str),
    ) -> Result<f64> {
        let theirs = |peer: &LlamaCpp| {
            let options = format!("{} -t {} -r 3", test.options, self.args.threads);
            peer.tokens_per_s(&peer.quantized(model, format, None)?, &options)
        };
        let rounds = Rounds::of(|| {
            let ours = self.speed(&self.exporter.ptero, file, test)?;
            Ok([ours, self.peer.as_ref().map_or(Ok(0.0), theirs)?])
        })?;
        let name = format!("llama.cpp {format}");
        rounds.print(what, self.peer.as_ref().map(|_| &*name));
        Ok(rounds.median(0))
    }

    fn speed(&self, ptero: &PathBuf, file: &Path, test: &Test) -> Result<f64> {
        let ([prompt, new], threads) = (test.tokens, self.args.threads);
        let options =
            format!("--prompt-tokens {prompt} --new-tokens {new} --threads {threads} --repeat 3");
        let bench = cmd!(self.exporter.sh, "{ptero} bench {file} --json");
        number(
            &json(bench.args(options.split(' ')))?,
            &format!("/{}_tokens_per_s", test.stage),
        )
    }

    fn against_limits(&self, report: &Value, prefill: f64, decode: f64) -> Result<()> {
        let bytes = number(report, "/weight_bytes")?;
        let [threads, size] = [self.args.threads.to_string(), bytes.to_string()];
        let limits = json(cmd!(
            self.exporter.sh,
            "cargo run --quiet --locked --release -p ptero-backend-cpu --example machine_limits {threads} {size}"
        ))?;
        let bandwidth = ("the machine", number(&limits, "/bytes_per_s")? / 1e9);
        print(
            "Its weights read in decode",
            "GB/s",
            decode * bytes / 1e9,
            Some(bandwidth),
        );
        // Prefill runs the head for one token only.
        let peak = ("the machine", number(&limits, "/products_per_s")? / 1e9);
        let products = prefill * number(report, "/layer_weights")? / 1e9;
        print(
            "Its products with weights in prefill",
            "G/s",
            products,
            Some(peak),
        );
        Ok(())
    }
}

/// The speeds of two racers in each round.
struct Rounds(Vec<[f64; 2]>);

impl Rounds {
    fn of(round: impl Fn() -> Result<[f64; 2]>) -> Result<Self> {
        (0..ROUNDS)
            .map(|_| round())
            .collect::<Result<_>>()
            .map(Self)
    }

    fn sorted(&self, figure: impl Fn(&[f64; 2]) -> f64) -> Vec<f64> {
        let mut figures = Vec::from_iter(self.0.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        figures
    }

    fn median(&self, racer: usize) -> f64 {
        self.sorted(|speeds| speeds[racer])[ROUNDS / 2]
    }

    fn print(&self, what: &str, other: Option<&str>) {
        let ratios = self.sorted(|[ours, theirs]| ours / theirs);
        let range = format!(
            "; the rounds' ratios are {:.2} to {:.2}",
            ratios[0],
            ratios[ROUNDS - 1]
        );
        let what = what.to_owned() + other.map_or("", |_| &range);
        print(
            &what,
            "tokens/s",
            self.median(0),
            other.map(|it| (it, self.median(1))),
        );
    }
}
