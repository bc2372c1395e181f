//! The backend from the outside: graphs go through `lower` and run under the runtime.

mod composites;
mod errors;
mod memory;
mod models;
mod operators;
mod shortcuts;
mod sketch;
mod twin;
