//! Fuzzes [`ptero_fuzz::xnnpack_blob`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(xnnpack_blob);
