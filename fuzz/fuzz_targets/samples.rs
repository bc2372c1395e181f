//! Fuzzes [`ptero_fuzz::samples`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(samples);
