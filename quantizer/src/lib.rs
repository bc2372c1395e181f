//! Post-training quantization of tensor graphs: observers, rotations and weight solvers.

mod annotate;
mod attention;
mod calibrate;
mod compare;
mod config;
mod convert;
mod edit;
mod equalize;
mod error;
mod matrix;
mod observer;
mod prepare;
mod rotate;
mod rules;
mod sensitivity;
mod solver;
mod sweep;

pub use compare::error_by_part;
pub use config::{Config, Override, Solver};
pub use equalize::equalize;
pub use error::Error;
pub use observer::{HistogramObserver, MinMaxObserver, Observer};
pub use prepare::{Monitor, Prepared, prepare};
pub use rotate::rotate;
pub use rules::{GenericRules, OperandRule, Rules, Width};
pub use sensitivity::{Choice, choose_formats};

/// TEMPORARY
pub fn knob(name: &str, default: f32) -> f32 {
    std::env::var(name)
        .ok()
        .and_then(|v| v.parse().ok())
        .unwrap_or(default)
}
