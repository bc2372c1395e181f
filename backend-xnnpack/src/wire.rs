//! The flatbuffer's accessors, generated from `schema/graph.fbs`.

#[allow(warnings, unsafe_code, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!("graph_generated.rs");
}

pub(crate) use generated::*;
