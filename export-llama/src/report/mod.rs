//! What an export measured.

mod html;

use std::collections::BTreeMap;
use std::fmt;

use ptero_backend_qnn::export::{Compiled, CompiledMethod};
use serde::{Deserialize, Serialize};

use crate::{Backend, CalibrationSummary, ExportOptions, Mode, size_text};

/// The quality check and the figures of one export, as in `X.report.json`. It displays as a summary.
///
/// Readers skip keys that they do not know, so adding one keeps the format version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format.
    pub format_version: u32,
    /// The release that wrote it.
    pub ptero_version: String,
    /// The model's name.
    pub model: String,
    /// What runs the file.
    pub backend: Backend,
    /// The chip.
    pub soc: Option<String>,
    /// The SDK that compiled the file, which is also the oldest runtime that loads it.
    pub sdk_version: Option<String>,
    /// The recipe's name.
    pub recipe: String,
    /// What the recipe lost to suit the chip.
    pub recipe_changes: Vec<String>,
    /// Which methods the file has.
    pub mode: Mode,
    /// The most tokens of prompt and answer.
    pub context: usize,
    /// The tokens in one prefill call.
    pub prefill: Option<usize>,
    /// The seed.
    pub seed: u64,
    /// What the model was calibrated on.
    pub calibration: CalibrationSummary,
    /// Whether the quantized weights came from an earlier export.
    pub cached: bool,
    /// Whether the export passed the gate.
    pub accepted: bool,
    /// Why it did not.
    pub failures: Vec<String>,
    /// The warnings that it gave.
    pub warnings: Vec<String>,
    /// The mean KL divergence of the twin from the float model, in nats, on held-out text. With
    /// fp16, this and the next four are the emulator's.
    pub kl: f64,
    /// The share of positions at which the two pick the same token.
    pub top1: f64,
    /// The twin's perplexity.
    pub perplexity: f64,
    /// The float model's.
    pub float_perplexity: f64,
    /// The positions that were compared.
    pub tokens: usize,
    /// The mean size of a weight in the layers, codes and scales together.
    pub bits_per_weight: f64,
    /// The mean KL divergence of the emulator from the twin.
    pub emulator_kl: Option<f64>,
    /// The share of positions at which the emulator picks the twin's token, or with fp16 the float
    /// model's.
    pub emulator_top1: Option<f64>,
    /// The mean KL divergence of the emulator from the float model.
    pub emulator_float_kl: Option<f64>,
    /// The positions that the emulator ran.
    pub emulator_tokens: usize,
    /// Which bytes it ran.
    pub emulator_ran: Option<String>,
    /// The question of the samples.
    pub sample_prompt: String,
    /// The quantized model's greedy answer.
    pub sample: String,
    /// The float model's. For a large model it may be cut short.
    pub float_sample: String,
    /// The embedding, each layer, and the head.
    pub layers: Vec<LayerReport>,
    /// The number of places in which each pass of the quantizer applied.
    #[serde(default)]
    pub pass_matches: BTreeMap<String, usize>,
    /// The context binaries.
    pub shards: Vec<ShardReport>,
    /// For each method, the bytes that one call reads from main memory, as the compiler counts them.
    pub ddr_read_bytes: BTreeMap<String, u64>,
    /// The bytes that it writes.
    pub ddr_write_bytes: BTreeMap<String, u64>,
    /// Those of them that only leave on-chip memory for lack of room.
    pub spill_bytes: BTreeMap<String, u64>,
    /// The seconds of each stage.
    pub stages: BTreeMap<String, f64>,
    /// The most memory that the exporter's own process held.
    pub peak_memory_bytes: Option<u64>,
    /// The most that Qualcomm's compiler held, where it had a process of its own.
    pub compiler_peak_memory_bytes: Option<u64>,
    /// The name and size of each program that was written.
    pub files: BTreeMap<String, u64>,
}

/// One part of the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerReport {
    /// `embedding`, `layers.N` or `head`.
    pub name: String,
    /// The relative error of its output when its input is exact.
    pub error: Option<f64>,
    /// The mean size of its weights.
    pub bits_per_weight: f64,
    /// The format of each of its weights, under the name that a recipe uses.
    pub formats: BTreeMap<String, String>,
}

/// One context binary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardReport {
    /// Its size.
    pub bytes: u64,
    /// The scratch memory that it needs on the device.
    pub spill_fill_bytes: u64,
}

impl Report {
    /// The format version that this crate writes.
    pub const FORMAT_VERSION: u32 = 1;

    /// The text of `X.report.json`.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data") + "\n"
    }

    pub(crate) fn add_npu(
        &mut self,
        shards: &[Compiled],
        peak_memory: Option<u64>,
        emulator_ran: &str,
    ) {
        let total = |count: fn(&CompiledMethod) -> Option<u64>| {
            let mut sums = BTreeMap::new();
            for method in shards.iter().flat_map(|shard| &shard.methods) {
                count(method)
                    .inspect(|bytes| *sums.entry(method.name.clone()).or_default() += bytes);
            }
            sums
        };
        self.ddr_read_bytes = total(|method| method.ddr_read_bytes);
        self.ddr_write_bytes = total(|method| method.ddr_write_bytes);
        self.spill_bytes = total(|method| method.spill_bytes);
        self.sdk_version = shards
            .iter()
            .find_map(|shard| shard.sdk_version)
            .map(|it| it.to_string());
        let describe = |shard: &Compiled| ShardReport {
            bytes: shard.blob_bytes,
            spill_fill_bytes: shard.spill_fill_bytes,
        };
        self.shards = shards.iter().map(describe).collect();
        self.compiler_peak_memory_bytes = peak_memory;
        self.emulator_ran = Some(emulator_ran.into());
    }

    /// Why the export failed the gate, where it loses most, and what to try.
    pub(crate) fn rejection(&self) -> String {
        let mut text = format!("the export is rejected: {}.", self.failures.join("; "));
        let mut layers: Vec<_> = self
            .layers
            .iter()
            .filter_map(|it| Some((it.error?, &it.name)))
            .collect();
        layers.sort_by(|a, b| b.0.total_cmp(&a.0));
        let worst: Vec<_> = layers
            .iter()
            .take(3)
            .map(|(error, name)| format!("{name} ({:.1}%)", 100.0 * error))
            .collect();
        if !worst.is_empty() {
            text += &format!("\nThe layers that lose the most are {}.", worst.join(", "));
        }
        let needed = self.kl.max(
            self.emulator_kl
                .map_or(0.0, |kl| kl.max(ExportOptions::DEFAULT_MAX_KL)),
        );
        let other = match self.recipe.as_str() {
            "16a8w" => "16a16w",
            _ => "16a8w",
        };
        text + &format!(
            "\nTry the option `recipe={other}`, more bits for single layers (`ptero recipe` prints a file to edit), or \
             the option `calibration` with text like the model's own; the option `max_kl={:.2}` accepts it as it is.",
            (needed * 100.0).floor() / 100.0 + 0.01
        )
    }

    /// The main figures, each with its label.
    fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::new();
        let mut add = |label, fact: String| facts.push((label, fact));
        let soc = self.soc.as_deref().filter(|_| self.backend == Backend::Qnn);
        let (model, target, context) = (&self.model, soc.unwrap_or("the CPU"), self.context);
        add("model", format!("{model} for {target}, context {context}"));
        let (recipe, bits) = (&self.recipe, self.bits_per_weight);
        add("recipe", format!("{recipe}, {bits:.2} bits a weight"));
        for change in &self.recipe_changes {
            add("chip", change.clone());
        }
        for (pass, count) in &self.pass_matches {
            add("pass", format!("{pass} matched {count}"));
        }
        let has_twin = self.emulator_kl.is_some() || self.emulator_ran.is_none();
        let (kl, top1, tokens) = (self.kl, 100.0 * self.top1, self.tokens);
        let fact = format!(
            "KL {kl:.4} from the float model, top-1 {top1:.1}%, on {tokens} held-out tokens"
        );
        add(if has_twin { "twin" } else { "emulator" }, fact);
        if let (Some(kl), Some(top1), Some(float_kl)) =
            (self.emulator_kl, self.emulator_top1, self.emulator_float_kl)
        {
            let (top1, tokens) = (100.0 * top1, self.emulator_tokens);
            let fact = format!(
                "KL {kl:.4} from the twin, top-1 {top1:.1}%, KL {float_kl:.4} from the float model, on {tokens} tokens"
            );
            add("emulator", fact);
        }
        if let Some(bytes) = &self.emulator_ran {
            add("it ran", bytes.clone());
        }
        if let Some(version) = &self.sdk_version {
            add("runtime", format!("a device needs QNN {version} or later"));
        }
        for (method, &bytes) in &self.ddr_read_bytes {
            let size = size_text(bytes);
            add("traffic", format!("{method} reads {size} a call"));
        }
        for (name, &bytes) in &self.files {
            add("wrote", format!("{name}, {}", size_text(bytes)));
        }
        facts
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, fact) in self.facts() {
            writeln!(f, "{label:9} {fact}")?;
        }
        // Quoted, so that a model cannot send control codes to the terminal.
        writeln!(f, "{:9} {}", "question", self.sample_prompt)?;
        writeln!(f, "{:9} {:?}", "answer", self.sample)?;
        writeln!(f, "{:9} {:?}", "float", self.float_sample)
    }
}
