//! The command line that `ptero-run` and `ptero` share.

pub mod supervisor;
