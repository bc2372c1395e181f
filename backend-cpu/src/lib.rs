//! Integer SIMD kernels that run quantized graphs with the same result on every CPU.
