//! The text form of graphs.
//!
//! A [`Graph`] prints through [`Display`](std::fmt::Display), one node on each line with its
//! operands, options and type. Constants appear by name, so printing loads nothing. Numbers are
//! read back exactly.
//!
//! ```
//! use ptero_exir::text;
//!
//! let source = "\
//! graph forward {
//!   x = input : f32[2, 3]
//!   bias = constant values=[0.5, 1.0, 1.5] : f32[3]
//!   sum = add(x, bias) : f32[2, 3]
//!   y = transpose(sum) permutation=[1, 0] : f32[3, 2]
//!   return y
//! }
//! ";
//! let graphs = text::parse(source, &mut |name, _| unreachable!("{name} has its values"))?;
//! assert_eq!(text::print_with_values(&graphs[0], 16)?, source);
//! # Ok::<(), ptero_exir::Error>(())
//! ```

mod operator;
mod parse;
mod print;
mod tokens;

pub(crate) use parse::{parse_type, parse_with_files};
pub(crate) use print::{ConstantText, print_with};

use crate::{Constant, Error, Graph, TensorType};

/// The longest text that [`parse`] accepts.
pub const MAX_TEXT_BYTES: usize = 64 << 20;
/// The longest line that [`parse`] accepts.
pub const MAX_LINE_BYTES: usize = 1 << 20;

/// Gives the constant of this name and type.
pub type Resolver<'a> = dyn FnMut(&str, &TensorType) -> Result<Constant, Error> + 'a;

/// Reads every graph in `text`. `resolve` is asked for each constant that has no values there.
///
/// # Errors
/// [`Error::Parse`], with the line.
pub fn parse(text: &str, resolve: &mut Resolver) -> Result<Vec<Graph>, Error> {
    parse_with_files(text, &mut |name, ty, _| resolve(name, ty))
}

/// Prints a graph with the values of each constant of up to `max_elements` elements, which are
/// loaded for that. Quantized weights always appear by name.
pub fn print_with_values(graph: &Graph, max_elements: u64) -> Result<String, Error> {
    print_with(graph, &mut |_, constant| {
        ConstantText::values_if_small(constant, max_elements)
    })
}
