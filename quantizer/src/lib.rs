//! Post-training quantization of tensor graphs: observers, rotations and weight solvers.
//!
//! The flow is PT2E's. [`prepare()`] annotates a float graph by a backend's [`Rules`] and attaches
//! [`Observer`]s, [`Prepared::calibrate`] runs samples through it and solves the weights, and
//! [`Prepared::convert`] gives the quantized graph.
//!
//! ```
//! use ptero_exir::{Builder, Constant, Element, Tensor, WeightFormat, execute};
//! use ptero_quantizer::{Config, GenericRules, Width, prepare};
//!
//! let weight = Tensor::from_f32([2, 2], vec![0.3, -0.7, 0.9, 0.1])?;
//! let mut builder = Builder::new("forward");
//! let x = builder.input("x", Element::F32, &[1, 2])?;
//! let y = builder.linear("y", x, Constant::new(weight))?;
//! let float = builder.finish(&[y])?;
//!
//! let config = Config::new(Width::U16, WeightFormat::PerChannel { bits: 8 });
//! let mut prepared = prepare(&float, &GenericRules, &config)?;
//! prepared.calibrate(&[vec![Tensor::from_f32([1, 2], vec![1.0, 2.0])?]], &mut ())?;
//! let quantized = prepared.convert()?;
//!
//! let codes = Tensor::from_real(quantized[quantized.inputs()[0]].ty.clone(), vec![1.0, 2.0])?;
//! let y = execute(&quantized, vec![codes])?.remove(0).into_real();
//! assert!((y[0] + 1.1).abs() < 0.01 && (y[1] - 1.1).abs() < 0.01);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For 4-bit weights, first [`rotate()`] and [`equalize()`] the float graph, which keeps its
//! function. Then let a [`Sensitivity`] spend a budget of bytes, by the caller's [`Measure`] of each
//! output. [`decoder`] has the passes that only suit a language model. [`error_by_part`] shows where
//! a quantized graph loses most.

mod annotate;
mod attention;
mod calibrate;
mod coarse_sums;
mod compare;
mod config;
mod convert;
pub mod decoder;
mod equalize;
mod error;
mod matrix;
mod observer;
mod prepare;
mod rotate;
mod rules;
mod sensitivity;
mod solver;
mod statistics;
mod sweep;
mod tied;
mod uses;
mod watchers;

pub use coarse_sums::UNBIASED_SUFFIX;
pub use compare::error_by_part;
pub use config::{Config, Override, Solver};
pub use equalize::equalize;
pub use error::Error;
pub use observer::{HistogramObserver, MinMaxObserver, Observer};
pub use prepare::{Monitor, Prepared, prepare};
pub use rotate::rotate;
pub use rules::{GenericRules, OperandRule, Rules, Width};
pub use sensitivity::{Choice, Measure, Sensitivity};
