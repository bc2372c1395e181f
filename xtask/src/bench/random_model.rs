//! Checkpoints of random weights, in the exact shapes of models whose own are gated or large.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::inputs::{self, SMALL_MODEL, once};
use crate::workspace::work_dir;

/// All three tie the head to the embedding table, and have 8 heads for keys and values.
pub struct Shape {
    name: &'static str,
    is_qwen: bool,
    dim: usize,
    hidden_dim: usize,
    layers: usize,
    heads: usize,
    head_dim: usize,
    vocab: usize,
}

const KV_HEADS: usize = 8;

pub const QWEN3: Shape = Shape {
    name: "random-Qwen3-0.6B",
    is_qwen: true,
    dim: 1024,
    hidden_dim: 3072,
    layers: 28,
    heads: 16,
    head_dim: 128,
    vocab: 151_936,
};

pub const LLAMA_1B: Shape = Shape {
    name: "random-Llama-3.2-1B",
    is_qwen: false,
    dim: 2048,
    hidden_dim: 8192,
    layers: 16,
    heads: 32,
    head_dim: 64,
    vocab: 128_256,
};

pub const LLAMA_3B: Shape = Shape {
    name: "random-Llama-3.2-3B",
    dim: 3072,
    layers: 28,
    heads: 24,
    head_dim: 128,
    ..LLAMA_1B
};

/// A model of any family.
pub struct Checkpoint {
    pub name: &'static str,
    pub config: Value,
    pub vocab: usize,
    /// The name and the shape of each.
    pub tensors: Vec<(String, Vec<usize>)>,
    /// The value of each element of the vector with this name.
    pub gain: fn(&str) -> f32,
}

pub fn folder(shape: &Shape) -> Result<PathBuf> {
    write(&Checkpoint {
        name: shape.name,
        config: shape.config(),
        vocab: shape.vocab,
        tensors: shape.tensors(),
        gain: |_| 1.0,
    })
}

/// The model's folder, written if it is not there. Its tokenizer is SmolLM2's, padded.
pub fn write(model: &Checkpoint) -> Result<PathBuf> {
    let (folder, donor) = (work_dir().join(model.name), inputs::model(SMALL_MODEL)?);
    let config = model.config.to_string();
    once(&folder, &config, |sh| {
        fs::write(folder.join("config.json"), &config)?;
        sh.copy_file(donor.join("tokenizer_config.json"), &folder)?;
        let tokenizer = padded_tokenizer(&donor.join("tokenizer.json"), model.vocab)?;
        fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;
        write_weights(&folder.join("model.safetensors"), model)
    })?;
    Ok(folder)
}

impl Shape {
    fn config(&self) -> Value {
        let llama_scaling = json!({
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
        let (family, class, epsilon, theta, positions, scaling) = match self.is_qwen {
            true => ("qwen3", "Qwen3ForCausalLM", 1e-6, 1e6, 40_960, Value::Null),
            false => (
                "llama",
                "LlamaForCausalLM",
                1e-5,
                5e5,
                131_072,
                llama_scaling,
            ),
        };
        json!({
            "model_type": family, "architectures": [class], "hidden_act": "silu",
            "hidden_size": self.dim, "intermediate_size": self.hidden_dim,
            "num_hidden_layers": self.layers, "num_attention_heads": self.heads,
            "num_key_value_heads": KV_HEADS, "head_dim": self.head_dim,
            "vocab_size": self.vocab, "tie_word_embeddings": true, "rms_norm_eps": epsilon,
            "rope_theta": theta, "rope_scaling": scaling, "max_position_embeddings": positions,
        })
    }

    fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (dim, hidden) = (self.dim, self.hidden_dim);
        let (queries, keys) = (self.heads * self.head_dim, KV_HEADS * self.head_dim);
        let mut layer = vec![
            ("input_layernorm", vec![dim]),
            ("self_attn.q_proj", vec![queries, dim]),
            ("self_attn.k_proj", vec![keys, dim]),
            ("self_attn.v_proj", vec![keys, dim]),
            ("self_attn.o_proj", vec![dim, queries]),
            ("post_attention_layernorm", vec![dim]),
            ("mlp.gate_proj", vec![hidden, dim]),
            ("mlp.up_proj", vec![hidden, dim]),
            ("mlp.down_proj", vec![dim, hidden]),
        ];
        if self.is_qwen {
            layer.extend(
                ["self_attn.q_norm", "self_attn.k_norm"].map(|it| (it, vec![self.head_dim])),
            );
        }
        let mut tensors = vec![
            ("model.embed_tokens.weight".into(), vec![self.vocab, dim]),
            ("model.norm.weight".into(), vec![dim]),
        ];
        for index in 0..self.layers {
            for (name, shape) in &layer {
                tensors.push((format!("model.layers.{index}.{name}.weight"), shape.clone()));
            }
        }
        tensors
    }
}

fn padded_tokenizer(path: &Path, size: usize) -> Result<Value> {
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(path)?)?;
    let vocab = tokenizer["model"]["vocab"].as_object_mut();
    let vocab = vocab.context("the tokenizer has no vocabulary")?;
    vocab.extend((vocab.len()..size).map(|id| (format!("<unused{id}>"), id.into())));
    Ok(tokenizer)
}

/// Safetensors in bf16. Each row of a matrix is a random stretch of one pool of
/// noise, because drawing three billion numbers would take longer than writing them.
fn write_weights(path: &Path, model: &Checkpoint) -> Result<()> {
    const POOL_LEN: usize = 1 << 23;
    let bf16 = |value: f32| ((value.to_bits() >> 16) as u16).to_le_bytes();
    let mut random = fastrand::Rng::with_seed(0);
    let mut bell = || (random.f32() + random.f32() + random.f32() - 1.5) * 0.04;
    let pool: Vec<[u8; 2]> = (0..POOL_LEN).map(|_| bf16(bell())).collect();

    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in &model.tensors {
        let start = end;
        end += 2 * shape.iter().product::<usize>();
        let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        header.insert(name.clone(), entry);
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    for (name, shape) in &model.tensors {
        let columns = shape[1..].iter().product::<usize>();
        if shape.len() == 1 {
            file.write_all(&bf16((model.gain)(name)).repeat(shape[0]))?;
            continue;
        }
        for _ in 0..shape[0] {
            let start = random.usize(..POOL_LEN - columns);
            file.write_all(pool[start..][..columns].as_flattened())?;
        }
    }
    Ok(file.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shapes_have_the_real_models_numbers_of_parameters() {
        let count = |shape: Shape| -> usize {
            (shape
                .tensors()
                .iter()
                .map(|(_, shape)| shape.iter().product::<usize>()))
            .sum()
        };
        let counts = [QWEN3, LLAMA_1B, LLAMA_3B].map(count);
        assert_eq!(counts, [596_049_920, 1_235_814_400, 3_212_749_824]);
    }
}
