//! The runner's toys, whose answers a test can work out by hand, under the names that the docs use.

#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/sighted.rs"]
mod sighted;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy.rs"]
pub mod toy;
#[allow(dead_code)]
#[path = "../../../runner-llama/tests/it/support/toy_encoder.rs"]
mod toy_encoder;

use ptero_tests::Sandbox;
use toy_encoder::{POSITIONS, ToyEncoder};

/// Writes `embedder.cpu.pte`, which counts letters, `reranker.cpu.pte`, `vlm.cpu.pte` and `photo.jpg`.
pub fn write(sandbox: &Sandbox) {
    let embedder = ToyEncoder::embedder().with(|it| it.default_dimensions = Some(POSITIONS));
    for (toy, name) in [(embedder, "embedder"), (ToyEncoder::reranker(), "reranker")] {
        let written = toy.write(&sandbox.path(""));
        std::fs::rename(written, sandbox.path(format!("{name}.cpu.pte"))).unwrap();
    }
    sandbox.write("vlm.cpu.pte", sighted::builder(512).to_vec().unwrap());
    sandbox.write("photo.jpg", sighted::picture(1).bytes());
}
