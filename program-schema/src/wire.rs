//! The flatbuffer's accessors, generated from `schema/program.fbs`, and the numbers in its fields.

#[allow(
    unsafe_code,
    unused,
    non_snake_case,
    mismatched_lifetime_syntaxes,
    unsafe_op_in_unsafe_fn
)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    include!("program_generated.rs");
}

pub(crate) use generated::*;

pub(crate) type Tables<'a, T> = flatbuffers::Vector<'a, flatbuffers::ForwardsUOffset<T>>;

pub(crate) const BLOB_INLINE: i8 = 0;
pub(crate) const BLOB_IN_SEGMENT: i8 = 1;
pub(crate) const TENSOR_EXTERNAL: i8 = 1;
