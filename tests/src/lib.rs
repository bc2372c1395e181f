//! End-to-end tests that cross ptero's crates, and what they need to find their inputs.
