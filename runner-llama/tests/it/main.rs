//! Tests of the library and of `ptero-run`.

mod allocation;
mod chat_command;
mod crashes;
mod decoder;
mod dependencies;
mod explain;
mod model;
mod run_command;
mod sampler;
mod shared_data;
mod support;
mod upstream_flags;
