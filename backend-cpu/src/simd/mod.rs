//! The inner loops, in one version for each instruction set.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod avx_vnni;
pub mod dot;
pub mod finish;
mod interleave;
mod isa;
pub mod lanes;
pub mod lattice;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "aarch64")]
mod neon_pairs;
pub mod nibble_row;
mod scalar;
pub mod softmax;
#[cfg(test)]
mod tests;

pub use interleave::Strided;
pub(crate) use isa::Cpu;
pub use isa::Isa;
pub use ptero_cpu::prefetch;
