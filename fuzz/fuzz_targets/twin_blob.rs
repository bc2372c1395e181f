//! Fuzzes [`ptero_fuzz::twin_blob`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(twin_blob);
