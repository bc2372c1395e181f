//! Post-training quantization of tensor graphs: observers, rotations and weight solvers.

mod rules;

pub use rules::{GenericRules, OperandRule, Rules, Width};
