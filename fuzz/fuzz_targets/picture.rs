//! Fuzzes [`ptero_fuzz::picture`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(picture);
