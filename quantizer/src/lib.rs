//! Post-training quantization of tensor graphs: observers, rotations and weight solvers.
