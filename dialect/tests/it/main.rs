//! The crate's tests, in one binary.

mod fit;
mod reading;
mod round_trip;
mod support;
