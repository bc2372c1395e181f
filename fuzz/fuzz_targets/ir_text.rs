//! Fuzzes [`ptero_fuzz::ir_text`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(ir_text);
