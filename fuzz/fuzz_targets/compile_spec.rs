//! Fuzzes [`ptero_fuzz::compile_spec`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(compile_spec);
