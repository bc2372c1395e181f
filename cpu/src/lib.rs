//! The threads, instruction sets and float loops that ptero's CPU kernels share.
//!
//! ```
//! use ptero_cpu::pool::Grid;
//! use ptero_cpu::{Options, Processor};
//!
//! let processor = Processor::new(Options::default().with_threads(2))?;
//! let mut squares = [0; 8];
//! let pieces = Grid::flat(&mut squares, 0..8, 1);
//! processor.pool().crew().for_each(pieces, |mut piece| {
//!     piece.row(0)[0] = piece.columns.start.pow(2);
//! });
//! assert_eq!(squares[7], 49);
//! # Ok::<(), ptero_cpu::Error>(())
//! ```

mod aligned;
mod error;
pub mod float;
mod isa;
pub mod pool;
pub mod prefetch;
mod processor;
mod vector;

pub use aligned::Aligned;
pub use error::Error;
pub use isa::{Cpu, Isa};
pub use processor::{Options, Processor};
