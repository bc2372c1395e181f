//! Fuzzes [`ptero_fuzz::tool_calls`].
#![cfg_attr(fuzzing, no_main)]

ptero_fuzz::main!(tool_calls);
