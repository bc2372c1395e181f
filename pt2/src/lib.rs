//! Reads what `torch.export.save` writes into a float graph of [`ptero_exir`]. It needs no Python,
//! and runs no pickle.
//!
//! ```no_run
//! use ptero_pt2::{Archive, Options};
//!
//! let archive = Archive::open("model.pt2")?;
//! let imported = ptero_pt2::import(&archive, &Options::default())?;
//! println!("{}", imported.graph);
//! # Ok::<(), ptero_pt2::Error>(())
//! ```
//!
//! Each ATen operator is a row of a table, which spells it with exir's operators. Whatever depends
//! only on constants is computed here. Integers and booleans become whole real numbers, except for
//! inputs that pick the rows of a table. Weights stay in the archive until they are needed.

mod archive;
mod emit;
mod error;
mod import;
mod limits;
mod operators;
mod passes;

pub use archive::{Archive, Input, Kind, is_archive};
pub use error::{Error, Unsupported};
pub use import::{Imported, Options, import};
pub use operators::operator_names;
pub use passes::exact_encodings;
