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
//! [`ExportOptions::worker`] is set. The default feature `hub` adds downloads and with them TLS,
//! and `cli` adds the `ptero` binary.

mod calibration;
mod decoder;
mod divergence;
mod error;
mod eval;
mod export;
mod float_cache;
mod float_model;
mod language;
mod listener;
mod npy;
mod recipe;
mod report;
mod sampling;
mod scratch;
pub mod text;
mod window;

pub use calibration::{Calibration, CalibrationSummary};
pub use decoder::{Checkpoint, Layer};
pub use divergence::Evaluation;
pub use error::Error;
pub use eval::{EvalOptions, evaluate};
pub use export::{Backend, Effort, Export, ExportOptions, Goal, Mode, Quantized, serve_as_worker};
pub use float_model::FloatModel;
pub use listener::{Event, Listener};
pub use ptero_backend_qnn::Soc;
pub use ptero_checkpoint as checkpoint;
pub use ptero_datasets as datasets;
pub use ptero_hub as hub;
pub use recipe::Recipe;
pub use report::{LayerDifference, LayerReport, Report, SampleReport, ShardReport, SpeedEstimate};

/// A size for people, in decimal units.
fn size_text(bytes: u64) -> String {
    match bytes as f64 {
        size @ ..1e6 => format!("{:.0} kB", size / 1e3),
        size @ ..1e9 => format!("{:.0} MB", size / 1e6),
        size => format!("{:.1} GB", size / 1e9),
    }
}
