//! What a model's graph says about the cost of exporting it.

use std::path::Path;

use ptero_exir::{Element, Graph, Op, TensorType};
use ptero_problem::Text;

use super::Target;
use super::shards::Part;
use crate::checkpoint::ModelConfig;
use crate::decoder::names;
use crate::{Error, Recipe};

/// The work allowed for tokens or calls, each of which reads all the weights once.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub weight_reads: f64,
    /// The count that even the largest model gets.
    pub least: usize,
}

impl Budget {
    pub fn times(mut self, factor: f64) -> Self {
        self.weight_reads *= factor;
        self
    }
}

/// Counts of weights, and the bytes that a recipe gives them.
#[derive(Clone, Debug)]
pub(super) struct Size {
    /// The weights of each attention and MLP in turn, of the largest, and of the head or the table.
    branches: Vec<f64>,
    mlp: f64,
    table: f64,
    /// The bits of a projection's weight, of the head's and of the table's.
    bits: [f64; 3],
    /// The bits of a weight in each branch and in the head: as expected, and later as chosen.
    part_bits: Vec<f64>,
    /// The widest value that calibration keeps for each token.
    widest: f64,
    vocabulary: f64,
    /// The heads of one attention.
    heads: f64,
    /// The elements of the residual stream that one token has, over all layers.
    residuals: f64,
    /// The elements that one token adds to the cache.
    cache_entries: f64,
}

impl Size {
    /// `graph` is a decoder for one token.
    pub fn of(graph: &Graph, config: &ModelConfig, recipe: &Recipe) -> Self {
        let count = |id| graph[id].ty.element_count() as f64;
        let residuals = names::residuals(config.layers.len());
        let mut branches = sum_by_part(graph, |it| it.element_count() as f64);
        let table = branches.pop().expect("the head");
        let bits = recipe.quantize().map_or([16.0; 3], |it| it.expected_bits());
        // The head takes fewer bits than it brings to the budget, and the layers get the rest.
        let head_bits = bits[0].min(bits[1]);
        let spare = (bits[1] - head_bits) * table / branches.iter().sum::<f64>();
        let part_bits = match recipe.quantize() {
            Some(recipe) if recipe.head_competes() => [bits[0] + spare, head_bits],
            _ => [bits[0], bits[1]],
        };
        let linears = graph.nodes().filter(|(_, node)| node.op == Op::Linear);
        Self {
            mlp: branches.iter().copied().fold(0.0, f64::max),
            part_bits: [vec![part_bits[0]; branches.len()], vec![part_bits[1]]].concat(),
            branches,
            table,
            bits,
            widest: (linears.map(|(_, node)| count(node.inputs[0]))).fold(0.0, f64::max),
            residuals: residuals
                .iter()
                .flat_map(|it| graph.find(it))
                .map(count)
                .sum(),
            heads: config.heads as f64,
            vocabulary: count(graph.outputs()[0]),
            cache_entries: graph.outputs()[1..].iter().copied().map(count).sum(),
        }
    }

    /// Replaces the expected bits with those that the weights of `quantized` have.
    pub fn take_formats(&mut self, quantized: &Graph) {
        let bits = sum_by_part(quantized, |weight| match weight.element {
            Element::Weight(format) => {
                weight.element_count() as f64 * format.bits_per_weight(weight.shape[1])
            }
            _ => weight.element_count() as f64 * 16.0,
        });
        let counts = self.branches.iter().chain([&self.table]);
        for ((mean, bits), count) in self.part_bits.iter_mut().zip(bits).zip(counts) {
            *mean = bits / count;
        }
    }

    /// The weights that each token is multiplied with.
    pub fn weights(&self) -> f64 {
        self.branches.iter().sum::<f64>() + self.table
    }

    /// The backward pass keeps the residual stream of every layer.
    pub fn tokens_with_room_for_gradients(&self) -> usize {
        const ROOM_BYTES: f64 = 1.3e9;
        ((ROOM_BYTES / (4.0 * self.residuals)) as usize).max(1024)
    }

    /// As many as `budget` buys, up to `most`.
    pub fn affordable(&self, budget: Budget, most: usize) -> usize {
        let bought = (budget.weight_reads / self.weights()) as usize;
        bought.max(budget.least).min(most)
    }

    /// The tokens whose float cache fits into `bytes`.
    pub fn cached_tokens_in(&self, bytes: f64) -> usize {
        (bytes / (4.0 * self.cache_entries)) as usize
    }

    /// The bytes of the embedding table.
    pub fn table_bytes(&self) -> u64 {
        (self.table * self.bits[2] / 8.0) as u64
    }

    /// The embedding, each attention and MLP in turn, and the head, when compiled for so many
    /// `methods`, and the head for so many `widths`. The compiler keeps every graph until the binary
    /// is written; `docs/performance.md` says what its memory is fitted to.
    pub fn parts(&self, methods: usize, widths: usize) -> Vec<Part> {
        const BYTES_PER_HEAD: f64 = 8e5;
        const BYTES_PER_TOKEN: f64 = 400.0;
        let part = |count: f64, bits: f64, graphs: usize, graph_bytes: f64| Part {
            bytes: (count * bits / 8.0) as u64,
            compiler_memory: (3.0 * count + graphs as f64 * (count * bits / 3.0 + graph_bytes))
                as u64,
        };
        let (&head_bits, branch_bits) = self.part_bits.split_last().expect("the head");
        let graph_bytes = [BYTES_PER_HEAD * self.heads, 0.0].into_iter().cycle();
        let branches = (self.branches.iter().zip(branch_bits).zip(graph_bytes))
            .map(|((&count, &bits), graph_bytes)| part(count, bits, methods, graph_bytes));
        let head = part(
            self.table,
            head_bits,
            widths,
            BYTES_PER_TOKEN * self.vocabulary,
        );
        let table = part(self.table, self.bits[2], methods, 0.0);
        [table].into_iter().chain(branches).chain([head]).collect()
    }

    /// One copy of the weights in a program.
    pub fn program_bytes(&self) -> u64 {
        self.parts(1, 1).iter().map(|part| part.bytes).sum()
    }

    /// The weights as they are stored between the stages, where a code takes whole bytes.
    pub fn stored_bytes(&self, recipe: &Recipe) -> u64 {
        let bytes = recipe
            .quantize()
            .map_or(4.0, |_| (self.bits[0] / 8.0).max(1.1));
        ((self.weights() + self.table) * bytes) as u64
    }

    /// The head in floats, and the solver's guides.
    pub fn quantizer_disk_bytes(&self) -> u64 {
        (4.0 * self.table + 1.5 * self.branches.iter().sum::<f64>()) as u64
    }

    /// The most memory that quantizing and judging take.
    pub fn quantizer_memory(&self, calibration_tokens: usize) -> u64 {
        let head = 2.3 * self.table + 1024.0 * self.vocabulary;
        let layer = 2.0 * self.mlp + 3.0 * self.widest * self.widest;
        let streams = 3.5 * calibration_tokens as f64 * self.widest;
        (2e8 + 4.0 * (head.max(layer) + streams)) as u64
    }
}

/// A figure of each weight of a decoder, summed over each attention and MLP in turn, and the head.
fn sum_by_part(graph: &Graph, figure: impl Fn(&TensorType) -> f64) -> Vec<f64> {
    let (residuals, mut sums) = (names::residuals(graph.outputs().len() / 2), vec![0.0]);
    for (_, node) in graph.nodes() {
        if node.op == Op::Linear {
            *sums.last_mut().expect("a part") += figure(&graph[node.inputs[1]].ty);
        }
        if residuals.get(sums.len() - 1) == Some(&node.name) {
            sums.push(0.0);
        }
    }
    sums.split_off(1)
}

/// What a program takes besides weights: its graphs, its tables of positions and its probe.
pub(super) fn graph_bytes(config: &ModelConfig, target: &Target) -> f64 {
    let positions = (8 * target.lengths.context * config.head_dim) as f64;
    let methods = match target.npu {
        Some(_) => target.lengths.methods().len(),
        None => 2,
    };
    let compiled = target
        .npu
        .as_ref()
        .map_or(0, |_| 20_000 * methods * config.heads);
    let each_layer = compiled + 5_000 + 16 * config.dim;
    positions + (12_000 * (1 + methods) + each_layer * config.layers.len()) as f64
}

/// Refuses a folder whose disk has less than `needed` bytes free.
pub(super) fn check_disk(folder: &Path, needed: u64, fix: Text) -> Result<(), Error> {
    // Some file systems report no blocks at all; a write then finds out.
    let disk = rustix::fs::statvfs(folder)
        .ok()
        .filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Some(free) if free < needed => Err(Error::DiskSpace {
            folder: folder.to_owned(),
            needed,
            free,
            fix,
        }),
        _ => Ok(()),
    }
}

/// The memory that the system can give without swapping, where it says so.
pub(super) fn available_memory() -> Option<u64> {
    kilobytes_in("/proc/meminfo", "MemAvailable:")
}

/// The most memory that this process has held, where the system says so.
pub(super) fn peak_memory() -> Option<u64> {
    kilobytes_in("/proc/self/status", "VmHWM:")
}

fn kilobytes_in(file: &str, key: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(key))?;
    let kilobytes: u64 = value.trim().strip_suffix(" kB")?.parse().ok()?;
    kilobytes.checked_mul(1024)
}
