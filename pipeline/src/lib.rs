//! Takes float networks to a program for Qualcomm's NPU, to its twin for the CPU, and to a report
//! of what they lost.
//!
//! A [`Network`] is a graph with the role of each input and output, and its blocks. Each [`Kind`]
//! of network supplies its samples and its [`Measure`], and the stages know nothing else of it.
//! [`Feedforward`] is the kind for any network that keeps no state:
//!
//! ```
//! use ptero_exir::{Builder, Constant, Element, Tensor};
//! use ptero_pipeline::{Feedforward, Network, Options, Recipe, export};
//!
//! let weight = Tensor::from_f32([2, 2], vec![0.3, -0.7, 0.9, 0.1])?;
//! let mut g = Builder::new("forward");
//! let x = g.input("x", Element::F32, &[1, 2])?;
//! let y = g.linear("y", x, Constant::new(weight))?;
//! let network = Network::new("mixer", g.finish(&[y])?);
//!
//! let sample = |n: u8| Ok(vec![Tensor::from_f32([1, 2], vec![f32::from(n).sin(), 1.0])?]);
//! let samples = (0..40).map(sample).collect::<Result<_, ptero_exir::Error>>()?;
//! let mixer = Feedforward::new(network, samples)?;
//!
//! # let folder = tempfile::tempdir()?;
//! let mut options = Options::for_cpu();
//! options.recipe = Recipe::named("16a8w")?;
//! options.output = Some(folder.path().join("mixer.pte"));
//! options.cache = None;
//! let report = export("mixer", &[&mixer], options, &|_| {})?;
//! assert!(report.cosine > Some(0.999));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`export`] runs every stage. A [`Pipeline`] has them one by one.

mod cache;
mod calls;
mod choices;
mod error;
mod event;
mod feedforward;
mod figures;
mod kind;
mod log;
mod machine;
pub mod mask;
mod measure;
mod needs;
mod network;
mod npu;
pub mod npy;
mod options;
mod outputs;
mod pipeline;
mod plan;
mod probe;
mod quality;
mod quantize;
mod recipe;
mod report;
mod round_once;
mod scratch;
mod shards;
mod size;
mod twin;
mod whole_caches;
mod worker;
mod write;

pub use cache::Quantized;
pub use choices::{Backend, Effort, Goal, Mode, TwinFile};
pub use error::Error;
pub use event::{Event, Listener, size_text};
pub use feedforward::Feedforward;
pub use kind::{Calls, Case, Check, Context, Kind, Needs, Rows, Samples, Tailored, Traffic};
pub use log::{Log, Stage};
pub use measure::{Evaluation, Measure, Tally, relative_probability};
pub use network::{
    Block, BlockKind, Calibrated, Dim, Layout, Method, Methods, Network, Part, Sizes,
};
pub use options::Options;
pub use outputs::{Origin, for_all_chips};
pub use pipeline::{Pipeline, export};
pub use plan::Plan;
pub use ptero_backend_qnn::Soc;
pub use ptero_runner_llama::Role;
pub use recipe::{Quantization, Recipe};
pub use report::{
    Argument, CalibrationSummary, CpuNode, EncoderReport, LayerDifference, LayerReport, Report,
    SampleReport, ShardReport, SpeedEstimate,
};
pub use size::{Budget, Size};
pub use twin::Twin;
pub use worker::{Emulation, Emulator, serve_as_worker};
