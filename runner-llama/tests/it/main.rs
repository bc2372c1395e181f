//! Tests of the library and of `ptero-run`.

mod allocation;
mod chat_command;
mod crashes;
mod decoder;
mod dependencies;
mod explain;
mod generation;
mod generation_flags;
mod model;
mod run_command;
mod sampler;
mod selftest;
mod serve;
mod serve_clients;
mod shared_data;
mod state;
mod support;
mod upstream_flags;
