//! Tests of the checkpoint reader.

mod adapters;
mod configs;
mod hub;
mod layouts;
mod shared_data;
mod support;

use ptero_tests::{Family, TinyModel};
use tempfile::TempDir;

fn tiny(family: Family) -> TinyModel {
    TinyModel::new(family).layers(1).random()
}

fn hugging_face(family: Family) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    tiny(family).write_hugging_face(folder.path());
    folder
}

fn meta(family: Family) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    tiny(family).write_meta(folder.path());
    folder
}
