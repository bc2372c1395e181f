//! The backend from the outside: graphs go through `lower` and run under the runtime.

mod models;
mod operators;
mod sketch;
mod twin;
