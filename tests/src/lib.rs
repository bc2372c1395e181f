//! What ptero's tests share: tiny models, a local hub, and a sandbox in which to run the binaries.
//!
//! ```
//! use ptero_tests::{Family, Sandbox, TinyModel};
//!
//! let (sandbox, model) = (Sandbox::new(), TinyModel::new(Family::Qwen3));
//! model.write_hugging_face(&sandbox.path("model"));
//! assert!(sandbox.path("model/model.safetensors").is_file());
//! // What any faithful export of it must answer.
//! assert_eq!(model.continuation(&[1, 2, 3], 8).len(), 8);
//! ```

mod binaries;
mod checks;
pub mod graphs;
mod hub;
pub mod inputs;
mod model;
mod real_twin;
mod sandbox;

pub use binaries::Binary;
pub use checks::{as_people_save, assert_fails, edit_json};
pub use hub::{Fault, LocalHub, Request};
pub use model::Hybrid;
pub use model::{
    Dtype, Family, Gemma4, TinyEncoder, TinyModel, TinyVision, Variant, Weight, Weights,
    write_safetensors, write_torch,
};
pub use real_twin::real_twin;
pub use sandbox::{Outcome, Run, Sandbox};
