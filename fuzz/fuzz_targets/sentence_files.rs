//! Fuzzes [`ptero_fuzz::sentence_files`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(sentence_files);
