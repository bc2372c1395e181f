mod adapters;
mod bad_files;
mod configs;
mod layouts;
mod prequantized;
mod shared_data;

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
