//! End-to-end tests, most of them through the `ptero` and `ptero-run` binaries.
