//! The quantizer through its public interface.

mod flow;
mod models;
mod observers;
mod passes;
mod solvers;
