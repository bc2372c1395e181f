//! Fuzzes [`ptero_fuzz::qnn_blob`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(qnn_blob);
