//! The crate's tests, in one binary.

mod fit;
mod grammar;
mod reading;
mod round_trip;
mod support;
