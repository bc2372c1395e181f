//! Lowers a decoder for the NPU, shard by shard.

use ptero_backend_qnn::export::{Compiled, Options, link};
use ptero_backend_qnn::{BACKEND_ID, Sdk, SdkVersion, Soc};
use ptero_exir::{Graph, NodeId, Partitioner, Support};
use ptero_runtime::schema::ProgramBuilder;

use super::journal::Journal;
use super::options::Lengths;
use super::size::Size;
use super::worker::Worker;
use super::{ExportOptions, shards};
use crate::decoder::names;
use crate::scratch::Scratch;
use crate::{Error, size_text};

/// The compiler's settings for one export.
pub(super) struct Npu {
    pub options: Options,
    pub worker: Worker,
    pub sdk_version: Option<SdkVersion>,
    /// The nodes after which a shard ends.
    pub cuts: Vec<String>,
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
            return Err(Error::Mismatch(format!(
                "{soc} has no fp16; quantize the model with a recipe such as 16a4w or 16a8w"
            )));
        }
        let mut options = Options::new(soc);
        options.share_weights &= !export.emulator && lengths.prefill.is_some();
        if let Some(level) = export.optimization_level {
            options.optimization_level = level;
        }
        let methods = lengths.methods().len() as u64;
        let copies = if options.share_weights { 1 } else { methods };
        let parts = size.parts();
        let boundaries = names::residuals(parts.len() / 2 - 1);
        let cuts = shards::choose_cuts(&parts, copies, soc, export.shards)?;
        let total = size.program_bytes() * copies;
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
            sdk_version: sdk.version(),
            worker: Worker {
                command: export.worker.clone(),
                sdk: sdk.root().to_owned(),
                verbose: export.verbose,
            },
            cuts: cuts.iter().map(|&part| boundaries[part].clone()).collect(),
        })
    }

    pub fn shard_count(&self) -> usize {
        self.cuts.len() + 1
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
        let cuts: Vec<&str> = self.cuts.iter().map(String::as_str).collect();
        let partitioned = ptero_exir::partition(methods, &[&TakesAll], &cuts)?;
        let count = partitioned.shards().len();
        let (mut shards, mut peak_memory) = (Vec::new(), None);
        for (index, shard) in partitioned.shards().iter().enumerate() {
            let (number, options) = (index + 1, self.options);
            let doing = format!("compiling shard {number} of {count} for {}", options.soc);
            let folder = scratch.folder(&format!("{label}{index}"))?;
            let (compiled, memory) =
                self.worker
                    .compile(&doing, &shard.graphs, options, &folder)?;
            shards.push(compiled);
            peak_memory = peak_memory.max(memory);
            progress(number as f64 / count as f64);
        }
        Ok(Lowered {
            program: ptero_exir::emit(&partitioned, link(&shards)?)?,
            shards,
            peak_memory,
        })
    }
}

pub(super) fn warn_of_large_shards(lowered: &Lowered, journal: &Journal) {
    let largest = lowered.shards.iter().map(|shard| shard.blob_bytes).max();
    if let Some(largest) = largest.filter(|&bytes| bytes > Soc::RISKY_MAPPING_BYTES) {
        journal.warn(format!(
            "the largest shard has {}, and some devices fail to map more than {} at once; if it \
             does not load, export again with more shards",
            size_text(largest),
            size_text(Soc::RISKY_MAPPING_BYTES)
        ));
    }
}
