//! Fuzzes [`ptero_fuzz::data_file`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(data_file);
