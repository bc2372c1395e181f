//! Fuzzes [`ptero_fuzz::checkpoint`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(checkpoint);
