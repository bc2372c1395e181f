use std::path::Path;

use ptero_export_llama::checkpoint::{Error, ModelSource, SourceOptions};
use ptero_export_llama::hub::Hub;
use ptero_export_llama::{Checkpoint, FloatModel};
pub use ptero_tests::{assert_fails, edit_json as edit};

pub fn quiet(_: &str, _: u64, _: u64) {}

/// Options that reach no hub.
pub fn offline() -> SourceOptions {
    let mut options = SourceOptions::default();
    options.hub = Hub::from_variables(|name| match name {
        "HF_HUB_OFFLINE" => Some("1".into()),
        "HOME" => Some(env!("CARGO_TARGET_TMPDIR").into()),
        _ => None,
    });
    options
}

pub fn resolve(model: &Path) -> Result<ModelSource, Error> {
    ModelSource::resolve(model, &offline(), &quiet)
}

pub fn open(model: &Path) -> Result<Checkpoint, Error> {
    Checkpoint::open(&resolve(model)?, &quiet)
}

/// Every weight, in an order that is the same for all layouts.
pub fn try_values(model: &Checkpoint) -> Result<Vec<Vec<f32>>, ptero_exir::Error> {
    let graph = FloatModel::new(model).graph().unwrap();
    let constants = graph.nodes().filter_map(|(_, node)| node.constant());
    constants.map(|it| it.load_real()).collect()
}

pub fn values(model: &Path) -> Vec<Vec<f32>> {
    try_values(&open(model).unwrap()).unwrap()
}
