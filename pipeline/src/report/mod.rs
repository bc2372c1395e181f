//! What an export measured.

mod calls;
mod encoder;
mod html;
mod speed;
mod summary;
mod text;

use std::collections::BTreeMap;

use ptero_backend_qnn::export::{Compiled, CompiledMethod};
use ptero_runner_llama::DialectSummary;
use serde::{Deserialize, Serialize};

use crate::choices::{Backend, Effort, Mode};
use crate::measure::{Limit, Measure};
pub use calls::{Argument, CpuNode};
pub use encoder::EncoderReport;
pub(crate) use html::is_report_page;
pub use speed::SpeedEstimate;
pub use text::SampleReport;

/// The quality check and the figures of one export, as in `X.report.json`. It displays as a summary.
///
/// Readers skip keys that they do not know, so adding one keeps the format version. The fields
/// about tokens, text and KL are filled only where the [`measure`](Self::measure) is KL.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The version of this format.
    pub format_version: u32,
    /// The release that wrote it.
    pub ptero_version: String,
    /// The model's name.
    pub model: String,
    /// A hash of where it came from, which tells it from other models of that name.
    #[serde(default)]
    pub source_id: Option<String>,
    /// The network that the figures are about: the file's first.
    #[serde(default)]
    pub network: String,
    /// How its results were compared.
    #[serde(default)]
    pub measure: Measure,
    /// The figures of the file's further networks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_networks: Vec<Report>,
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
    #[serde(default)]
    pub mode: Mode,
    /// The most tokens of prompt and answer.
    #[serde(default)]
    pub context: usize,
    /// Every length that the file has methods for, ascending.
    #[serde(default)]
    pub contexts: Vec<usize>,
    /// The tokens in one prefill call.
    pub prefill: Option<usize>,
    /// How the model writes tool calls and reasoning, if it has a chat template.
    #[serde(default)]
    pub dialect: Option<DialectSummary>,
    /// What an embedding model or a reranker takes and gives.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder: Option<EncoderReport>,
    /// The seed.
    pub seed: u64,
    /// What the model was calibrated on.
    pub calibration: CalibrationSummary,
    /// Whether the quantized weights came from an earlier export.
    pub cached: bool,
    /// Whether the export passed the quality check.
    pub accepted: bool,
    /// Why it did not.
    pub failures: Vec<String>,
    /// For each option whose limit it exceeded, the worst KL or cosine that was found.
    #[serde(default)]
    pub needed_limits: BTreeMap<String, f64>,
    /// What the quality check covered, in words.
    #[serde(default)]
    pub checked: Vec<String>,
    /// What it did not.
    #[serde(default)]
    pub not_checked: Vec<String>,
    /// The warnings that it gave.
    pub warnings: Vec<String>,
    /// The mean KL divergence of the twin from the float model, in nats, on held-out text. With
    /// fp16, this and the next four are the emulator's.
    #[serde(default)]
    pub kl: f64,
    /// The share of positions at which the two pick the same token.
    #[serde(default)]
    pub top1: f64,
    /// The twin's perplexity.
    #[serde(default)]
    pub perplexity: f64,
    /// The float model's.
    #[serde(default)]
    pub float_perplexity: f64,
    /// The positions that were compared.
    #[serde(default)]
    pub tokens: usize,
    /// For the first position of each range of the context, the same KL within that range.
    #[serde(default)]
    pub kl_by_position: BTreeMap<usize, f64>,
    /// For each kind of text, such as `code` or `korean`, the same KL at the first positions.
    /// `supplied` is a held-out part of the user's calibration text.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub kl_by_text: BTreeMap<String, f64>,
    /// The kind with the highest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub worst_text: Option<String>,
    /// The limit for each range and each kind of text, and for the emulator's KL from the float model.
    #[serde(default)]
    pub max_kl: Option<f64>,
    /// The mean cosine of the twin's outputs with the float network's, on held-out samples. With
    /// fp16, this and the next are the emulator's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// The lowest of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lowest_cosine: Option<f64>,
    /// The limit for the mean.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_cosine: Option<f64>,
    /// The mean cosine of the emulator's outputs with the twin's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emulator_cosine: Option<f64>,
    /// The same with the float network's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emulator_float_cosine: Option<f64>,
    /// The limit for the emulator's cosine with the twin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_emulator_cosine: Option<f64>,
    /// The mean size of a weight in the layers, codes and scales together.
    pub bits_per_weight: f64,
    /// The same for all weights, with the head and the embedding table. A table that is the head
    /// counts once.
    #[serde(default)]
    pub file_bits_per_weight: Option<f64>,
    /// The bytes of the weights that are read for each token: all but the embedding table.
    #[serde(default)]
    pub weight_bytes: Option<u64>,
    /// The number of weights in the layers.
    #[serde(default)]
    pub layer_weights: Option<u64>,
    /// How long it was quantized for.
    #[serde(default)]
    pub effort: Effort,
    /// The mean KL divergence of the emulator from the twin.
    pub emulator_kl: Option<f64>,
    /// The share of positions at which the emulator picks the twin's token, or with fp16 the float
    /// model's.
    pub emulator_top1: Option<f64>,
    /// The mean KL divergence of the emulator from the float model.
    pub emulator_float_kl: Option<f64>,
    /// The positions that the emulator ran.
    #[serde(default)]
    pub emulator_tokens: usize,
    /// Which bytes it ran.
    pub emulator_ran: Option<String>,
    /// For each method, the emulator's KL or cosine against the twin, or with fp16 the float model.
    #[serde(default)]
    pub checked_methods: BTreeMap<String, f64>,
    /// The limit for the emulator's KL from the twin.
    #[serde(default)]
    pub max_emulator_kl: Option<f64>,
    /// The emulator against the twin after each attention, each layer and the head. It is empty
    /// unless the two disagree or the outputs were dumped.
    #[serde(default)]
    pub layer_differences: Vec<LayerDifference>,
    /// Whole answers of both models.
    #[serde(default)]
    pub samples: Vec<SampleReport>,
    /// The question of the first sample.
    #[serde(default)]
    pub sample_prompt: String,
    /// The quantized model's greedy answer.
    #[serde(default)]
    pub sample: String,
    /// The float model's. For a large model it may be cut short.
    #[serde(default)]
    pub float_sample: String,
    /// The embedding, each layer, and the head.
    pub layers: Vec<LayerReport>,
    /// The number of places in which each pass of the quantizer applied.
    #[serde(default)]
    pub pass_matches: BTreeMap<String, usize>,
    /// What a network that is called with plain tensors takes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Argument>,
    /// What it gives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outputs: Vec<Argument>,
    /// The nodes that run on the CPU, as the NPU does not take them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cpu_nodes: Vec<CpuNode>,
    /// The context binaries.
    pub shards: Vec<ShardReport>,
    /// For each method, the bytes that one call reads from main memory, as the compiler counts them.
    pub ddr_read_bytes: BTreeMap<String, u64>,
    /// The bytes that it writes.
    pub ddr_write_bytes: BTreeMap<String, u64>,
    /// Those of them that only leave on-chip memory for lack of room.
    pub spill_bytes: BTreeMap<String, u64>,
    /// Of the bytes read and written, those of the head, if a call that needs no logits leaves it out.
    #[serde(default)]
    pub head_bytes: BTreeMap<String, u64>,
    /// What those counts suggest of the speed on the chip.
    #[serde(default)]
    pub estimated_speed: Option<SpeedEstimate>,
    /// The seconds of each stage.
    pub stages: BTreeMap<String, f64>,
    /// The most memory that the exporter's own process held.
    pub peak_memory_bytes: Option<u64>,
    /// The most that Qualcomm's compiler held, where it had a process of its own.
    pub compiler_peak_memory_bytes: Option<u64>,
    /// The name and size of each program that was written.
    pub files: BTreeMap<String, u64>,
    /// The name of the one to ship.
    #[serde(default)]
    pub program: Option<String>,
    /// The memory that it takes on a device: its weights, cache, inputs, outputs and spills.
    #[serde(default)]
    pub device_memory_bytes: Option<u64>,
    /// The known chips that load it.
    #[serde(default)]
    pub loads_on: Vec<String>,
}

/// One part of the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerReport {
    /// In a decoder `embedding`, `layers.N` or `head`.
    pub name: String,
    /// The relative error of its output when its input is exact.
    pub error: Option<f64>,
    /// The mean size of its weights.
    pub bits_per_weight: f64,
    /// The format of each of its weights, under the name that a recipe uses.
    pub formats: BTreeMap<String, String>,
}

/// What a network was calibrated on. A decoder counts tokens, and other networks count samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CalibrationSummary {
    /// All of them but the cover.
    pub tokens: usize,
    /// Those that the user supplied.
    pub supplied: usize,
    /// Those that the model wrote itself.
    pub generated: usize,
    /// Of the user's, those that the quality check took instead.
    #[serde(default)]
    pub held_out: usize,
    /// The few of each script that were added, so that no range leaves one out.
    #[serde(default)]
    pub cover: usize,
}

impl CalibrationSummary {
    /// From the three counts.
    pub fn new(tokens: usize, supplied: usize, generated: usize) -> Self {
        Self {
            tokens,
            supplied,
            generated,
            ..Self::default()
        }
    }
}

/// One value of a method, on the emulator and on the twin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerDifference {
    /// Its node, such as `layers.3.attended`.
    pub name: String,
    /// The distance between the two, divided by the length of the twin's.
    pub error: f64,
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
        format!("{:#}\n", self.to_value())
    }

    /// Leaves out what was not measured, where a zero would pass for a figure.
    fn to_value(&self) -> serde_json::Value {
        let mut value = serde_json::to_value(self).expect("plain data");
        if !self.other_networks.is_empty() {
            value["other_networks"] = self.other_networks.iter().map(Self::to_value).collect();
        }
        if let Some(fields) = value
            .as_object_mut()
            .filter(|_| self.measure != Measure::Kl)
        {
            fields.retain(|key, _| !text::KEYS.contains(&key.as_str()));
        }
        value
    }

    /// The report of a file, from that of each of its networks. There is at least one.
    pub(crate) fn of_file(mut networks: Vec<Self>) -> Self {
        for network in &mut networks {
            network.accepted = network.failures.is_empty();
        }
        let mut first = networks.remove(0);
        for other in &networks {
            let named = |failure| format!("in the network {}, {failure}", other.network);
            first.failures.extend(other.failures.iter().map(named));
        }
        first.accepted = first.failures.is_empty();
        first.other_networks = networks;
        first
    }

    pub(crate) fn each_network(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(&self.other_networks)
    }

    /// The twin's mean distance from the float network.
    pub(crate) fn distance(&self) -> f64 {
        self.cosine.map_or(self.kl, |cosine| 1.0 - cosine)
    }

    pub(crate) fn add_npu(&mut self, shards: &[Compiled], peak_memory: Option<u64>) {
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
    }

    pub(crate) fn fail(&mut self, failure: Failure) {
        let Failure {
            limit,
            distance,
            sentence,
        } = failure;
        let figure = limit.measure.convert(distance);
        let needed = self
            .needed_limits
            .entry(limit.option.into())
            .or_insert(figure);
        if distance > limit.measure.convert(*needed) {
            *needed = figure;
        }
        self.failures.push(sentence);
    }
}

/// A distance that is beyond its limit.
pub(crate) struct Failure {
    limit: Limit,
    distance: f64,
    sentence: String,
}

impl Failure {
    pub fn new(limit: Limit, distance: f64, sentence: String) -> Self {
        Self {
            limit,
            distance,
            sentence,
        }
    }
}
