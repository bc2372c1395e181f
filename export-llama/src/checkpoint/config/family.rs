//! What sets each family apart, as `transformers` defines it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::ModelConfig;
use crate::checkpoint::Error;
use crate::checkpoint::json::JsonObject;

/// A line of models that share an architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Family {
    /// Llama 2 and 3.x, and models of their architecture such as SmolLM2.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Qwen3.
    Qwen3,
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One `model_type` of `config.json`.
pub(super) struct Architecture {
    pub family: Family,
    pub model_type: &'static str,
    pub class: &'static str,
    /// The values of keys that the file leaves out, where they are not Llama's. A JSON object.
    pub defaults: &'static str,
    /// Changes what the common keys gave into the family's own maths.
    pub adjust: fn(&JsonObject, &mut ModelConfig) -> Result<(), Error>,
}

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture {
        family: Family::Llama,
        model_type: "llama",
        class: "LlamaForCausalLM",
        defaults: "{}",
        adjust: llama,
    },
    Architecture {
        family: Family::Qwen2,
        model_type: "qwen2",
        class: "Qwen2ForCausalLM",
        defaults: "{}",
        adjust: qwen2,
    },
    Architecture {
        family: Family::Qwen3,
        model_type: "qwen3",
        class: "Qwen3ForCausalLM",
        defaults: r#"{"head_dim": 128}"#,
        adjust: qwen3,
    },
];

fn llama(json: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.biases.mlp = json.flag("mlp_bias")?;
    Ok(())
}

fn qwen2(_: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    (model.biases.qkv, model.biases.attention_output) = (true, false);
    Ok(())
}

fn qwen3(_: &JsonObject, model: &mut ModelConfig) -> Result<(), Error> {
    model.qk_norm = true;
    Ok(())
}
