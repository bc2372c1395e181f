//! Tiny LFM2 and Qwen3.5 models, in which most layers have fixed state. Their weights are random.

use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Dtype, Family, TinyModel, Weight, Weights, write_safetensors};

/// The channel of the residual stream that [`Hybrid::planted`] makes massive, and its value.
const MASSIVE_CHANNEL: usize = 3;
const MASSIVE_VALUE: f32 = 40.0;

/// A model with the tokenizer of the tiny Qwen3.
#[derive(Clone, Debug)]
pub struct Hybrid {
    /// `config.json`.
    pub config: Value,
    is_planted: bool,
}

impl Hybrid {
    /// Two convolutions around attention, with the keys of the first LFM2.
    pub fn lfm2() -> Self {
        Self::new(&json!({
            "model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "num_hidden_layers": 3,
            "full_attn_idxs": [1], "conv_L_cache": 3, "conv_bias": false, "norm_eps": 1e-5,
            "block_ff_dim": 180, "block_auto_adjust_ff_dim": true, "block_multiple_of": 32,
            "block_ffn_dim_multiplier": 1.0,
        }))
    }

    /// Two delta rules around gated attention. Two value heads share each key head.
    pub fn qwen3_5() -> Self {
        Self::new(&json!({
            "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"],
            "num_hidden_layers": 3, "full_attention_interval": 2, "intermediate_size": 128,
            "head_dim": 32, "rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 2, "linear_key_head_dim": 32,
            "linear_num_value_heads": 4, "linear_value_head_dim": 32,
            "rope_parameters": {
                "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
                "mrope_section": [2, 1, 1], "mrope_interleaved": true,
            },
        }))
    }

    /// Shapes that differ from the first two in every size, and in how their layers are listed.
    pub fn other_shapes() -> [Self; 4] {
        [
            Self::lfm2().with(&json!({
                "layer_types": ["conv", "conv", "full_attention"], "conv_L_cache": 5,
                "conv_bias": true, "hidden_size": 96, "num_attention_heads": 3,
                "num_key_value_heads": 1, "block_auto_adjust_ff_dim": false, "block_ff_dim": 128,
            })),
            Self::lfm2().with(&json!({
                "num_hidden_layers": 2, "full_attn_idxs": [0], "conv_L_cache": 2,
                "tie_word_embeddings": false,
            })),
            Self::qwen3_5().with(&json!({
                "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"],
                "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16,
                "linear_value_head_dim": 64, "linear_conv_kernel_dim": 2, "attention_bias": true,
            })),
            Self::qwen3_5().with(&json!({
                "num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"],
                "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 24,
                "linear_value_head_dim": 16, "hidden_size": 96, "tie_word_embeddings": false,
            })),
        ]
    }

    fn new(keys: &Value) -> Self {
        let base = Self::base();
        let config = json!({
            "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
            "vocab_size": base.vocab_size(), "tie_word_embeddings": true, "pad_token_id": null,
            "bos_token_id": null, "eos_token_id": base.token_id("<|im_end|>"),
            "max_position_embeddings": 8192,
        });
        let is_planted = false;
        Self { config, is_planted }.with(keys)
    }

    /// The model with other values for some keys of its configuration.
    pub fn with(mut self, changes: &Value) -> Self {
        let keys = self.config.as_object_mut().unwrap();
        keys.extend(changes.as_object().unwrap().clone());
        self
    }

    /// Adds what real models have and random ones lack.
    ///
    /// - The residual stream has a massive channel, which the layers read as a constant.
    /// - A few channels of a convolution are 40 times the others.
    /// - In a delta rule, the first key head's keys are nearly equal. The value heads forget within
    ///   1,000, 10,000, 3 and 10,000 tokens. The third is 30 times the others, and the fourth
    ///   writes with a `β` of about 0.01.
    pub fn planted(self) -> Self {
        let is_planted = true;
        Self { is_planted, ..self }
    }

    /// Writes the folder that Hugging Face would publish.
    pub fn write(&self, folder: &Path) {
        Self::base().write_hugging_face(folder);
        fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        let path = folder.join("model.safetensors");
        write_safetensors(&path, &self.weights(), Dtype::F32);
    }

    /// The weights under the names of `transformers`.
    pub fn weights(&self) -> Weights {
        let mut tensors = Tensors {
            model: self,
            random: ChaCha8Rng::seed_from_u64(0),
            prefix: "model.".into(),
            weights: Weights::new(),
        };
        let table = [self.size("vocab_size"), self.size("hidden_size")];
        let embedding = tensors.matrix("embed_tokens", table);
        if self.is_planted {
            for row in embedding.chunks_mut(table[1]) {
                row.iter_mut().for_each(|value| *value *= 4.0);
                row[MASSIVE_CHANNEL] = MASSIVE_VALUE;
            }
        }
        let last_norm = if self.is_lfm2() {
            "embedding_norm"
        } else {
            "norm"
        };
        tensors.stream_norm(last_norm, 0.0);
        for layer in 0..self.size("num_hidden_layers") {
            tensors.prefix = format!("model.layers.{layer}.");
            match self.is_lfm2() {
                true => tensors.lfm2_layer(self.attends(layer)),
                false => tensors.qwen_layer(self.attends(layer)),
            }
        }
        if self.config["tie_word_embeddings"] == false {
            tensors.prefix.clear();
            tensors.matrix("lm_head", table);
        }
        tensors.weights
    }

    fn base() -> TinyModel {
        TinyModel::new(Family::Qwen3)
    }

    fn is_lfm2(&self) -> bool {
        self.config["model_type"] == "lfm2"
    }

    fn size(&self, key: &str) -> usize {
        self.config[key].as_u64().unwrap() as usize
    }

    fn attends(&self, layer: usize) -> bool {
        let config = &self.config;
        match (
            config["layer_types"].get(layer),
            config["full_attn_idxs"].as_array(),
        ) {
            (Some(kind), _) => kind == "full_attention",
            (None, Some(listed)) => listed.contains(&layer.into()),
            (None, None) => (layer + 1).is_multiple_of(self.size("full_attention_interval")),
        }
    }
}

struct Tensors<'a> {
    model: &'a Hybrid,
    random: ChaCha8Rng,
    prefix: String,
    weights: Weights,
}

impl Tensors<'_> {
    fn noise(&mut self, name: &str, shape: &[usize], mean: f32, bound: f32) -> &mut [f32] {
        let draw = |_| mean + self.random.random_range(-bound..bound);
        let values = (0..shape.iter().product()).map(draw).collect();
        let shape = shape.to_vec();
        let entry = self.weights.entry(format!("{}{name}", self.prefix));
        &mut entry.or_insert(Weight { shape, values }).values
    }

    fn matrix(&mut self, module: &str, shape: [usize; 2]) -> &mut [f32] {
        let bound = 2.0 / (shape[1] as f32).sqrt();
        self.noise(&format!("{module}.weight"), &shape, 0.0, bound)
    }

    fn linear(&mut self, module: &str, shape: [usize; 2], bias_key: &str) -> &mut [f32] {
        if self.model.config[bias_key] == true {
            self.noise(&format!("{module}.bias"), &shape[..1], 0.0, 0.5);
        }
        self.matrix(module, shape)
    }

    /// Qwen3.5 stores most norms' weights less one.
    fn norm(&mut self, module: &str, width: usize) -> &mut [f32] {
        let mean = f32::from(self.model.is_lfm2());
        self.noise(&format!("{module}.weight"), &[width], mean, 0.5)
    }

    /// A norm of the residual stream, after which a massive channel is about `constant`.
    fn stream_norm(&mut self, module: &str, constant: f32) {
        let model = self.model;
        let dim = model.size("hidden_size");
        let weights = self.norm(module, dim);
        if model.is_planted {
            let lacking = f32::from(!model.is_lfm2());
            let rms = MASSIVE_VALUE / (dim as f32).sqrt();
            (weights.iter_mut()).for_each(|it| *it = (*it + lacking) * rms / 2.0 - lacking);
            weights[MASSIVE_CHANNEL] = constant * rms / MASSIVE_VALUE - lacking;
        }
    }

    fn mlp(&mut self, [gate, up, down]: [&str; 3], width: usize) {
        let dim = self.model.size("hidden_size");
        self.matrix(gate, [width, dim]);
        self.matrix(up, [width, dim]);
        self.matrix(down, [dim, width]);
    }

    /// `query_rows` is 2 if each head's gate comes with its query.
    fn attention(&mut self, [q_norm, k_norm, out]: [&str; 3], head_dim: usize, query_rows: usize) {
        let dim = self.model.size("hidden_size");
        let queries = self.model.size("num_attention_heads") * head_dim;
        let keys = self.model.size("num_key_value_heads") * head_dim;
        for (module, shape) in [
            ("q_proj", [query_rows * queries, dim]),
            ("k_proj", [keys, dim]),
            ("v_proj", [keys, dim]),
            (out, [dim, queries]),
        ] {
            self.linear(&format!("self_attn.{module}"), shape, "attention_bias");
        }
        for module in [q_norm, k_norm] {
            self.norm(&format!("self_attn.{module}"), head_dim);
        }
    }

    fn lfm2_layer(&mut self, attends: bool) {
        let model = self.model;
        let dim = model.size("hidden_size");
        self.stream_norm("operator_norm", 1.0);
        self.stream_norm("ffn_norm", 1.0);
        let mut width = model.size("block_ff_dim");
        if model.config["block_auto_adjust_ff_dim"] == true {
            width = (2 * width / 3).next_multiple_of(model.size("block_multiple_of"));
        }
        self.mlp(
            ["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"],
            width,
        );
        if attends {
            let head_dim = dim / model.size("num_attention_heads");
            return self.attention(["q_layernorm", "k_layernorm", "out_proj"], head_dim, 1);
        }
        let size = |channel: usize| match model.is_planted && channel % 29 == 7 {
            true => 40.0,
            false => 1.0,
        };
        let values = &mut self.linear("conv.in_proj", [3 * dim, dim], "conv_bias")[2 * dim * dim..];
        (values.iter_mut().enumerate()).for_each(|(index, it)| *it *= size(index / dim));
        let output = self.linear("conv.out_proj", [dim, dim], "conv_bias");
        (output.iter_mut().enumerate()).for_each(|(index, it)| *it /= size(index % dim));
        let kernel = [dim, 1, model.size("conv_L_cache")];
        self.noise("conv.conv.weight", &kernel, 0.0, 0.7);
        if model.config["conv_bias"] == true {
            self.noise("conv.conv.bias", &[dim], 0.0, 0.5);
        }
    }

    fn qwen_layer(&mut self, attends: bool) {
        let model = self.model;
        self.stream_norm("input_layernorm", 1.0);
        self.stream_norm("post_attention_layernorm", 1.0);
        let width = model.size("intermediate_size");
        self.mlp(["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], width);
        if attends {
            return self.attention(["q_norm", "k_norm", "o_proj"], model.size("head_dim"), 2);
        }
        self.prefix += "linear_attn.";
        let dim = model.size("hidden_size");
        let heads = model.size("linear_num_value_heads");
        let value_dim = model.size("linear_value_head_dim");
        let keys = model.size("linear_num_key_heads") * model.size("linear_key_head_dim");
        let channels = 2 * keys + heads * value_dim;
        self.matrix("in_proj_qkv", [channels, dim]);
        self.matrix("in_proj_z", [heads * value_dim, dim]);
        self.matrix("in_proj_a", [heads, dim]);
        self.matrix("in_proj_b", [heads, dim]);
        self.matrix("out_proj", [dim, heads * value_dim]);
        let kernel = [channels, 1, model.size("linear_conv_kernel_dim")];
        self.noise("conv1d.weight", &kernel, 0.0, 0.7);
        self.noise("norm.weight", &[value_dim], 1.0, 0.5);
        self.noise("A_log", &[heads], -1.0, 3.0);
        self.noise("dt_bias", &[heads], -1.0, 3.0);
        if model.is_planted {
            self.plant_heads(keys, value_dim);
        }
    }

    fn plant_heads(&mut self, keys: usize, value_dim: usize) {
        let dim = self.model.size("hidden_size");
        let key_dim = self.model.size("linear_key_head_dim");
        let mut edit = |name: &str, change: &dyn Fn(&mut [f32])| {
            let weight = self.weights.get_mut(&format!("{}{name}", self.prefix));
            change(&mut weight.unwrap().values);
        };
        edit("in_proj_qkv.weight", &|rows| {
            for row in rows[keys * dim..][..key_dim * dim].chunks_mut(dim) {
                row.iter_mut().for_each(|value| *value /= 10.0);
                row[MASSIVE_CHANNEL] = 2.0;
            }
            let third = &mut rows[(2 * keys + 2 * value_dim) * dim..][..value_dim * dim];
            third.iter_mut().for_each(|value| *value *= 30.0);
        });
        edit("in_proj_b.weight", &|rows| {
            rows[3 * dim + MASSIVE_CHANNEL] = -5.0
        });
        // Each rate is about `exp(A_log) · softplus(dt_bias)`, by another way for each head.
        edit("A_log", &|rates| {
            rates.copy_from_slice(&[-8.0, 2.0, -1.0, -2.5])
        });
        edit("dt_bias", &|biases| {
            biases.copy_from_slice(&[3.0, -11.3, 0.5, -6.8])
        });
    }
}
