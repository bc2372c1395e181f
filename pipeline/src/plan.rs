//! All that is settled about a network before a weight is read.

use ptero_backend_qnn::{Sdk, SdkVersion, Soc};
use ptero_problem::problem;
use ptero_quantizer::{GenericRules, Rules};

use crate::error::Error;
use crate::event::size_text;
use crate::log::Log;
use crate::machine::available_memory;
use crate::network::{BlockKind, Method, Methods, Network, working_bytes};
use crate::options::Options;
use crate::recipe::Recipe;
use crate::shards::{Count, Part, Shards};
use crate::size::Size;
use crate::worker::Worker;

/// What the compiler may take for a shard, so that an export fits in a laptop's memory.
const USUAL_MEMORY_BYTES: u64 = 3_500_000_000;
/// With fewer methods, each has so many layers on the emulator that it needs the memory to itself.
const LEAST_METHODS_TO_CHECK_MEANWHILE: usize = 5;

/// The user's options, fitted to one network and the chip.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The export's options, with this network's own recipe and goal.
    pub(crate) options: Options,
    pub(crate) recipe: Recipe,
    pub(crate) recipe_changes: Vec<String>,
    pub(crate) methods: Methods,
    pub(crate) size: Size,
    soc: Option<Soc>,
    /// `None` for the CPU alone.
    pub(crate) npu: Option<Npu>,
}

/// The compiler's settings for one network.
#[derive(Clone, Debug)]
pub(crate) struct Npu {
    pub options: ptero_backend_qnn::export::Options,
    pub worker: Worker,
    pub shards: Shards,
    /// The gathers that the runtime does itself, so that their tables take no room on the DSP.
    pub host_gathers: Vec<String>,
    /// Whether the emulator runs while the compiler does. Each takes one core.
    pub checks_meanwhile: bool,
    sdk_version: Option<SdkVersion>,
    count: Count,
    /// How often a context holds its weights.
    copies: u64,
}

impl Plan {
    /// `outline` is the network for one row. Its weights are not read, and may be stand-ins.
    pub(crate) fn new(
        outline: &Network,
        methods: Methods,
        options: &Options,
        log: &Log,
    ) -> Result<Self, Error> {
        if methods.npu.is_empty() || methods.twin.is_empty() || methods.checked.is_empty() {
            let name = outline.name();
            return Err(Error::Mismatch(problem!(
                "the network `{name}` has no method"
            )));
        }
        let (mut recipe, mut recipe_changes) = match options.soc {
            Some(soc) => options.recipe.fitted_to(soc),
            None => (options.recipe.clone(), Vec::new()),
        };
        let size = Size::of(outline, &recipe);
        let plan_npu = |soc| Npu::plan(soc, outline, &methods.npu, &size, options, log);
        let npu = options.npu().map(plan_npu).transpose()?;
        if let Some(old) = npu.as_ref().and_then(|npu| npu.sdk_version)
            && !old.supports_lpbq()
            && recipe.drop_blocks()
        {
            recipe_changes.push(format!(
                "SDK {old} has no LPBQ, so 4-bit weights have one scale a channel"
            ));
        }
        recipe_changes.iter().for_each(|it| log.note(it));
        Ok(Self {
            options: options.clone(),
            recipe,
            recipe_changes,
            methods,
            size,
            soc: options.soc,
            npu,
        })
    }

    /// The recipe, without what the chip lacks.
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// The network's size.
    pub fn size(&self) -> &Size {
        &self.size
    }

    /// The chip, if the network is compiled for one.
    pub fn npu(&self) -> Option<Soc> {
        self.npu.as_ref().map(|npu| npu.options.soc)
    }

    /// How often the NPU's file holds the weights: once if its methods share them.
    pub fn copies(&self) -> u64 {
        self.npu.as_ref().map_or(1, |npu| npu.copies)
    }

    /// Fits the shards to the bits that each block of `quantized` has got.
    pub(crate) fn take_formats(&mut self, quantized: &Network) -> Result<(), Error> {
        self.size.take_formats(quantized);
        if let Some(npu) = &mut self.npu {
            let on_host = !npu.host_gathers.is_empty();
            let parts = parts_on_npu(&self.size, &self.methods.npu, npu.count, on_host);
            npu.shards = Shards::cut(quantized, &parts, npu.copies, npu.options.soc, npu.count)?;
        }
        Ok(())
    }

    pub(crate) fn rules(&self) -> Box<dyn Rules> {
        match self.soc {
            Some(soc) => Box::new(ptero_backend_qnn::export::rules(soc)),
            None => Box::new(TwinRules),
        }
    }
}

/// The rules without a chip. The twin still rounds as one does.
struct TwinRules;

impl Rules for TwinRules {
    fn has_coarse_sums(&self) -> bool {
        true
    }

    fn takes_whole(&self, composite: ptero_exir::Composite) -> bool {
        GenericRules.takes_whole(composite)
    }
}

impl Npu {
    /// Checks the network's size against the chip, and finds or installs the SDK.
    fn plan(
        soc: Soc,
        outline: &Network,
        methods: &[Method],
        size: &Size,
        export: &Options,
        log: &Log,
    ) -> Result<Self, Error> {
        let is_quantized = export.recipe.quantization().is_some();
        if !is_quantized && !soc.supports_fp16() {
            return Err(Error::Mismatch(problem!(
                "{soc} has no fp16";
                "quantize the model with a recipe such as 16a4w or 16a8w"
            )));
        }
        let mut options = ptero_backend_qnn::export::Options::new(soc);
        options.share_weights &= !export.emulator && methods.len() > 1;
        if let Some(level) = export.optimization_level {
            options.optimization_level = level;
        }
        let copies = match options.share_weights {
            true => 1,
            false => methods.len() as u64,
        };
        let mut host_gathers = outline.outside_gathers().to_vec();
        // A table of floats takes twice the room outside the NPU's binary.
        if let Some(BlockKind::Embedding { gather }) = outline.blocks().first().map(|it| &it.kind)
            && (is_quantized || !host_gathers.is_empty())
        {
            host_gathers.push(gather.clone());
        }
        let has_head = matches!(outline.blocks(), [_, .., last] if last.kind == BlockKind::Head);
        let spare = available_memory().map_or(u64::MAX, |free| free / 4 * 3);
        let fewest = Count::Fewest {
            most_memory: spare.min(USUAL_MEMORY_BYTES),
            head_apart: has_head && methods.iter().any(|it| it.rows > 1),
        };
        let count = export.shards.map_or(fewest, Count::Exactly);
        let parts = parts_on_npu(size, methods, count, !host_gathers.is_empty());
        let shards = Shards::cut(outline, &parts, copies, soc, count)?;
        let weight_bytes = parts.iter().map(|part| part.bytes).sum::<u64>() * copies;
        // The outline's values are floats, and on the NPU they have at most 16 bits.
        let buffer_bytes = working_bytes(&outline.shaped_as(methods)?) / 2;
        if weight_bytes + buffer_bytes > Soc::MAX_SESSION_BYTES {
            log.warn(format!(
                "the weights take about {} and the cache, inputs and outputs {}, and one process can \
                 map about {} on the NPU, so the file may not load on a device; a recipe with fewer \
                 bits or a shorter context makes it smaller",
                size_text(weight_bytes),
                size_text(buffer_bytes),
                size_text(Soc::MAX_SESSION_BYTES)
            ));
        }

        let sdk = Sdk::find_or_install(export.qnn_sdk.as_deref(), export.accept_qnn_license)?;
        if let Some(old) = sdk.version().filter(|&it| it < SdkVersion::OLDEST_TESTED) {
            log.warn(format!(
                "the SDK is {old}, and the oldest that ptero was tested with is {}; the trial compile \
                 will show whether it takes this recipe",
                SdkVersion::OLDEST_TESTED
            ));
        }
        Ok(Self {
            options,
            worker: Worker {
                command: export.worker.clone(),
                sdk: sdk.root().to_owned(),
                verbose: export.verbose,
            },
            shards,
            host_gathers,
            checks_meanwhile: options.share_weights
                && methods.len() >= LEAST_METHODS_TO_CHECK_MEANWHILE
                && export.worker.is_some()
                && rayon::current_num_threads() > 1
                && available_memory().is_none_or(|free| free > 2 * USUAL_MEMORY_BYTES),
            sdk_version: sdk.version(),
            count,
            copies,
        })
    }
}

fn parts_on_npu(size: &Size, methods: &[Method], count: Count, gathers_on_host: bool) -> Vec<Part> {
    let widths = std::collections::HashSet::<usize>::from_iter(methods.iter().map(|it| it.rows));
    let head_graphs = match count {
        Count::Fewest { .. } => widths.len(),
        Count::Exactly(_) => methods.len(),
    };
    let mut parts = size.parts(methods.len(), head_graphs);
    if gathers_on_host {
        parts[0] = Part::default();
    }
    parts
}
