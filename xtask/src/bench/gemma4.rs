//! Gemma 4 E2B's shape with random weights, whole or in part.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::export::Exporter;
use super::random_model::{self, Checkpoint};
use super::rows::print;
use super::traffic::{count_only, moved};

const DIM: usize = 1536;
const HIDDEN_DIM: usize = 6144;
const HEADS: usize = 8;
const PER_LAYER_DIM: usize = 256;
/// The last of so many layers sees the whole context.
const PERIOD: usize = 5;

pub struct Shape {
    name: &'static str,
    layers: usize,
    /// The last layers, which read the caches of earlier ones.
    shared: usize,
    vocab: usize,
}

pub const E2B: Shape = Shape {
    name: "random-gemma-4-E2B",
    layers: 35,
    shared: 20,
    vocab: 262_144,
};

/// One period that writes caches and one that reads them, with a smaller head.
const TWO_PERIODS: Shape = Shape {
    name: "random-gemma-4-E2B-two-periods",
    layers: 2 * PERIOD,
    shared: PERIOD,
    vocab: 49_152,
};

/// A prefill call of 128 tokens against a decode call, for SM8750 at 4,096.
pub fn traffic(exporter: &Exporter) -> Result<()> {
    let report = count_only(exporter, &TWO_PERIODS.folder()?, "SM8750", 4096)?;
    let [prefill, decode] = ["prefill_forward", "kv_forward"].map(|it| moved(&report, it));
    let prefill = prefill?;
    let what = "Two periods of Gemma 4 E2B, SM8750, context 4096: prefill";
    print(what, "MB", prefill, Some(("decode", decode?)));
    let skipped = super::number(&report, "/head_bytes/prefill_forward")? / 1e6;
    let what = "The same, when no logits are wanted";
    print(
        what,
        "MB",
        prefill - skipped,
        Some(("with logits", prefill)),
    );
    Ok(())
}

impl Shape {
    pub fn folder(&self) -> Result<PathBuf> {
        let kind = |layer| match is_full(layer) {
            true => "full_attention",
            false => "sliding_attention",
        };
        let config = json!({
            "model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"],
            "hidden_size": DIM, "intermediate_size": HIDDEN_DIM, "use_double_wide_mlp": true,
            "num_hidden_layers": self.layers, "num_kv_shared_layers": self.shared,
            "layer_types": Vec::from_iter((0..self.layers).map(kind)), "sliding_window": 512,
            "num_attention_heads": HEADS, "num_key_value_heads": 1,
            "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": PER_LAYER_DIM,
            "vocab_size": self.vocab, "vocab_size_per_layer_input": self.vocab,
            "final_logit_softcapping": 30.0, "max_position_embeddings": 131_072,
        });
        random_model::write(&Checkpoint {
            name: self.name,
            config,
            vocab: self.vocab,
            tensors: self.tensors(),
            // Nothing else scales the scores.
            gain: |name| if name.contains("k_norm") { 0.0625 } else { 1.0 },
        })
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let all = self.layers * PER_LAYER_DIM;
        let outer = [
            ("embed_tokens", vec![self.vocab, DIM]),
            ("embed_tokens_per_layer", vec![self.vocab, all]),
            ("per_layer_model_projection", vec![all, DIM]),
            ("per_layer_projection_norm", vec![PER_LAYER_DIM]),
            ("norm", vec![DIM]),
        ];
        let mut tensors = Vec::from(outer.map(|(it, shape)| (format!("model.{it}.weight"), shape)));
        for layer in 0..self.layers {
            let modules = self.layer_modules(layer).into_iter();
            let name = |module| format!("model.layers.{layer}.{module}.weight");
            tensors.extend(modules.map(|(module, shape)| (name(module), shape)));
            tensors.push((format!("model.layers.{layer}.layer_scalar"), vec![1]));
        }
        tensors
    }

    fn layer_modules(&self, layer: usize) -> Vec<(&'static str, Vec<usize>)> {
        let head_dim = if is_full(layer) { 512 } else { 256 };
        let is_shared = layer + self.shared >= self.layers;
        let hidden = HIDDEN_DIM * if is_shared { 2 } else { 1 };
        let norms = [
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
            "post_per_layer_input_norm",
        ];
        let mut modules = Vec::from(norms.map(|it| (it, vec![DIM])));
        modules.extend([
            ("self_attn.q_proj", vec![HEADS * head_dim, DIM]),
            ("self_attn.q_norm", vec![head_dim]),
            ("self_attn.o_proj", vec![DIM, HEADS * head_dim]),
            ("mlp.gate_proj", vec![hidden, DIM]),
            ("mlp.up_proj", vec![hidden, DIM]),
            ("mlp.down_proj", vec![DIM, hidden]),
            ("per_layer_input_gate", vec![PER_LAYER_DIM, DIM]),
            ("per_layer_projection", vec![DIM, PER_LAYER_DIM]),
        ]);
        if !is_shared {
            modules.extend([
                ("self_attn.k_proj", vec![head_dim, DIM]),
                ("self_attn.k_norm", vec![head_dim]),
                ("self_attn.v_proj", vec![head_dim, DIM]),
            ]);
        }
        modules
    }
}

fn is_full(layer: usize) -> bool {
    (layer + 1).is_multiple_of(PERIOD)
}
