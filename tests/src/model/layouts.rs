//! The folders that Hugging Face and Meta publish.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::{Family, TinyModel, Weights, tokenizers, write_safetensors, write_torch};

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const NO_THINKING: &str = "{% if add_generation_prompt and enable_thinking is false %}\
                           <think>\n\n</think>\n\n{% endif %}";
const HEADERS: &str = "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}\
                       <|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}\
                       {% if add_generation_prompt %}<|start_header_id|>assistant\
                       <|end_header_id|>\n\n{% endif %}";

const META_NAMES: [(&str, &str); 15] = [
    ("model.", ""),
    ("embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attention"),
    ("q_proj", "wq"),
    ("k_proj", "wk"),
    ("v_proj", "wv"),
    ("o_proj", "wo"),
    (".q_norm", ".q_norm_fn"),
    (".k_norm", ".k_norm_fn"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.down_proj", "feed_forward.w2"),
    ("mlp.up_proj", "feed_forward.w3"),
];

impl TinyModel {
    /// Writes `config.json`, `model.safetensors`, the tokenizer and their companions.
    pub fn write_hugging_face(&self, folder: &Path) {
        let (bos, eos) = self.bos_and_eos();
        let template = match self.family {
            Family::Llama2 => None,
            Family::Llama32 => Some(HEADERS.into()),
            Family::Qwen3 => Some([CHATML, NO_THINKING].concat()),
            Family::Qwen25 | Family::SmolLm2 => Some(CHATML.into()),
        };
        let settings = json!({"bos_token": bos, "eos_token": eos, "chat_template": template});
        let generation = json!({"eos_token_id": [self.token_id(eos)]});
        write(folder, "config.json", format!("{:#}", self.config_json()));
        write(folder, "tokenizer_config.json", format!("{settings:#}"));
        write(folder, "generation_config.json", format!("{generation:#}"));
        match self.family {
            Family::Llama2 => write(folder, "tokenizer.model", tokenizers::sentencepiece()),
            family => write(
                folder,
                "tokenizer.json",
                tokenizers::json(family).to_string(),
            ),
        }
        write_safetensors(
            &folder.join("model.safetensors"),
            &self.weights(),
            self.dtype(),
        );
    }

    /// Writes `params.json`, `consolidated.00.pth` and the tokenizer: `tokenizer.model` for Llama,
    /// and `tokenizer.json` for the families that only ExecuTorch converts to this layout.
    pub fn write_meta(&self, folder: &Path) {
        write(folder, "params.json", format!("{:#}", self.params_json()));
        match self.family {
            Family::Llama2 => write(folder, "tokenizer.model", tokenizers::sentencepiece()),
            Family::Llama32 => write(folder, "tokenizer.model", tokenizers::tiktoken()),
            family => write(
                folder,
                "tokenizer.json",
                tokenizers::json(family).to_string(),
            ),
        }
        write_torch(
            &folder.join("consolidated.00.pth"),
            &self.meta_weights(),
            self.dtype(),
        );
    }

    /// `config.json`, as `transformers` 4 writes it.
    pub fn config_json(&self) -> Value {
        let (class, model_type) = match self.family {
            Family::Qwen3 => ("Qwen3ForCausalLM", "qwen3"),
            Family::Qwen25 => ("Qwen2ForCausalLM", "qwen2"),
            _ => ("LlamaForCausalLM", "llama"),
        };
        let (bos, eos) = self.bos_and_eos();
        let mut config = json!({
            "architectures": [class],
            "model_type": model_type,
            "hidden_size": self.dim,
            "intermediate_size": self.hidden_dim,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-5,
            "rope_theta": self.rope_theta,
            "rope_scaling": null,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": self.is_tied(),
            "vocab_size": self.vocab_size(),
            "bos_token_id": self.token_id(bos),
            "eos_token_id": self.token_id(eos),
        });
        match self.family {
            Family::Llama32 => {
                config["max_position_embeddings"] = 131_072.into();
                config["rope_scaling"] = json!({
                    "rope_type": "llama3",
                    "factor": 32.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 8192,
                });
            }
            Family::Qwen3 => config["head_dim"] = self.head_dim.into(),
            _ => {}
        }
        config
    }

    /// `params.json`, as Meta writes it for Llama and ExecuTorch for the others.
    pub fn params_json(&self) -> Value {
        let mut params = json!({
            "dim": self.dim, "n_layers": self.layers, "n_heads": self.heads, "norm_eps": 1e-5,
        });
        let rest = match self.family {
            Family::Llama2 => json!({"multiple_of": 32, "vocab_size": -1}),
            Family::Llama32 => json!({
                "n_kv_heads": self.kv_heads, "vocab_size": self.vocab_size(),
                "ffn_dim_multiplier": 1.5, "multiple_of": 32,
                "rope_theta": self.rope_theta, "use_scaled_rope": true,
            }),
            family => json!({
                "n_kv_heads": self.kv_heads, "vocab_size": self.vocab_size(),
                "hidden_dim": self.hidden_dim, "head_dim": self.head_dim,
                "rope_theta": self.rope_theta, "use_scaled_rope": false, "use_hf_rope": true,
                "attention_qkv_bias": family == Family::Qwen25,
                "use_qk_norm": family == Family::Qwen3,
                "qk_norm_before_rope": family == Family::Qwen3,
            }),
        };
        let fields = params.as_object_mut().unwrap();
        fields.extend(rest.as_object().unwrap().clone());
        params
    }

    /// The weights under Meta's names. Llama's queries and keys have RoPE's pairs side by side.
    pub fn meta_weights(&self) -> Weights {
        let mut weights = Weights::new();
        for (name, mut weight) in self.weights() {
            let is_llama = matches!(self.family, Family::Llama2 | Family::Llama32);
            if is_llama && (name.contains("q_proj") || name.contains("k_proj")) {
                let rows: Vec<_> = weight.values.chunks(self.dim).collect();
                let half = self.head_dim / 2;
                let pairs = (rows.chunks(self.head_dim))
                    .flat_map(|head| (0..half).flat_map(|it| [head[it], head[it + half]]));
                weight.values = pairs.flatten().copied().collect();
            }
            let rename = |name: String, (from, to): &(&str, &str)| name.replace(from, to);
            weights.insert(META_NAMES.iter().fold(name, rename), weight);
        }
        let table = weights["tok_embeddings.weight"].clone();
        weights.entry("output.weight".into()).or_insert(table);
        weights
    }

    fn bos_and_eos(&self) -> (&'static str, &'static str) {
        match self.family {
            Family::Llama2 => ("<s>", "</s>"),
            Family::Llama32 => ("<|begin_of_text|>", "<|eot_id|>"),
            Family::Qwen3 | Family::Qwen25 => ("<|endoftext|>", "<|im_end|>"),
            Family::SmolLm2 => ("<|im_start|>", "<|im_end|>"),
        }
    }
}

fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join(name), content).unwrap();
}
