//! Tiny models of the families whose maths departs from Llama's. Their weights are random.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{Dtype, Family, TinyModel, Weight, Weights, write_safetensors};

/// Short enough for a test's prompt to leave it.
const WINDOW: usize = 12;
/// The positions from which RoPE's scalings change.
const ORIGINAL_POSITIONS: usize = 256;

/// An architecture, with the keys that its makers publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    /// Four multipliers.
    Granite3,
    /// The same, with a fused MLP under other names.
    Granite4,
    /// A layer without RoPE.
    SmolLm3,
    /// A window in every layer.
    Mistral,
    /// A window in one layer.
    Ministral,
    /// YaRN, and queries that grow with the position.
    Ministral3,
    /// Fused projections, and a window.
    Phi3,
    /// Fused projections, and LongRoPE on part of each head.
    Phi4Mini,
    /// Output norms, GELU, soft caps and a window.
    Gemma2,
    /// Output norms, norms on queries and keys, and another RoPE where there is a window.
    Gemma3,
    /// Qwen3 as it is set up for long contexts: YaRN and a window. The exact GELU is ours.
    QwenYarn,
}

impl Variant {
    /// Every variant.
    pub const ALL: [Self; 11] = [
        Self::Granite3,
        Self::Granite4,
        Self::SmolLm3,
        Self::Mistral,
        Self::Ministral,
        Self::Ministral3,
        Self::Phi3,
        Self::Phi4Mini,
        Self::Gemma2,
        Self::Gemma3,
        Self::QwenYarn,
    ];

    /// The model that lends its sizes, its tokenizer and its random weights.
    fn base(self) -> TinyModel {
        match self {
            Self::Gemma3 | Self::QwenYarn => TinyModel::new(Family::Qwen3).random(),
            _ => TinyModel::new(Family::Llama32).random(),
        }
    }

    /// Writes the folder that Hugging Face would publish.
    pub fn write(self, folder: &Path) {
        self.base().write_hugging_face(folder);
        fs::write(folder.join("config.json"), self.config_json().to_string()).unwrap();
        write_safetensors(
            &folder.join("model.safetensors"),
            &self.weights(),
            Dtype::F32,
        );
    }

    /// `config.json`, as `transformers` 4 writes it.
    pub fn config_json(self) -> Value {
        let base = self.base();
        let granite = json!({
            "embedding_multiplier": 12, "attention_multiplier": 0.4,
            "residual_multiplier": 0.7, "logits_scaling": 4,
        });
        let gemma = json!({
            "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 10,
            "sliding_window": WINDOW,
        });
        let (model_type, class, parts) = match self {
            Self::Granite3 => ("granite", "Granite", vec![granite]),
            Self::Granite4 => {
                let dense = json!({
                    "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8,
                    "layer_types": ["attention", "attention"], "position_embedding_type": "rope",
                    "shared_intermediate_size": base.hidden_dim, "intermediate_size": 8,
                });
                ("granitemoehybrid", "GraniteMoeHybrid", vec![granite, dense])
            }
            Self::SmolLm3 => (
                "smollm3",
                "SmolLM3",
                vec![json!({"no_rope_layers": [1, 0]})],
            ),
            Self::Mistral => (
                "mistral",
                "Mistral",
                vec![json!({"sliding_window": WINDOW})],
            ),
            Self::Ministral => {
                let types = ["full_attention", "sliding_attention"];
                let keys = json!({"sliding_window": WINDOW, "layer_types": types});
                ("ministral", "Ministral", vec![keys])
            }
            Self::Ministral3 => {
                let yarn = json!({
                    "rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "beta_fast": 32.0,
                    "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 0.5,
                    "original_max_position_embeddings": ORIGINAL_POSITIONS,
                    "llama_4_scaling_beta": 0.1,
                });
                (
                    "ministral3",
                    "Ministral3",
                    vec![json!({"rope_parameters": yarn})],
                )
            }
            Self::Phi3 => ("phi3", "Phi3", vec![json!({"sliding_window": WINDOW})]),
            Self::Phi4Mini => {
                let keys = json!({
                    "partial_rotary_factor": 0.75, "sliding_window": 262_144,
                    "original_max_position_embeddings": ORIGINAL_POSITIONS,
                    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
                    "rope_scaling": {
                        "type": "longrope",
                        "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                        "long_factor": [1.0, 2.0, 4.0, 8.0, 12.0, 16.0],
                    },
                });
                ("phi3", "Phi3", vec![keys])
            }
            Self::Gemma2 => {
                // Low enough to bend a tiny model's values.
                let caps = json!({"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0});
                ("gemma2", "Gemma2", vec![gemma, caps])
            }
            Self::Gemma3 => {
                let keys = json!({
                    "sliding_window_pattern": 2, "rope_local_base_freq": 100.0,
                    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                });
                ("gemma3_text", "Gemma3", vec![gemma, keys])
            }
            Self::QwenYarn => {
                let keys = json!({
                    "use_sliding_window": true, "sliding_window": WINDOW, "max_window_layers": 1,
                    "hidden_act": "gelu",
                    "rope_scaling": {
                        "type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024,
                    },
                });
                ("qwen3", "Qwen3", vec![keys])
            }
        };
        let common = json!({
            "model_type": model_type, "architectures": [format!("{class}ForCausalLM")],
            "head_dim": base.head_dim, "pad_token_id": null,
            "max_position_embeddings": 4096, "rope_scaling": null,
        });
        let objects = [base.config_json(), common].into_iter().chain(parts);
        Value::Object(
            objects
                .flat_map(|it| it.as_object().unwrap().clone())
                .collect(),
        )
    }

    /// The weights under the names of `transformers`.
    pub fn weights(self) -> Weights {
        let (mut weights, other) = (self.base().weights(), self.base().seed(1).weights());
        for layer in 0..self.base().layers {
            let name = |module: &str| format!("model.layers.{layer}.{module}.weight");
            let mut fuse = |fused: &str, parts: &[&str]| {
                let parts: Vec<_> = parts
                    .iter()
                    .map(|it| weights.remove(&name(it)).unwrap())
                    .collect();
                let shape = vec![parts.iter().map(|it| it.shape[0]).sum(), parts[0].shape[1]];
                let values = parts.into_iter().flat_map(|it| it.values).collect();
                weights.insert(name(fused), Weight { shape, values });
            };
            match self {
                Self::Granite4 => {
                    fuse("shared_mlp.input_linear", &["mlp.gate_proj", "mlp.up_proj"]);
                    fuse("shared_mlp.output_linear", &["mlp.down_proj"]);
                }
                Self::Phi3 | Self::Phi4Mini => {
                    fuse("mlp.gate_up_proj", &["mlp.gate_proj", "mlp.up_proj"]);
                    fuse(
                        "self_attn.qkv_proj",
                        &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
                    );
                }
                Self::Gemma2 | Self::Gemma3 => {
                    for (new, like) in [
                        ("pre_feedforward", "input"),
                        ("post_feedforward", "post_attention"),
                    ] {
                        let [new, like] = [new, like].map(|it| name(&format!("{it}_layernorm")));
                        weights.insert(new, other[&like].clone());
                    }
                }
                _ => {}
            }
        }
        if matches!(self, Self::Gemma2 | Self::Gemma3) {
            let gains = weights.values_mut().filter(|it| it.shape.len() == 1);
            gains
                .flat_map(|it| &mut it.values)
                .for_each(|gain| *gain -= 1.0);
        }
        weights
    }
}
