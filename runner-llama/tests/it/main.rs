//! Tests of the library and of `ptero-run`.

mod allocation;
mod call;
mod chat_command;
mod conversations;
mod crashes;
mod decoder;
mod defaults;
mod dependencies;
mod explain;
mod files;
mod generation;
mod generation_flags;
mod model;
mod request;
mod run_command;
mod sampler;
mod schemas;
mod selftest;
mod serve;
mod serve_clients;
mod shared_data;
mod state;
mod state_kinds;
mod support;
mod upstream_flags;
mod xnnpack_exports;
