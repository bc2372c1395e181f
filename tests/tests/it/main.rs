//! End-to-end tests, most of them through the `ptero` and `ptero-run` binaries.

mod assistant;
mod budget;
mod commands;
mod compat;
mod data;
mod deploy;
mod docs;
mod embedding_export;
mod export_cpu;
mod export_npu;
mod failures;
mod families;
mod field_cases;
mod fixed_state;
mod lengths;
mod operators;
mod own_files;
mod quality_check;
mod real_model;
mod released;
mod search;
mod speculation;
mod support;
mod tool_cases;
mod toys;
mod windows;
