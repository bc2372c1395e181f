//! What a model's graph says about the cost of exporting it.

use std::path::Path;

use ptero_exir::{Graph, Op};

use super::Target;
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
    /// The widest value that calibration keeps for each token.
    widest: f64,
    vocabulary: f64,
    /// The heads of attention, over all layers.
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
        let (mut parts, mut widest) = (vec![0.0], 0.0_f64);
        let residuals = names::residuals(graph.outputs().len() / 2);
        for (id, node) in graph.nodes() {
            if node.op == Op::Linear {
                *parts.last_mut().expect("a part") += count(node.inputs[1]);
                widest = widest.max(count(node.inputs[0]));
            } else if residuals.get(parts.len() - 1) == Some(&graph[id].name) {
                parts.push(0.0);
            }
        }
        let table = parts.pop().expect("the head");
        Self {
            mlp: parts.iter().copied().fold(0.0, f64::max),
            branches: parts.split_off(1),
            table,
            bits: recipe.quantize().map_or([16.0; 3], |it| it.expected_bits()),
            widest,
            residuals: residuals
                .iter()
                .flat_map(|it| graph.find(it))
                .map(count)
                .sum(),
            heads: (config.layers * config.heads) as f64,
            vocabulary: count(graph.outputs()[0]),
            cache_entries: graph.outputs()[1..].iter().copied().map(count).sum(),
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

    /// The compiled bytes of the embedding, of each attention and MLP in turn, and of the head.
    pub fn parts(&self) -> Vec<u64> {
        let [projection, head, table] = self.bits.map(|bits| bits / 8.0);
        let layers: Vec<_> = self.branches.iter().map(|it| it * projection).collect();
        let parts = [&[self.table * table], &layers[..], &[self.table * head]].concat();
        parts.into_iter().map(|bytes| bytes as u64).collect()
    }

    /// One copy of the weights in a program.
    pub fn program_bytes(&self) -> u64 {
        self.parts().iter().sum()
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

    /// The memory that Qualcomm's compiler takes for so many methods of all layers, and of the head.
    /// It keeps every method's graph until the binary is written. `docs/performance.md` says what
    /// this is fitted to.
    pub fn compiler_memory(&self, methods: usize) -> [f64; 2] {
        const BYTES_PER_HEAD: f64 = 8e5;
        const BYTES_PER_TOKEN: f64 = 400.0;
        let methods = methods as f64;
        let of_weights = |count: f64, bits: f64| count * (3.0 + methods * bits / 3.0);
        let layers = of_weights(self.branches.iter().sum(), self.bits[0]);
        // The head takes fewer bits than it brings to the budget.
        let head = of_weights(self.table, self.bits[0].min(self.bits[1]));
        [
            layers + methods * BYTES_PER_HEAD * self.heads,
            head + methods * BYTES_PER_TOKEN * self.vocabulary,
        ]
    }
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
    positions + (12_000 * (1 + methods) + each_layer * config.layers) as f64
}

/// Refuses a folder whose disk has less than `needed` bytes free.
pub(super) fn check_disk(folder: &Path, needed: u64, mend: &'static str) -> Result<(), Error> {
    // Some file systems report no blocks at all; a write then finds out.
    let disk = rustix::fs::statvfs(folder)
        .ok()
        .filter(|disk| disk.f_blocks > 0);
    match disk.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)) {
        Some(free) if free < needed => Err(Error::DiskSpace {
            folder: folder.to_owned(),
            needed,
            free,
            mend,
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
