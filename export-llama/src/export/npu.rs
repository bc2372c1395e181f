//! Lowers a decoder for the NPU, shard by shard.

use std::path::Path;

use ptero_backend_qnn::export::{Compiled, Options, link};
use ptero_backend_qnn::{BACKEND_ID, Sdk, SdkVersion, Soc};
use ptero_exir::{Graph, HostLookUp, NodeId, Partitioner, Preprocess, Support};
use ptero_problem::{option, problem, text};
use ptero_runtime::schema::ProgramBuilder;

use super::ExportOptions;
use super::journal::Journal;
use super::lengths::Lengths;
use super::shards::{Count, Part, Shards};
use super::size::{Size, available_memory};
use super::worker::Worker;
use crate::decoder::names;
use crate::scratch::Scratch;
use crate::{Error, size_text};

/// The compiler's settings for one export.
pub(super) struct Npu {
    pub options: Options,
    pub worker: Worker,
    pub sdk_version: Option<SdkVersion>,
    pub shards: Shards,
    count: Count,
    /// How often a context holds its weights.
    copies: u64,
    /// Whether the runtime looks tokens up itself, so that the table takes no room on the DSP.
    looks_up_on_host: bool,
    /// Whether the emulator runs while the compiler does. Each takes one core.
    pub checks_meanwhile: bool,
}

/// A program for the NPU, and what the compiler said of its shards.
pub(super) struct Lowered {
    pub program: ProgramBuilder,
    pub shards: Vec<Compiled>,
    /// The most memory that one compilation took, if it had a process of its own.
    pub peak_memory: Option<u64>,
}

/// Cuts with no library loaded. Each shard is validated where it is compiled.
struct TakesAll;

impl Partitioner for TakesAll {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, _: &Graph, _: NodeId) -> Result<Support, ptero_exir::Error> {
        Ok(Support::Yes)
    }
}

/// What the compiler may take for a shard, so that an export fits in a laptop's memory.
const USUAL_MEMORY_BYTES: u64 = 4_000_000_000;
/// With fewer methods, each has so many layers on the emulator that it needs the memory to itself.
const LEAST_METHODS_TO_CHECK_MEANWHILE: u64 = 5;

fn parts_on_npu(size: &Size, lengths: Lengths, count: Count, looks_up_on_host: bool) -> Vec<Part> {
    let methods = lengths.methods().len();
    let head_graphs = match count {
        Count::Fewest { .. } => lengths.widths(),
        Count::Exactly(_) => methods,
    };
    let mut parts = size.parts(methods, head_graphs);
    if looks_up_on_host {
        parts[0] = Part::default();
    }
    parts
}

impl Npu {
    /// Checks the model's size against the chip, and finds or installs the SDK.
    pub fn plan(
        soc: Soc,
        export: &ExportOptions,
        size: &Size,
        lengths: Lengths,
        journal: &Journal,
    ) -> Result<Self, Error> {
        if export.recipe.quantize().is_none() && !soc.supports_fp16() {
            return Err(Error::Mismatch(problem!(
                "{soc} has no fp16";
                "quantize the model with a recipe such as 16a4w or 16a8w"
            )));
        }
        let mut options = Options::new(soc);
        options.share_weights &= !export.emulator && lengths.methods().len() > 1;
        if let Some(level) = export.optimization_level {
            options.optimization_level = level;
        }
        let methods = lengths.methods().len() as u64;
        let copies = if options.share_weights { 1 } else { methods };
        if !options.share_weights && lengths.contexts().len() > 1 {
            journal.warn(text!(
                "the methods of this file cannot share their weights, so it holds them {copies} \
                 times; give ",
                option("context"),
                " one length to make it smaller"
            ));
        }
        // A table of floats would take twice the room outside the NPU's binary.
        let looks_up_on_host = export.recipe.quantize().is_some();
        let spare = available_memory().map_or(u64::MAX, |free| free / 4 * 3);
        let fewest = Count::Fewest {
            most_memory: spare.min(USUAL_MEMORY_BYTES),
            head_apart: lengths.prefill.is_some(),
        };
        let count = export.shards.map_or(fewest, Count::Exactly);
        let parts = parts_on_npu(size, lengths, count, looks_up_on_host);
        let shards = Shards::cut(&parts, copies, soc, count)?;
        let total = parts.iter().map(|part| part.bytes).sum::<u64>() * copies;
        if total > Soc::MAX_SESSION_BYTES {
            journal.warn(format!(
                "the weights take about {}, and one process can map about {} on the NPU, so the file \
                 may not load on a device; a recipe with fewer bits makes it smaller",
                size_text(total),
                size_text(Soc::MAX_SESSION_BYTES)
            ));
        }

        let sdk = Sdk::find_or_install(export.qnn_sdk.as_deref(), export.accept_qnn_license)?;
        if let Some(old) = sdk.version().filter(|&it| it < SdkVersion::OLDEST_TESTED) {
            journal.warn(format!(
                "the SDK is {old}, and the oldest that ptero was tested with is {}; the trial compile \
                 will show whether it takes this recipe",
                SdkVersion::OLDEST_TESTED
            ));
        }
        Ok(Self {
            options,
            looks_up_on_host,
            shards,
            count,
            copies,
            checks_meanwhile: options.share_weights
                && methods >= LEAST_METHODS_TO_CHECK_MEANWHILE
                && export.worker.is_some()
                && rayon::current_num_threads() > 1
                && available_memory().is_none_or(|free| free > 2 * USUAL_MEMORY_BYTES),
            sdk_version: sdk.version(),
            worker: Worker {
                command: export.worker.clone(),
                sdk: sdk.root().to_owned(),
                verbose: export.verbose,
            },
        })
    }

    /// Cuts the shards anew, for a `size` that knows the chosen formats.
    pub fn cut_again(&mut self, size: &Size, lengths: Lengths) -> Result<(), Error> {
        let parts = parts_on_npu(size, lengths, self.count, self.looks_up_on_host);
        self.shards = Shards::cut(&parts, self.copies, self.options.soc, self.count)?;
        Ok(())
    }

    /// Compiles `methods` into folders of `scratch` that start with `label`. The program refers to
    /// the files there.
    pub fn lower(
        &self,
        methods: &[Graph],
        label: &str,
        scratch: &Scratch,
        progress: impl Fn(f64),
    ) -> Result<Lowered, Error> {
        let host = HostLookUp::of(names::LOOK_UP);
        let partitioners: [&dyn Partitioner; 2] = [&host, &TakesAll];
        let partitioners = &partitioners[usize::from(!self.looks_up_on_host)..];
        let partitioned = ptero_exir::partition(methods, partitioners, &self.shards.cuts())?;
        // The look-up is a decoder's first step.
        let (on_host, on_npu) = partitioned.shards().split_at(self.looks_up_on_host.into());
        let mut parts = Vec::new();
        for shard in on_host {
            let folder = scratch.folder(&format!("{label}-table"))?;
            parts.push(host.preprocess(&shard.graphs, &folder)?);
        }
        let (count, mut shards, mut peak_memory) = (on_npu.len(), Vec::new(), None);
        for (index, shard) in on_npu.iter().enumerate() {
            let (number, soc) = (index + 1, self.options.soc);
            let doing = format!("compiling shard {number} of {count} for {soc}");
            let folder = scratch.folder(&format!("{label}{index}"))?;
            let (compiled, memory) = self.compile_each_shape(&doing, &shard.graphs, &folder)?;
            shards.push(compiled);
            peak_memory = peak_memory.max(memory);
            progress(number as f64 / count as f64);
        }
        parts.extend(link(&shards)?);
        Ok(Lowered {
            program: ptero_exir::emit(&partitioned, parts)?,
            shards,
            peak_memory,
        })
    }

    /// Methods that differ only in their context have the same head, so they share its graph. The
    /// first of them has it, and ExecuTorch's methods come first.
    fn compile_each_shape(
        &self,
        doing: &str,
        graphs: &[Graph],
        folder: &Path,
    ) -> Result<(Compiled, Option<u64>), Error> {
        let mut distinct: Vec<Graph> = Vec::new();
        let mut index_of = |graph: &Graph| {
            let known = distinct.iter().position(|it| have_one_shape(it, graph));
            known.unwrap_or_else(|| {
                distinct.push(graph.clone());
                distinct.len() - 1
            })
        };
        let indices: Vec<usize> = graphs.iter().map(&mut index_of).collect();
        let (mut compiled, memory) = self
            .worker
            .compile(doing, &distinct, self.options, folder)?;
        let method = |(graph, index): (&Graph, usize)| {
            let mut method = compiled.methods[index].clone();
            let owner = std::mem::replace(&mut method.name, graph.name().into());
            method.same_as = Some(owner).filter(|owner| owner != graph.name());
            method
        };
        compiled.methods = graphs.iter().zip(indices).map(method).collect();
        Ok((compiled, memory))
    }
}

/// For the same shard of two methods, which have the same weights and operators.
fn have_one_shape(a: &Graph, b: &Graph) -> bool {
    let [a, b] = [a, b].map(|graph| graph.nodes().map(|(_, node)| (&node.name, &node.ty)));
    a.eq(b)
}

pub(super) fn warn_of_large_shards(lowered: &Lowered, journal: &Journal) {
    let largest = lowered.shards.iter().map(|shard| shard.blob_bytes).max();
    if let Some(largest) = largest.filter(|&bytes| bytes > Soc::RISKY_MAPPING_BYTES) {
        journal.warn(text![
            "the largest shard has ",
            size_text(largest),
            ", and some devices fail to map more than ",
            size_text(Soc::RISKY_MAPPING_BYTES),
            " at once; if it does not load, export again with more shards (",
            option("shards"),
            ")"
        ]);
    }
}
