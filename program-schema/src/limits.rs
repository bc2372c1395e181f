//! What a file may claim. Each limit lies far above what real models need.

/// Dimensions of one tensor.
pub const MAX_RANK: usize = 16;

/// Bytes of one tensor.
pub const MAX_TENSOR_BYTES: u64 = 1 << 40;

/// Bytes of the flatbuffer that describes the program. Segments are not limited.
pub const MAX_FLATBUFFER_BYTES: u64 = i32::MAX as u64;

/// Tables in the flatbuffer: each value and each instruction takes two or three.
pub const MAX_TABLES: usize = 4_000_000;

/// How many times its own size a flatbuffer may describe, by referring to its parts repeatedly.
pub const MAX_EXPANSION: usize = 8;

/// Bytes that a program's lists and strings may take once decoded.
pub const MAX_DECODED_BYTES: usize = 512 << 20;
