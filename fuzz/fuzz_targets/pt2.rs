//! Fuzzes [`ptero_fuzz::pt2`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(pt2);
