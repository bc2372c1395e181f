//! What a network's blocks say about the cost of exporting it.

use ptero_exir::{Element, NodeId, Op};

use crate::network::{BlockKind, Network, Weight};
use crate::recipe::Recipe;
use crate::shards::Part;

/// The bits of a weight that is not quantized.
const FP16_BITS: f64 = 16.0;

/// The work allowed for rows or calls, each of which reads all the weights once.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The weights that may be read in all.
    pub weight_reads: f64,
    /// The count that even the largest network gets.
    pub least: usize,
}

/// Counts of a network's weights and values, and the bytes that a recipe gives them.
#[derive(Clone, Debug)]
pub struct Size {
    blocks: Vec<BlockSize>,
    /// The bytes of one of the body's weights between the stages, where a code takes whole bytes.
    stored_weight_bytes: f64,
    /// The widest value that calibration keeps for each row.
    widest_value: f64,
    /// The most inputs of one output of a weight, which is the side of its Hessian.
    widest_weight: f64,
    /// The elements that the head gives for one row.
    head_width: f64,
    /// The elements that one row has at the ends of all other blocks.
    residuals: f64,
    /// The elements that one row adds to the caches.
    cache_entries: f64,
}

#[derive(Clone, Debug)]
struct BlockSize {
    kind: BlockKind,
    weights: f64,
    /// The bits of one weight: first as expected, and later as chosen.
    bits: f64,
}

impl Size {
    /// `network` takes one row.
    pub(crate) fn of(network: &Network, recipe: &Recipe) -> Self {
        let graph = network.graph();
        let count = |id: NodeId| graph[id].ty.element_count() as f64;
        let quantization = recipe.quantization();
        let [body_bits, head_bits, table_bits] =
            quantization.map_or([FP16_BITS; 3], |it| it.expected_bits());
        let projections = || network.all_weights().filter(|it| !it.is_table);
        let solved = projections().filter(|it| it.user.op == Op::Linear);
        let caches = network.outputs().filter(|(role, _)| role.is_cache());
        let mut size = Self {
            blocks: Vec::new(),
            stored_weight_bytes: quantization.map_or(4.0, |_| (body_bits / 8.0).max(1.1)),
            widest_value: largest(projections().map(|it| count(it.user.inputs[0]))),
            widest_weight: largest(solved.map(|it| it.matrix()[1] as f64)),
            head_width: 0.0,
            residuals: 0.0,
            cache_entries: caches.map(|(_, id)| count(id)).sum(),
        };
        for (block, nodes) in network.spans() {
            let width = graph.find(&block.end).map_or(0.0, count);
            match block.kind {
                BlockKind::Head => size.head_width += width,
                _ => size.residuals += width,
            }
            size.blocks.push(BlockSize {
                kind: block.kind.clone(),
                weights: network.weights(nodes).map(|it| elements(&it)).sum(),
                bits: match block.kind {
                    BlockKind::Embedding { .. } => table_bits,
                    BlockKind::Attention { .. } | BlockKind::Dense => body_bits,
                    BlockKind::Head => head_bits,
                },
            });
        }
        if quantization.is_some_and(|it| it.head_competes()) {
            // The head takes fewer bits than it brings to the budget, and the body gets the rest.
            let taken = body_bits.min(head_bits);
            let spare = (head_bits - taken) * size.head() / size.body().max(1.0);
            for block in &mut size.blocks {
                match block.kind {
                    BlockKind::Embedding { .. } => {}
                    BlockKind::Attention { .. } | BlockKind::Dense => block.bits += spare,
                    BlockKind::Head => block.bits = taken,
                }
            }
        }
        size
    }

    /// Replaces the expected bits with those that the weights of `quantized` have.
    pub(crate) fn take_formats(&mut self, quantized: &Network) {
        for (size, (_, nodes)) in self.blocks.iter_mut().zip(quantized.spans()) {
            if size.weights > 0.0 && !is_embedding(&size.kind) {
                let weights = quantized.weights(nodes);
                let bits: f64 = weights.map(|it| elements(&it) * bits_of(&it)).sum();
                size.bits = bits / size.weights;
            }
        }
    }

    /// The weights that each row is multiplied with.
    pub fn weights(&self) -> f64 {
        self.body() + self.head()
    }

    /// The mean bits of those weights.
    pub fn bits_per_weight(&self) -> f64 {
        let blocks = self.blocks.iter().filter(|it| !is_embedding(&it.kind));
        blocks.map(|it| it.weights * it.bits).sum::<f64>() / self.weights()
    }

    /// As many as `budget` buys, up to `most`.
    pub fn affordable(&self, budget: Budget, most: usize) -> usize {
        let bought = (budget.weight_reads / self.weights()) as usize;
        bought.max(budget.least).min(most)
    }

    /// The elements that one row has at the ends of the blocks, which the backward pass keeps.
    pub fn residuals(&self) -> f64 {
        self.residuals
    }

    /// The elements that one row adds to the caches.
    pub fn cache_entries(&self) -> usize {
        self.cache_entries as usize
    }

    /// The bytes of the embedding tables.
    pub(crate) fn table_bytes(&self) -> u64 {
        let tables = self.blocks.iter().filter(|it| is_embedding(&it.kind));
        tables.map(|it| (it.weights * it.bits / 8.0) as u64).sum()
    }

    /// Each block, when it is compiled for so many `methods`, and the head for so many `widths`.
    /// The compiler keeps every graph until the binary is written; `docs/performance.md` says what
    /// its memory is fitted to.
    pub(crate) fn parts(&self, methods: usize, widths: usize) -> Vec<Part> {
        const BYTES_PER_ATTENTION_HEAD: f64 = 8e5;
        const BYTES_PER_HEAD_OUTPUT: f64 = 400.0;
        let part = |block: &BlockSize| {
            let (graphs, graph_bytes) = match block.kind {
                BlockKind::Embedding { .. } | BlockKind::Dense => (methods, 0.0),
                BlockKind::Attention { heads } => {
                    (methods, BYTES_PER_ATTENTION_HEAD * heads as f64)
                }
                BlockKind::Head => (widths, BYTES_PER_HEAD_OUTPUT * self.head_width),
            };
            let bits = block.weights * block.bits;
            let memory = 3.0 * block.weights + graphs as f64 * (bits / 3.0 + graph_bytes);
            Part {
                bytes: (bits / 8.0) as u64,
                compiler_memory: memory as u64,
            }
        };
        self.blocks.iter().map(part).collect()
    }

    /// What the compiler takes for one method, without the embedding.
    pub(crate) fn one_method_memory(&self) -> u64 {
        let parts = self.blocks.iter().zip(self.parts(1, 1));
        let compiled = parts.filter(|(block, _)| !is_embedding(&block.kind));
        compiled.map(|(_, part)| part.compiler_memory).sum()
    }

    /// One copy of the weights in a program.
    pub fn program_bytes(&self) -> u64 {
        self.parts(1, 1).iter().map(|part| part.bytes).sum()
    }

    /// The weights as they are stored between the stages.
    pub(crate) fn stored_bytes(&self) -> u64 {
        (self.count(|_| true) * self.stored_weight_bytes) as u64
    }

    /// The head in floats, and the solver's guides.
    pub(crate) fn quantizer_disk_bytes(&self) -> u64 {
        (4.0 * self.head() + 1.5 * self.body()) as u64
    }

    /// The most memory that quantizing takes.
    pub(crate) fn quantizer_memory(&self, calibration_rows: usize) -> u64 {
        let body = self.blocks.iter().filter(|it| it.kind.is_body());
        let head = 2.3 * self.head() + 1024.0 * self.head_width;
        let block = 2.0 * largest(body.map(|it| it.weights)) + 3.0 * self.widest_weight.powi(2);
        let values = 3.5 * calibration_rows as f64 * self.widest_value;
        (2e8 + 4.0 * (head.max(block) + values)) as u64
    }

    fn body(&self) -> f64 {
        self.count(BlockKind::is_body)
    }

    fn head(&self) -> f64 {
        self.count(|kind| *kind == BlockKind::Head)
    }

    fn count(&self, is_counted: impl Fn(&BlockKind) -> bool) -> f64 {
        let counted = self.blocks.iter().filter(|it| is_counted(&it.kind));
        counted.map(|it| it.weights).sum()
    }
}

fn is_embedding(kind: &BlockKind) -> bool {
    matches!(kind, BlockKind::Embedding { .. })
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

pub(crate) fn elements(weight: &Weight) -> f64 {
    weight.ty.element_count() as f64
}

/// The bits of one element, with its share of the scales.
pub(crate) fn bits_of(weight: &Weight) -> f64 {
    match weight.ty.element {
        Element::Weight(format) => format.bits_per_weight(weight.matrix()[1]),
        Element::U8(_) => 8.0,
        Element::U16(_) | Element::F32 | Element::I32 => FP16_BITS,
    }
}
