//! The shapes of LFM2 and Qwen3.5 with random weights, whole or in part.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::export::Exporter;
use super::random_model::{self, Checkpoint};
use super::rows::print;
use super::traffic::{count_only, moved};

/// The smallest that the donor's tokenizer allows, so that the head hides little of a count.
const SMALL_VOCAB: usize = 49_152;

const LFM2_HEAD_DIM: usize = 64;
const LFM2_KV_HEADS: usize = 8;
const LFM2_TAPS: usize = 3;
const LFM2_ATTENTION: [usize; 6] = [2, 5, 8, 10, 12, 14];

const QWEN_HEADS: usize = 8;
const QWEN_HEAD_DIM: usize = 256;
const QWEN_KV_HEADS: usize = 2;
const QWEN_PERIOD: usize = 4;
const DELTA_HEADS: usize = 16;
const DELTA_HEAD_DIM: usize = 128;
const DELTA_TAPS: usize = 4;

pub struct Shape {
    name: &'static str,
    is_qwen: bool,
    dim: usize,
    hidden_dim: usize,
    layers: usize,
    vocab: usize,
}

pub const LFM2_350M: Shape = Shape {
    name: "random-LFM2-350M",
    is_qwen: false,
    dim: 1024,
    hidden_dim: 4608,
    layers: 16,
    vocab: 65_536,
};

pub const QWEN3_5_800M: Shape = Shape {
    name: "random-Qwen3.5-0.8B",
    is_qwen: true,
    dim: 1024,
    hidden_dim: 3584,
    layers: 24,
    vocab: 248_320,
};

const TWO_PERIODS: [Shape; 2] = [
    Shape {
        name: "random-LFM2.5-1.2B-two-periods",
        is_qwen: false,
        dim: 2048,
        hidden_dim: 8192,
        layers: 6,
        vocab: SMALL_VOCAB,
    },
    Shape {
        name: "random-Qwen3.5-2B-two-periods",
        is_qwen: true,
        dim: 2048,
        hidden_dim: 6144,
        layers: 2 * QWEN_PERIOD,
        vocab: SMALL_VOCAB,
    },
];

/// A prefill call of 128 tokens against a decode call, for SM8750 at 4,096.
pub fn traffic(exporter: &Exporter) -> Result<()> {
    for shape in TWO_PERIODS {
        let report = count_only(exporter, &shape.folder()?, "SM8750", 4096)?;
        let decode = ("decode", moved(&report, "kv_forward")?);
        let what = format!("{}, SM8750, context 4096: prefill", shape.name);
        let prefill = moved(&report, "prefill_forward")?;
        print(&what, "MB", prefill, Some(decode));
    }
    Ok(())
}

type Tensors = Vec<(&'static str, Vec<usize>)>;

impl Shape {
    pub fn folder(&self) -> Result<PathBuf> {
        random_model::write(&Checkpoint {
            name: self.name,
            config: self.config(),
            vocab: self.vocab,
            tensors: self.tensors(),
            // Qwen3.5 stores most norms less one. Its heads get a slow decay.
            gain: match self.is_qwen {
                true => |name| match name {
                    _ if name.ends_with("linear_attn.norm.weight") => 1.0,
                    _ if name.ends_with("A_log") => -4.0,
                    _ => 0.0,
                },
                false => |_| 1.0,
            },
        })
    }

    fn attends(&self, layer: usize) -> bool {
        match self.is_qwen {
            true => (layer + 1).is_multiple_of(QWEN_PERIOD),
            false => LFM2_ATTENTION.contains(&layer),
        }
    }

    fn config(&self) -> Value {
        let layer_types = |other| {
            let kind = |layer| match self.attends(layer) {
                true => "full_attention",
                false => other,
            };
            Vec::from_iter((0..self.layers).map(kind))
        };
        let mut config = match self.is_qwen {
            true => json!({
                "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"],
                "layer_types": layer_types("linear_attention"), "rms_norm_eps": 1e-6,
                "num_attention_heads": QWEN_HEADS, "num_key_value_heads": QWEN_KV_HEADS,
                "head_dim": QWEN_HEAD_DIM, "linear_conv_kernel_dim": DELTA_TAPS,
                "linear_num_key_heads": DELTA_HEADS, "linear_key_head_dim": DELTA_HEAD_DIM,
                "linear_num_value_heads": DELTA_HEADS, "linear_value_head_dim": DELTA_HEAD_DIM,
                "full_attention_interval": QWEN_PERIOD,
                "rope_parameters": {
                    "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                    "mrope_section": [11, 11, 10], "mrope_interleaved": true,
                },
            }),
            false => json!({
                "model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"],
                "layer_types": layer_types("conv"), "norm_eps": 1e-5, "rope_theta": 1e6,
                "num_attention_heads": self.dim / LFM2_HEAD_DIM,
                "num_key_value_heads": LFM2_KV_HEADS, "conv_L_cache": LFM2_TAPS,
                "block_ff_dim": self.hidden_dim, "block_auto_adjust_ff_dim": false,
                "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256,
            }),
        };
        config["hidden_size"] = self.dim.into();
        config["intermediate_size"] = self.hidden_dim.into();
        config["num_hidden_layers"] = self.layers.into();
        config["vocab_size"] = self.vocab.into();
        config["tie_word_embeddings"] = true.into();
        config["max_position_embeddings"] = 128_000.into();
        config
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let last_norm = match self.is_qwen {
            true => "model.norm.weight",
            false => "model.embedding_norm.weight",
        };
        let table = vec![self.vocab, self.dim];
        let mut tensors = vec![
            ("model.embed_tokens.weight".into(), table),
            (last_norm.into(), vec![self.dim]),
        ];
        for layer in 0..self.layers {
            let own = match self.is_qwen {
                true => self.qwen_layer(self.attends(layer)),
                false => self.lfm2_layer(self.attends(layer)),
            };
            let in_layer = |(name, shape)| (format!("model.layers.{layer}.{name}"), shape);
            tensors.extend(own.into_iter().map(in_layer));
        }
        tensors
    }

    fn lfm2_layer(&self, attends: bool) -> Tensors {
        let dim = self.dim;
        let keys = LFM2_KV_HEADS * LFM2_HEAD_DIM;
        let mut tensors = match attends {
            true => vec![
                ("self_attn.q_proj.weight", vec![dim, dim]),
                ("self_attn.k_proj.weight", vec![keys, dim]),
                ("self_attn.v_proj.weight", vec![keys, dim]),
                ("self_attn.out_proj.weight", vec![dim, dim]),
                ("self_attn.q_layernorm.weight", vec![LFM2_HEAD_DIM]),
                ("self_attn.k_layernorm.weight", vec![LFM2_HEAD_DIM]),
            ],
            false => vec![
                ("conv.in_proj.weight", vec![3 * dim, dim]),
                ("conv.conv.weight", vec![dim, 1, LFM2_TAPS]),
                ("conv.out_proj.weight", vec![dim, dim]),
            ],
        };
        tensors.extend([
            ("operator_norm.weight", vec![dim]),
            ("ffn_norm.weight", vec![dim]),
            ("feed_forward.w1.weight", vec![self.hidden_dim, dim]),
            ("feed_forward.w3.weight", vec![self.hidden_dim, dim]),
            ("feed_forward.w2.weight", vec![dim, self.hidden_dim]),
        ]);
        tensors
    }

    fn qwen_layer(&self, attends: bool) -> Tensors {
        let dim = self.dim;
        let queries = QWEN_HEADS * QWEN_HEAD_DIM;
        let keys = QWEN_KV_HEADS * QWEN_HEAD_DIM;
        let values = DELTA_HEADS * DELTA_HEAD_DIM;
        let mut tensors = match attends {
            true => vec![
                ("self_attn.q_proj.weight", vec![2 * queries, dim]),
                ("self_attn.k_proj.weight", vec![keys, dim]),
                ("self_attn.v_proj.weight", vec![keys, dim]),
                ("self_attn.o_proj.weight", vec![dim, queries]),
                ("self_attn.q_norm.weight", vec![QWEN_HEAD_DIM]),
                ("self_attn.k_norm.weight", vec![QWEN_HEAD_DIM]),
            ],
            false => vec![
                ("linear_attn.in_proj_qkv.weight", vec![3 * values, dim]),
                ("linear_attn.in_proj_z.weight", vec![values, dim]),
                ("linear_attn.in_proj_a.weight", vec![DELTA_HEADS, dim]),
                ("linear_attn.in_proj_b.weight", vec![DELTA_HEADS, dim]),
                ("linear_attn.conv1d.weight", vec![3 * values, 1, DELTA_TAPS]),
                ("linear_attn.A_log", vec![DELTA_HEADS]),
                ("linear_attn.dt_bias", vec![DELTA_HEADS]),
                ("linear_attn.norm.weight", vec![DELTA_HEAD_DIM]),
                ("linear_attn.out_proj.weight", vec![dim, values]),
            ],
        };
        tensors.extend([
            ("input_layernorm.weight", vec![dim]),
            ("post_attention_layernorm.weight", vec![dim]),
            ("mlp.gate_proj.weight", vec![self.hidden_dim, dim]),
            ("mlp.up_proj.weight", vec![self.hidden_dim, dim]),
            ("mlp.down_proj.weight", vec![dim, self.hidden_dim]),
        ]);
        tensors
    }
}
