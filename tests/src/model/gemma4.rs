//! Tiny Gemma 4 models of any shape. Their weights are random.

use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Dtype, Family, TinyModel, Weight, Weights, write_safetensors};

const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";

/// A Gemma 4 text decoder, whose weights follow from its configuration.
#[derive(Clone, Debug)]
pub struct Gemma4 {
    /// `config.json`, with the keys that Google publishes.
    pub config: Value,
}

impl Default for Gemma4 {
    /// E2B's traits in four layers, of which the last two read the caches of the first two.
    fn default() -> Self {
        let config = json!({
            "model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"],
            "vocab_size": tokenizer_model().vocab_size(), "max_position_embeddings": 4096,
            "vocab_size_per_layer_input": tokenizer_model().vocab_size(),
            "hidden_size": 64, "intermediate_size": 96, "hidden_size_per_layer_input": 32,
            "num_hidden_layers": 4, "layer_types": [SLIDING, FULL, SLIDING, FULL],
            "num_attention_heads": 4, "num_key_value_heads": 1,
            "head_dim": 16, "global_head_dim": 32, "sliding_window": 12,
            "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
            "attention_k_eq_v": false, "num_global_key_value_heads": null,
            "enable_moe_block": false, "num_experts": null, "use_bidirectional_attention": null,
            "final_logit_softcapping": 3.0, "tie_word_embeddings": true,
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 100.0},
                FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            },
        });
        Self { config }
    }
}

/// The model that lends its tokenizer.
fn tokenizer_model() -> TinyModel {
    TinyModel::new(Family::Qwen3)
}

impl Gemma4 {
    /// Shapes that differ from the default one, and between them have every setting.
    pub fn other_shapes() -> [Self; 3] {
        let like_e4b = json!({
            "num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_key_value_heads": 2, "use_double_wide_mlp": false, "hidden_size": 96,
            "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1000,
            "sliding_window": 33, "attention_bias": true,
        });
        let like_31b = json!({
            "num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": true, "num_key_value_heads": 4,
            "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision",
        });
        let unshared = json!({
            "num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL], "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 64, "global_head_dim": 16, "sliding_window": 2,
            "final_logit_softcapping": null, "tie_word_embeddings": false,
        });
        [like_e4b, like_31b, unshared].map(|changes| Self::default().with(&changes))
    }

    /// The same with these keys of its configuration.
    #[must_use]
    pub fn with(mut self, changes: &Value) -> Self {
        for (key, value) in changes.as_object().unwrap() {
            self.config[key] = value.clone();
        }
        self
    }

    /// Writes the folder that Hugging Face would publish.
    pub fn write(&self, folder: &Path) {
        tokenizer_model().write_hugging_face(folder);
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        let path = folder.join("model.safetensors");
        write_safetensors(&path, &self.weights(), Dtype::F32);
    }

    /// The weights under the names of `transformers`. As in Google's files, a layer that reads
    /// another's cache still has weights for keys and values.
    pub fn weights(&self) -> Weights {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let weight = |(name, shape): (String, Vec<usize>)| {
            let (mean, bound) = match shape[..] {
                [_, columns] => (0.0, 2.0 / (columns as f32).sqrt()),
                _ if name.ends_with("bias") => (0.0, 0.3),
                // Nothing else scales the scores.
                _ if name.contains("k_norm") => (0.3, 0.15),
                _ if name.ends_with("layer_scalar") => (0.6, 0.3),
                _ => (1.0, 0.5),
            };
            let count = shape.iter().product();
            let values = (0..count).map(|_| mean + random.random_range(-bound..bound));
            let values = values.collect();
            (name, Weight { shape, values })
        };
        self.shapes().into_iter().map(weight).collect()
    }

    fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap() as usize
    }

    fn shapes(&self) -> Vec<(String, Vec<usize>)> {
        let dim = self.size("hidden_size");
        let layers = self.size("num_hidden_layers");
        let width = self.size("hidden_size_per_layer_input");
        let table = vec![self.size("vocab_size"), dim];
        let mut modules = vec![
            ("model.embed_tokens", table.clone()),
            ("model.norm", vec![dim]),
        ];
        if self.config["tie_word_embeddings"] == false {
            modules.push(("lm_head", table));
        }
        if width > 0 {
            let rows = self.size("vocab_size_per_layer_input");
            modules.extend([
                ("model.embed_tokens_per_layer", vec![rows, layers * width]),
                (
                    "model.per_layer_model_projection",
                    vec![layers * width, dim],
                ),
                ("model.per_layer_projection_norm", vec![width]),
            ]);
        }
        let weights = modules.into_iter();
        let mut shapes = Vec::from_iter(weights.map(|(it, shape)| (format!("{it}.weight"), shape)));
        for layer in 0..layers {
            let prefix = format!("model.layers.{layer}");
            shapes.push((format!("{prefix}.layer_scalar"), vec![1]));
            for (module, shape) in self.layer_modules(layer) {
                let may_have_bias = module.starts_with("self_attn") && shape.len() == 2;
                if may_have_bias && self.config["attention_bias"] == true {
                    shapes.push((format!("{prefix}.{module}.bias"), vec![shape[0]]));
                }
                shapes.push((format!("{prefix}.{module}.weight"), shape));
            }
        }
        shapes
    }

    fn layer_modules(&self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let dim = self.size("hidden_size");
        let is_full = self.config["layer_types"][layer] == FULL;
        let is_shared = layer + self.size("num_kv_shared_layers") >= self.size("num_hidden_layers");
        let has_values = !is_full || self.config["attention_k_eq_v"] == false;
        let head_dim = self.size(if is_full {
            "global_head_dim"
        } else {
            "head_dim"
        });
        let kv_heads = match has_values {
            true => self.size("num_key_value_heads"),
            false => self.size("num_global_key_value_heads"),
        };
        let queries = self.size("num_attention_heads") * head_dim;
        let is_wide = is_shared && self.config["use_double_wide_mlp"] == true;
        let hidden = self.size("intermediate_size") * if is_wide { 2 } else { 1 };
        let mut modules = vec![
            ("input_layernorm", vec![dim]),
            ("self_attn.q_proj", vec![queries, dim]),
            ("self_attn.q_norm", vec![head_dim]),
            ("self_attn.k_proj", vec![kv_heads * head_dim, dim]),
            ("self_attn.k_norm", vec![head_dim]),
            ("self_attn.o_proj", vec![dim, queries]),
            ("post_attention_layernorm", vec![dim]),
            ("pre_feedforward_layernorm", vec![dim]),
            ("mlp.gate_proj", vec![hidden, dim]),
            ("mlp.up_proj", vec![hidden, dim]),
            ("mlp.down_proj", vec![dim, hidden]),
            ("post_feedforward_layernorm", vec![dim]),
        ];
        if has_values {
            modules.push(("self_attn.v_proj", vec![kv_heads * head_dim, dim]));
        }
        if let width @ 1.. = self.size("hidden_size_per_layer_input") {
            modules.extend([
                ("per_layer_input_gate", vec![width, dim]),
                ("per_layer_projection", vec![dim, width]),
                ("post_per_layer_input_norm", vec![dim]),
            ]);
        }
        modules
    }
}
