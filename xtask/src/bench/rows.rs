//! What each row measures.

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::busy::Busy;
use super::export::{Export, Exporter};
use super::measure::Cost;
use super::twin::Race;
use super::{Args, executorch, json, number, quality, speculation, traffic, xnnpack};
use crate::inputs::{self, GRANITE, LARGE_MODEL, SMALL_MODEL};
use crate::workspace::{root, work_dir};

const DEFAULT_EXPORT: &str = "--soc SM8650 --context 256";

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
pub enum Row {
    /// The README's export, against --released
    Export,
    /// Export 16a8w in kv mode, against ExecuTorch
    ExportKv,
    /// Export 16a4w in hybrid mode, against ExecuTorch's 8-bit hybrid
    ExportHybrid,
    /// The compiler's count of DDR bytes for one decode call, against ExecuTorch's file
    Ddr,
    /// The same count for a prefill call at full context, against a decode call
    Traffic,
    /// The same for two periods of layers in the shape of Gemma 4 E2B
    TrafficGemma4,
    /// The same for LFM2.5-1.2B and Qwen3.5-2B
    TrafficHybrids,
    /// The default file with its several lengths, against files with one
    Lengths,
    /// The bytes for a token of an answer, with speculation and without
    Speculation,
    /// The same with SmolLM2-135M as a draft model for SmolLM2-1.7B
    DraftModel,
    /// KL against bytes, beside llama.cpp's best formats; draws docs/quality.svg
    Quality,
    /// Granite's KL in eight languages, beside llama.cpp's Q4_K_M; needs apt-get
    Languages,
    /// The time that quantizing takes, the serial share of an export, and its time beside a busy process
    Quantize,
    /// Prefill and decode of the 16a4w twin, against llama.cpp's Q4_0
    Twin,
    /// The same for Granite 4.0 350M
    TwinGranite,
    /// The same for 16a8w and Q8_0
    #[value(name = "twin-8bit")]
    Twin8Bit,
    /// The same for 16a4w and SmolLM2-1.7B
    TwinLarge,
    /// The same for random weights in the shape of LFM2-350M
    TwinLfm2,
    /// The same for Qwen3.5-0.8B
    #[value(name = "twin-qwen3.5")]
    TwinQwen3_5,
    /// Decode at the end of contexts of 512 and 4096, against llama.cpp
    Context,
    /// Decode beside a busy process, against llama.cpp
    Busy,
    /// SmolVLM-256M: its export, its KL on real pictures, and its first token against llama.cpp
    Images,
    /// Decode, prefill, memory and load of an 8da4w file, against ExecuTorch's runtime
    Xnnpack,
    /// Embedding models against `sentence-transformers`, ONNX Runtime and llama.cpp
    Embeddings,
    /// Networks from torch.export, and ResNet-18 and ViT against ExecuTorch; needs apt-get
    Networks,
    /// Cycles of the inner loops on Arm, as llvm-mca counts them; needs aarch64-linux-gnu-g++
    Arm,
    /// The runner's own work for each token
    Runner,
    /// Encoding text on one thread, against `tokenizers`
    Tokenizer,
    /// The time and memory of an export, for three sizes of model
    Scaling,
}

impl Row {
    pub fn needs_sdk(self) -> bool {
        !matches!(
            self,
            Self::Arm | Self::Xnnpack | Self::Runner | Self::Tokenizer
        )
    }
}

/// A run of the benchmarks. Rows share the exports that take minutes.
pub struct Bench<'a> {
    args: &'a Args,
    exporter: Exporter,
    default_export: Option<Export>,
    executorch_kv: Option<executorch::Export>,
}

impl<'a> Bench<'a> {
    pub fn new(args: &'a Args) -> Result<Self> {
        let exporter = Exporter::new(args.license, args.reuse)?;
        exporter
            .sh
            .set_var("PTERO_ISA", args.isa.as_deref().unwrap_or_default());
        Ok(Self {
            args,
            exporter,
            default_export: None,
            executorch_kv: None,
        })
    }

    pub fn run(&mut self, row: Row) -> Result<()> {
        match row {
            Row::Export => self.readme_export()?,
            Row::ExportKv => {
                let options = format!("{DEFAULT_EXPORT} --recipe 16a8w --mode kv");
                let ours = self
                    .exporter
                    .export(&inputs::model(SMALL_MODEL)?, &options)?;
                print_export("Export 16a8w, kv", &ours, self.executorch_kv()?);
            }
            Row::ExportHybrid => {
                let peer = self.executorch("hybrid")?;
                print_export("Export 16a4w, hybrid", self.default_export()?, peer);
            }
            Row::Ddr => {
                let ours = number(&self.default_export()?.report, "/ddr_read_bytes/kv_forward")?;
                let peer = self
                    .executorch_kv()?
                    .map(|it| it.ddr_read_bytes.context("its log has no count"));
                let peer = peer
                    .transpose()?
                    .map(|bytes| (executorch::NAME, bytes / 1e6));
                print("DDR reads of one decode call", "MB", ours / 1e6, peer);
            }
            Row::Images => super::images::run(self.args, &self.exporter)?,
            Row::Xnnpack => xnnpack::run(self.args, &self.exporter)?,
            Row::Traffic => traffic::prefill_against_decode(&self.exporter)?,
            Row::TrafficGemma4 => super::gemma4::traffic(&self.exporter)?,
            Row::TrafficHybrids => super::hybrids::traffic(&self.exporter)?,
            Row::Lengths => traffic::lengths(&self.exporter, self.args.released.as_deref())?,
            Row::Twin => self.twin(SMALL_MODEL, "16a4w", "Q4_0")?,
            Row::TwinGranite => self.twin(GRANITE, "16a4w", "Q4_0")?,
            Row::Speculation => speculation::lookup(&self.exporter)?,
            Row::DraftModel => speculation::draft_model(&self.exporter)?,
            Row::Quality => quality::against_bytes(self.args, &self.exporter)?,
            Row::Languages => super::languages::run(self.args, &self.exporter)?,
            Row::Quantize => self.quantize()?,
            Row::Twin8Bit => self.twin(SMALL_MODEL, "16a8w", "Q8_0")?,
            Row::TwinLarge => self.twin(LARGE_MODEL, "16a4w", "Q4_0")?,
            Row::TwinLfm2 => self.random_twin(&super::hybrids::LFM2_350M)?,
            Row::TwinQwen3_5 => self.random_twin(&super::hybrids::QWEN3_5_800M)?,
            Row::Context => Race::new(self.args, &self.exporter)?.end_of_context()?,
            Row::Busy => Race::new(self.args, &self.exporter)?.beside_a_busy_process()?,
            Row::Embeddings => super::embeddings::run(self.args, &self.exporter)?,
            Row::Networks => super::networks::run(self.args, &self.exporter)?,
            Row::Arm => super::arm::counts(self.args)?,
            Row::Runner => self.runner()?,
            Row::Tokenizer => self.tokenizer()?,
            Row::Scaling => {
                print_export(SMALL_MODEL, self.default_export()?, None);
                for name in ["SmolLM2-360M-Instruct", LARGE_MODEL] {
                    let ours = self
                        .exporter
                        .export(&inputs::model(name)?, DEFAULT_EXPORT)?;
                    print_export(name, &ours, None);
                }
            }
        }
        Ok(())
    }

    fn default_export(&mut self) -> Result<&Export> {
        let export = match self.default_export.take() {
            Some(export) => export,
            None => (self.exporter).export(&inputs::model(SMALL_MODEL)?, DEFAULT_EXPORT)?,
        };
        Ok(self.default_export.insert(export))
    }

    fn executorch_kv(&mut self) -> Result<Option<executorch::Export>> {
        if self.executorch_kv.is_none() {
            self.executorch_kv = self.executorch("kv")?;
        }
        Ok(self.executorch_kv)
    }

    fn executorch(&self, mode: &str) -> Result<Option<executorch::Export>> {
        let python = self.args.executorch_python.as_deref();
        self.peer(|| executorch::export(python, &self.exporter.sdk()?, mode))
    }

    fn peer<T>(&self, run: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        (!self.args.no_peers).then(run).transpose()
    }

    fn twin(&self, name: &str, recipe: &str, format: &str) -> Result<()> {
        let race = Race::new(self.args, &self.exporter)?;
        race.prefill_and_decode(&inputs::model(name)?, recipe, format, "")
    }

    /// Random weights have no quality to keep.
    fn random_twin(&self, shape: &super::hybrids::Shape) -> Result<()> {
        let race = Race::new(self.args, &self.exporter)?;
        race.prefill_and_decode(&shape.folder()?, "16a4w", "Q4_0", " --max-kl 1000")
    }

    fn readme_export(&self) -> Result<()> {
        let model = inputs::model(SMALL_MODEL)?;
        let figures = |exporter: &Exporter| {
            let Export { cost, report, .. } = exporter.export(&model, "--soc SM8650")?;
            let kl = number(&report, "/kl")?;
            anyhow::Ok([cost.seconds, cost.cpu_seconds, cost.peak_gib, 1e3 * kl])
        };
        let ours = figures(&self.exporter)?;
        let released = self.args.released.as_ref();
        let released = released
            .map(|it| figures(&self.exporter.of(it)))
            .transpose()?;
        let names = [
            ("time", "s"),
            ("CPU time", "s"),
            ("memory", "GiB"),
            ("KL", "thousandths"),
        ];
        for (index, (name, unit)) in names.into_iter().enumerate() {
            let theirs = released.map(|it| ("the release", it[index]));
            print(
                &format!("The README's export: {name}"),
                unit,
                ours[index],
                theirs,
            );
        }
        Ok(())
    }

    /// For the CPU alone, so that none of the time is Qualcomm's.
    fn quantize(&self) -> Result<()> {
        let model = inputs::model(SMALL_MODEL)?;
        let options = "--backend cpu --soc SM8650 --context 1024";
        let ours = self.exporter.export(&model, options)?;
        let released = self.args.released.as_ref();
        let released = released.map(|ptero| self.exporter.of(ptero).export(&model, options));
        let released = released
            .transpose()?
            .map(|it| ("the release", it.quantizer_seconds()));
        print("Quantizing", "s", ours.quantizer_seconds(), released);
        // While one thread works alone, the other cores are idle.
        let cores = std::thread::available_parallelism()?.get() as f64;
        let Cost {
            seconds,
            cpu_seconds,
            ..
        } = ours.cost;
        let serial = (cores * seconds - cpu_seconds) / (cores - 1.0) / cpu_seconds;
        print("The serial share of its export", "%", 100.0 * serial, None);
        let _busy = Busy::start()?;
        let slowed = self.exporter.export(&model, options)?.cost.seconds;
        print(
            "That export beside a busy process",
            "s",
            slowed,
            Some(("alone", seconds)),
        );
        Ok(())
    }

    fn runner(&self) -> Result<()> {
        let bench = cmd!(
            self.exporter.sh,
            "cargo bench --locked -p ptero-runner-llama --bench token"
        );
        let report = bench
            .args(["--", "--output-format=bencher", "^token/"])
            .read()?;
        // Each line is like `test token/NAME ... bench: 1,234 ns/iter (+/- 5)`.
        let lines: Vec<_> = (report.lines())
            .filter_map(|line| line.strip_prefix("test token/")?.split_once(" ... bench:"))
            .collect();
        ensure!(!lines.is_empty(), "no result in {report}");
        for (name, result) in lines {
            let nanoseconds = result.split_whitespace().next().unwrap_or_default();
            let nanoseconds: f64 = nanoseconds.replace(',', "").parse()?;
            print(
                &format!("The runner's own work for a token, {name}"),
                "µs",
                nanoseconds / 1e3,
                None,
            );
        }
        Ok(())
    }

    /// On the built-in calibration text, which has prose, code and several scripts.
    fn tokenizer(&self) -> Result<()> {
        let sh = &self.exporter.sh;
        let mut text = String::new();
        for file in sh.read_dir(root().join("export-llama/corpus"))? {
            text += &sh.read_file(file)?;
        }
        let files = [
            inputs::model(SMALL_MODEL)?.join("tokenizer.json"),
            work_dir().join("bench/text.txt"),
        ];
        sh.write_file(&files[1], text)?;
        let example = cmd!(
            sh,
            "cargo run --locked --release -p ptero-tokenizer --example encode_speed"
        );
        let ours = json(example.args(&files))?;
        let speed =
            |report| anyhow::Ok(number(report, "/bytes")? / number(report, "/seconds")? / 1e6);
        let peer = self.peer(|| {
            let python = inputs::python()?;
            json(cmd!(sh, "{python} xtask/peers/tokenizers_speed.py").args(&files))
        })?;
        let agrees = peer
            .as_ref()
            .is_none_or(|peer| peer["tokens"] == ours["tokens"]);
        ensure!(agrees, "the two give different numbers of tokens");
        let peer = peer.as_ref().map(speed).transpose()?;
        print(
            "Encoding text",
            "MB/s",
            speed(&ours)?,
            peer.map(|it| ("`tokenizers`", it)),
        );
        Ok(())
    }
}

fn print_export(what: &str, ours: &Export, peer: Option<executorch::Export>) {
    let line = |aspect: &str, unit: &str, of: fn(Cost) -> f64| {
        let peer = peer.map(|peer| (executorch::NAME, of(peer.cost)));
        print(&format!("{what}: {aspect}"), unit, of(ours.cost), peer);
    };
    line("time", "s", |cost| cost.seconds);
    line("CPU time", "s", |cost| cost.cpu_seconds);
    line("peak memory", "GiB", |cost| cost.peak_gib);
    print(
        &format!("{what}: in Qualcomm's compiler"),
        "s",
        ours.compiler_seconds(),
        None,
    );
}

pub fn print(what: &str, unit: &str, ours: f64, peer: Option<(&str, f64)>) {
    let show = |value: f64| format!("{value:.*} {unit}", if value < 100.0 { 2 } else { 0 });
    let peer = peer.map_or_else(
        || "| |".into(),
        |(name, theirs)| format!("{name} | {} | {:.2}", show(theirs), ours / theirs),
    );
    println!("| {what} | {} | {peer} |", show(ours));
}
