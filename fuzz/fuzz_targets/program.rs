//! Fuzzes [`ptero_fuzz::program`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(program);
