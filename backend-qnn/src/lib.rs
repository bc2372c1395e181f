//! Compiles and runs graphs on Qualcomm's Hexagon NPU (the HTP) through QNN.
//!
//! - [`QnnBackend`] runs a program's QNN delegates: on the NPU, or on x86 on Qualcomm's emulator.
//! - [`describe`] says what a delegate needs, and [`Soc`] what a chip offers. Neither needs the SDK.
//! - [`Sdk`] finds Qualcomm's libraries, and with the feature `install` downloads them.
//! - With the feature `export`, the module `export` compiles exir graphs.
//!
//! Qualcomm's library is loaded into the calling process, and a damaged binary can crash it. An
//! application that must survive that calls this crate in a child process; see [`diagnostics`].
//!
//! ```
//! use ptero_backend_qnn::{Arch, Soc};
//!
//! let phone = Soc::named("sm8650-ac")?;
//! assert_eq!(phone.arch, Arch::V75);
//! assert!(Soc::named("SM8550")?.runs_on(&phone).is_ok());
//! assert!(Soc::named("SM8750")?.runs_on(&phone).is_err());
//! # Ok::<(), ptero_backend_qnn::Error>(())
//! ```
//!
//! Running a method needs the libraries:
//!
//! ```no_run
//! use ptero_backend_qnn::QnnBackend;
//! use ptero_runtime::{Method, OwnedTensor, Program};
//!
//! let program = Program::open("model.pte")?;
//! let mut method = Method::load(&program, "forward", &[&QnnBackend::new()])?;
//! let outputs = method.run(&[OwnedTensor::new([1, 4], &[0.5_f32; 4])?])?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api;
mod blob;
mod delegate;
mod describe;
pub mod diagnostics;
mod error;
#[cfg(feature = "export")]
pub mod export;
mod host;
mod sdk;
mod soc;
mod spec;
mod sys;

pub use api::Performance;
pub use blob::Wrapper;
pub use delegate::{QnnBackend, recovery};
pub use describe::{Description, describe};
pub use error::{CallError, Error, Result};
pub use host::Obstacle;
#[cfg(feature = "install")]
pub use sdk::Wheel;
pub use sdk::{DeviceOs, Sdk, SdkVersion, cache_dir};
pub use soc::{Arch, Mismatch, Soc};
pub use spec::{SPEC_KEY, Spec, SpecLayout};

/// The id under which programs store their QNN delegates.
pub const BACKEND_ID: &str = "QnnBackend";
