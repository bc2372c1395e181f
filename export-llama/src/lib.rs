//! Exports language models to ExecuTorch programs for Qualcomm's NPU.
//!
//! An [`Export`] takes a checkpoint to a `.pte`, its twin for the CPU, and a [`Report`]:
//!
//! ```no_run
//! use ptero_export_llama::{Export, ExportOptions, Soc};
//!
//! let mut options = ExportOptions::for_npu(Soc::named("SM8650")?);
//! options.output = Some("model.pte".into());
//! let report = Export::plan("HuggingFaceTB/SmolLM2-135M-Instruct", options, &|_| {})?.run()?;
//! println!("KL {:.3}: {}", report.kl, report.sample);
//! # Ok::<(), ptero_export_llama::Error>(())
//! ```
//!
//! A [`Recipe`] says how many bits each part gets, and follows the chip:
//!
//! ```
//! use ptero_export_llama::{Recipe, Soc};
//!
//! let (recipe, changes) = Recipe::default().fitted_to(Soc::named("SA8295")?);
//! assert!(!recipe.to_toml().contains("lpbq") && changes[0].contains("no LPBQ"));
//! # Ok::<(), ptero_export_llama::Error>(())
//! ```
//!
//! [`evaluate`] measures a file on any text. Qualcomm's library runs in the calling process unless
//! [`Options::worker`] is set. The default feature `hub` adds downloads and with them TLS,
//! and `cli` adds the `ptero` binary.

mod calibration;
mod check;
mod decoder;
mod error;
mod eval;
mod events;
mod export;
mod float;
mod kind;
mod language;
mod lengths;
mod model;
mod options;
mod pictures;
mod sampling;
pub mod text;

pub use calibration::Calibration;
pub use decoder::Checkpoint;
pub use error::Error;
pub use eval::{EvalOptions, evaluate};
pub use export::{Export, open_encoder, serve_as_worker};
pub use float::FloatModel;
pub use options::ExportOptions;
pub use ptero_checkpoint as checkpoint;
pub use ptero_datasets as datasets;
pub use ptero_encoder as encoder;
pub use ptero_hub as hub;
pub use ptero_pipeline::{
    Backend, CalibrationSummary, Effort, EncoderReport, Evaluation, Event, Goal, LayerDifference,
    LayerReport, Listener, Mode, Options, Quantized, Recipe, Report, SampleReport, ShardReport,
    Soc, SpeedEstimate,
};
