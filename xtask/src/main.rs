//! Set-up, tests, code generation, cross-compilation and benchmarks for ptero.

fn main() {}
