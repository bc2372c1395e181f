//! Runs the XNNPACK delegates of ExecuTorch's language models, in Rust.
//!
//! It reads the graphs that ExecuTorch 0.5 to 1.6 write, and follows XNNPACK's arithmetic: a
//! quantized linear layer rounds each row of its input to 8 bits. Every instruction set and every
//! number of threads gives the same bits.
//!
//! ```no_run
//! use ptero_backend_xnnpack::{Options, XnnpackBackend};
//! use ptero_runtime::{Method, OwnedTensor, Program};
//!
//! let backend = XnnpackBackend::new(Options::default().with_threads(4))?;
//! let mut method = Method::load(&Program::open("llama.pte")?, "forward", &[&backend])?;
//! let tokens = OwnedTensor::new([1, 3], &[1_i64, 17, 230])?;
//! let position = OwnedTensor::new([1], &[0_i64])?;
//! let logits = method.run(&[tokens, position])?;
//! println!("{}", logits[0].info());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod backend;
mod blob;
mod describe;
mod error;
mod graph;
mod machine;
mod ops;
mod packed;
mod plan;
mod shape;
mod wire;

pub use backend::XnnpackBackend;
pub use describe::{Description, WeightFormat, describe};
pub use error::Error;
pub use ptero_cpu::{Isa, Options};

/// The id under which programs store this backend's delegates.
pub const BACKEND_ID: &str = "XnnpackBackend";
