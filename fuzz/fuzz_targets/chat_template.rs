//! Fuzzes [`ptero_fuzz::chat_template`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(chat_template);
