//! Integer SIMD kernels that run quantized graphs with the same result on every CPU.
//!
//! This is ptero's *twin*: it runs the graph that goes to the NPU, with the same weights, the same
//! encodings and a rounding after every operator, fast enough to chat with and to evaluate.
//!
//! - [`CpuBackend`] runs a program's delegates under [`ptero_runtime`].
//! - With the feature `export`, `CpuTarget` makes those delegates from graphs of `ptero-exir`.
//!   Its page has an example of the whole way.
//!
//! ```
//! use ptero_backend_cpu::{CpuBackend, Isa, Options};
//! use ptero_runtime::{Method, Program};
//!
//! let backend = CpuBackend::new(Options::default().with_threads(2))?;
//! assert_eq!((backend.isa(), backend.threads()), (Isa::best(), 2));
//!
//! if let Ok(program) = Program::open("model.cpu.pte") {
//!     let method = Method::load(&program, "kv_forward", &[&backend])?;
//!     println!("{:?}", method.meta());
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod code;
mod error;
#[cfg(feature = "export")]
mod export;
mod machine;
mod net;
mod ops;
mod plan;
mod simd;
mod weights;

use ptero_cpu::{Aligned, pool};

pub use backend::CpuBackend;
pub use error::Error;
#[cfg(feature = "export")]
pub use export::CpuTarget;
pub use ptero_cpu::{Isa, Options};

/// The id under which programs store this backend's delegates.
pub const BACKEND_ID: &str = "PteroCpuBackend";
