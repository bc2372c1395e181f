//! What the pipeline asks of each kind of network.

use ptero_exir::Tensor;
use ptero_problem::{Text, option};
use ptero_quantizer::decoder::FirstToken;
use ptero_quantizer::{Monitor, Override};
use ptero_runner_llama::{Manifest, Probe};
use ptero_runtime::schema::ProgramBuilder;

use crate::error::Error;
use crate::log::{Log, Stage};
use crate::measure::{Measure, Tally};
use crate::network::{Method, Methods, Network, Sizes};
use crate::options::Options;
use crate::plan::Plan;
use crate::recipe::Quantization;
use crate::report::{CalibrationSummary, Report};
use crate::scratch::Scratch;
use crate::twin::Twin;
use crate::worker::Emulator;

/// A network with its samples and its measure. The first seven methods are all that a kind needs.
pub trait Kind: Sync {
    /// The float network, for one row. No weight is read yet.
    fn network(&self) -> Result<Network, Error>;

    /// The shapes in which a file holds it.
    fn methods(&self) -> Methods;

    /// How its results are compared.
    fn measure(&self) -> Measure;

    /// What it is calibrated on.
    fn samples(&self, context: Context) -> Result<Samples, Error>;

    /// Bytes that change whenever [`Self::samples`] does, for the cache's key.
    fn fingerprint(&self) -> Vec<u8>;

    /// Inputs for `float` that calibration has not seen, with their sizes. Each layer's error is
    /// measured on them.
    fn held_out_sample(&self, float: &Network) -> Result<(Sizes, Vec<Tensor>), Error>;

    /// Compares the twin with the float network, and plans the emulator's calls. With fp16 there
    /// is no twin. The pipeline applies the limits, and puts the figures into `report`.
    fn check<'a>(
        &'a self,
        context: Context,
        twin: Option<&Twin>,
        report: &mut Report,
    ) -> Result<Check<'a>, Error>;

    /// The first range of [`Self::check`] alone, for an export that aims at a KL.
    fn quick_check(&self, context: Context, twin: &Twin) -> Result<Tally, Error> {
        let check = self.check(context, Some(twin), &mut Report::default())?;
        let first = check.ranges.into_iter().next();
        Ok(first.map_or_else(|| Tally::new(self.measure()), |(_, tally)| tally))
    }

    /// Exceptions to `recipe` that the network needs. The recipe's own exceptions win over them.
    fn overrides(&self, _network: &Network, _recipe: &Quantization) -> Vec<Override> {
        Vec::new()
    }

    /// Runs the kind's own passes on the float network, before the general ones.
    fn tailor(
        &self,
        context: Context,
        network: Network,
        recipe: &Quantization,
        monitor: &mut dyn Monitor,
    ) -> Result<Tailored, Error> {
        let _ = (context, monitor);
        let overrides = self.overrides(&network, recipe);
        Ok(Tailored::new(network, overrides))
    }

    /// Where sequences start, if their first row may have massive activations.
    fn first_token(&self, _network: &Network) -> Option<FirstToken> {
        None
    }

    /// A small part of the network with inputs for it, which is compiled before the long work.
    fn trial(&self) -> Result<Option<(Network, Vec<Tensor>)>, Error> {
        Ok(None)
    }

    /// Whether nodes that the NPU does not take may run on the CPU, where they would be an error.
    fn may_use_cpu(&self) -> bool {
        false
    }

    /// What the export takes beyond what the weights say.
    fn needs(&self, _plan: &Plan) -> Needs {
        Needs::default()
    }

    /// The options that make one call smaller, for advice.
    fn size_options(&self) -> &'static [&'static str] {
        &[]
    }

    /// Adds the metadata methods that a runner needs to call `method` and the other shapes of it.
    fn add_metadata(&self, _method: &Network, _program: &mut ProgramBuilder) {}

    /// Adds what a finished file holds besides its methods, such as a tokenizer.
    fn describe(&self, _manifest: &mut Manifest, _program: &mut ProgramBuilder) {}

    /// The twin's answers for a file with `methods`, which a device must meet within `limit`.
    /// A network that keeps no state needs none: the pipeline stores a call from each [`Case`].
    fn probe(
        &self,
        _twin: &Twin,
        _methods: &[Method],
        _limit: f64,
    ) -> Result<Option<Probe>, Error> {
        Ok(None)
    }

    /// Adds to the report what the `traffic` of each of the NPU's methods suggests of its speed.
    fn estimate_speed(&self, _context: Context, _traffic: &[Traffic], _report: &mut Report) {}
}

/// The export that a [`Kind`] is part of.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// What the user chose.
    pub options: &'a Options,
    /// Those choices, fitted to this network and the chip.
    pub plan: &'a Plan,
    /// Tells the user what is going on.
    pub log: &'a Log<'a>,
    pub(crate) scratch: &'a Scratch,
    /// Keeps this network's files apart from those of the file's first network.
    pub(crate) file_prefix: &'a str,
}

impl Context<'_> {
    /// A folder for the network's own files, which is removed when the export ends.
    pub fn folder(&self, name: &str) -> Result<std::path::PathBuf, Error> {
        self.scratch.folder(&format!("{}{name}", self.file_prefix))
    }
}

/// What a network is calibrated on.
pub struct Samples {
    /// The float network in the shape of the batches.
    pub network: Network,
    /// The inputs of each call. Any first few should come from all over the data.
    pub batches: Vec<Vec<Tensor>>,
    /// How many of them are enough for the passes that need only rough statistics.
    pub for_statistics: usize,
    /// How many the backward pass takes, which holds much memory for each.
    pub for_gradients: usize,
    /// Where they came from.
    pub summary: CalibrationSummary,
}

/// A float network after the passes of its kind.
#[non_exhaustive]
pub struct Tailored {
    /// The network.
    pub network: Network,
    /// In place of [`Kind::overrides`].
    pub overrides: Vec<Override>,
    /// The nodes into which the head was cut. They bring the recipe's `head_bits` to the budget.
    pub head_pieces: Vec<String>,
    /// Whether the embedding table is stored with those.
    pub is_tied: bool,
}

impl Tailored {
    /// A network whose head is whole.
    pub fn new(network: Network, overrides: Vec<Override>) -> Self {
        Self {
            network,
            overrides,
            head_pieces: Vec::new(),
            is_tied: false,
        }
    }
}

/// Results that are compared one by one, such as the logits after each token.
pub type Rows = Vec<Vec<f32>>;

/// The result of [`Kind::check`].
pub struct Check<'a> {
    /// The twin against the float network, for each range of positions under its first. The limit
    /// applies to the worst. A network without positions has one range, from 0.
    pub ranges: Vec<(usize, Tally)>,
    /// At least one for each of the NPU's methods.
    pub cases: Vec<Case<'a>>,
}

/// Calls of one method on Qualcomm's emulator, with what they should give.
pub struct Case<'a> {
    /// The method's name.
    pub method: String,
    /// The position at which the calls start, in a network that keeps state.
    pub position: Option<usize>,
    /// The float network's results.
    pub float: Rows,
    /// The twin's, or none if there is no twin.
    pub twin: Rows,
    /// The right class for each row of logits, as far as it is known.
    pub labels: Vec<u32>,
    /// Makes the calls.
    pub calls: Box<dyn Calls + 'a>,
}

/// The calls of a [`Case`]. Each takes seconds on the emulator.
pub trait Calls: Sync {
    /// Gives the case's first rows, or all of them.
    fn run(&self, emulator: &Emulator) -> Result<Rows, Error>;

    /// Gives all rows, unless [`Self::run`] did. It is called when those rows seem to fail.
    fn run_all(&self, _emulator: &Emulator) -> Result<Option<Rows>, Error> {
        Ok(None)
    }

    /// The inputs of the first call, on which the layers of `method` are compared.
    fn first_inputs(&self, method: &Network) -> Result<Vec<Tensor>, Error>;

    /// For a network that keeps no state, the inputs of one of these calls, which the file stores
    /// for `selftest`. Anyone who has the file can read them.
    fn probe_inputs(&self, method: &Network) -> Result<Vec<Tensor>, Error> {
        self.first_inputs(method)
    }

    /// Adds what a person should see of the emulator's `rows`.
    fn report(&self, _rows: &Rows, _report: &mut Report) {}
}

/// What an export takes beyond what the weights say. Sizes are in bytes.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    /// What to call a network that is only a part of the model, such as `the image encoder`.
    pub part: Option<&'static str>,
    /// The rows that are calibrated on.
    pub calibration_rows: usize,
    /// The rows that the backward pass takes.
    pub gradient_rows: usize,
    /// The memory that the quality check holds.
    pub check_memory: u64,
    /// The disk space that it takes.
    pub check_disk: u64,
    /// The memory that the compiler and the emulator take for a call's values.
    pub compiler_memory: u64,
    /// What a file holds besides weights.
    pub file_bytes: f64,
    /// The seconds that the kind's own stages take for a billion weights.
    pub seconds: Vec<(Stage, f64)>,
}

/// The bytes that one call of a method reads and writes, as the compiler counts them.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    /// With every block.
    pub whole: u64,
    /// Without the shards that only the head's result needs.
    pub headless: u64,
}

/// "`a` or `b`" for the options that make a call smaller, if there are any.
pub(crate) fn size_options(kind: &dyn Kind) -> Option<Text> {
    let names = kind.size_options();
    (!names.is_empty()).then(|| Text::join(names.iter().map(|name| option(name)), " or "))
}
