use std::collections::BTreeMap;
use std::path::Path;

use ptero_checkpoint::{Error, ModelConfig, ModelSource, SourceOptions, Weights};
use ptero_exir::Constant;
use ptero_hub::Hub;

pub fn quiet(_: &str, _: u64, _: u64) {}

/// Options that reach no hub.
pub fn offline() -> SourceOptions {
    let mut options = SourceOptions::default();
    options.hub = Hub::from_variables(|name| match name {
        "HF_HUB_OFFLINE" => Some("1".into()),
        "HOME" => Some(env!("CARGO_TARGET_TMPDIR").into()),
        _ => None,
    });
    options
}

pub fn resolve(model: &Path) -> Result<ModelSource, Error> {
    ModelSource::resolve(model, &offline(), &quiet)
}

/// What a decoder of Llama's or Qwen's kind takes from a checkpoint.
#[derive(Debug)]
pub struct Model {
    pub config: ModelConfig,
    /// By the names of their modules. A bias has `.bias` after that.
    pub weights: BTreeMap<String, Constant>,
    pub fingerprint: String,
}

pub fn load(source: &ModelSource) -> Result<Model, Error> {
    let store = source.open(&quiet)?;
    let config = store.config().clone();
    let dim = config.dim;
    let queries = config.heads * config.head_dim;
    let keys = config.kv_heads * config.head_dim;
    let mut modules = vec![
        ("model.embed_tokens".into(), vec![config.vocab_size, dim]),
        ("lm_head".into(), vec![config.vocab_size, dim]),
        ("model.norm".to_owned(), vec![dim]),
    ];
    let mut parts = vec![
        ("input_layernorm", vec![dim]),
        ("post_attention_layernorm", vec![dim]),
        ("self_attn.q_proj", vec![queries, dim]),
        ("self_attn.k_proj", vec![keys, dim]),
        ("self_attn.v_proj", vec![keys, dim]),
        ("self_attn.o_proj", vec![dim, queries]),
        ("mlp.gate_proj", vec![config.hidden_dim, dim]),
        ("mlp.up_proj", vec![config.hidden_dim, dim]),
        ("mlp.down_proj", vec![dim, config.hidden_dim]),
    ];
    if config.qk_norm {
        parts
            .extend(["self_attn.q_norm", "self_attn.k_norm"].map(|it| (it, vec![config.head_dim])));
    }
    for layer in 0..config.layers.len() {
        for (part, shape) in &parts {
            modules.push((format!("model.layers.{layer}.{part}"), shape.clone()));
        }
    }
    let fetch = |name: &str, shape: &[usize]| store.get(name, shape);
    let mut weights = BTreeMap::new();
    for (module, shape) in modules {
        let stored = match module.as_str() {
            "lm_head" if config.tied_embeddings => "model.embed_tokens",
            other => other,
        };
        let weight = Weights::new(&fetch).weight(stored, &shape)?;
        if config.biases.qkv
            && ["q_proj", "k_proj", "v_proj"]
                .iter()
                .any(|it| module.ends_with(it))
        {
            let name = format!("{module}.bias");
            weights.insert(name.clone(), store.get(&name, &shape[..1])?);
        }
        weights.insert(module, weight);
    }
    store.refuse_unused()?;
    Ok(Model {
        config,
        weights,
        fingerprint: store.fingerprint()?,
    })
}

pub fn open(model: &Path) -> Result<Model, Error> {
    load(&resolve(model)?)
}

/// Every weight, in an order that is the same for all layouts.
pub fn try_values(model: &Model) -> Result<Vec<Vec<f32>>, ptero_exir::Error> {
    model.weights.values().map(Constant::load_real).collect()
}

pub fn values(model: &Path) -> Vec<Vec<f32>> {
    try_values(&open(model).unwrap()).unwrap()
}
