//! Fuzzes [`ptero_fuzz::tokenizer`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(tokenizer);
