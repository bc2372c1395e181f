//! Fuzzes [`ptero_fuzz::catalog`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(catalog);
