//! What each kind of checkpoint calls the tensors that the decoder asks for by the names of
//! `transformers`.

pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// Parts of the names of `transformers`, each with what stands in its place.
pub(crate) type Naming = &'static [(&'static str, &'static str)];

pub(crate) const META: Naming = &[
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
    ("q_norm", "q_norm_fn"),
    ("k_norm", "k_norm_fn"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.up_proj", "feed_forward.w3"),
    ("mlp.down_proj", "feed_forward.w2"),
];

pub(crate) const TORCHTUNE: Naming = &[
    ("model.", ""),
    ("embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("input_layernorm", "sa_norm"),
    ("post_attention_layernorm", "mlp_norm"),
    ("norm.weight", "norm.scale"),
    ("self_attn", "attn"),
    ("o_proj", "output_proj"),
    ("gate_proj", "w1"),
    ("up_proj", "w3"),
    ("down_proj", "w2"),
];

/// What `transformers` itself calls them in LFM2.
pub(crate) const LFM2: Naming = &[
    ("model.norm.", "model.embedding_norm."),
    ("input_layernorm", "operator_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("q_norm", "q_layernorm"),
    ("k_norm", "k_layernorm"),
    ("o_proj", "out_proj"),
    ("mlp.gate_proj", "feed_forward.w1"),
    ("mlp.up_proj", "feed_forward.w3"),
    ("mlp.down_proj", "feed_forward.w2"),
];

/// Modules that hold the rows of one or more of the decoder's projections, in this order.
pub(crate) const FUSED: [(&str, &[&str]); 4] = [
    (
        "self_attn.qkv_proj",
        &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ),
    ("mlp.gate_up_proj", &["mlp.gate_proj", "mlp.up_proj"]),
    ("shared_mlp.input_linear", &["mlp.gate_proj", "mlp.up_proj"]),
    ("shared_mlp.output_linear", &["mlp.down_proj"]),
];

/// The outermost modules of a decoder, in any naming.
const ROOTS: [&str; 10] = [
    "embed_tokens",
    "embed_tokens_per_layer",
    "per_layer_model_projection",
    "per_layer_projection_norm",
    "tok_embeddings",
    "layers",
    "norm",
    "embedding_norm",
    "lm_head",
    "output",
];
/// The same for an image encoder that is exported.
const VISION_ROOTS: [&str; 2] = ["vision_model", "connector"];
/// The modules that turn pictures and sounds into a decoder's input.
const ENCODERS: [&str; 6] = [
    "visual.",
    "vision_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
];
/// What `torch.compile`, data parallelism, activation checkpoints and PEFT put around a module.
const WRAPPERS: [&str; 8] = [
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "base_layer",
    "modules_to_save",
    "token_adapter",
    "default",
];

/// A name without whatever wrapped the model or its modules: `layers.0.mlp.up_proj.weight`.
pub(crate) fn bare(name: &str) -> String {
    let parts: Vec<_> = name
        .split('.')
        .filter(|it| !WRAPPERS.contains(it))
        .collect();
    let is_root = |part: &&str| ROOTS.contains(part) || VISION_ROOTS.contains(part);
    let root = parts.iter().position(is_root);
    let is_decoders = !is_vision(name) && !is_draft_head(name);
    parts[root.filter(|_| is_decoders).unwrap_or(0)..].join(".")
}

/// Whether a tensor belongs to Qwen3.5's head for drafts, on which no logit of the model depends.
pub(crate) fn is_draft_head(name: &str) -> bool {
    name.split('.').any(|part| part == "mtp")
}

pub(crate) fn is_vision(name: &str) -> bool {
    ENCODERS.iter().any(|module| name.contains(module))
}

pub(crate) fn spell(naming: Naming, name: &str) -> String {
    let replace = |name: String, (from, to): &(&str, &str)| name.replace(from, to);
    naming.iter().fold(name.into(), replace)
}

/// Whether a tensor is a table that older code saved, and that follows from the configuration.
pub(crate) fn is_derived_buffer(name: &str) -> bool {
    const ENDINGS: [&str; 6] = [
        "rotary_emb.inv_freq",
        "rope.freqs",
        "freqs_cos",
        "freqs_sin",
        "freqs_cis",
        "attention.mask",
    ];
    ENDINGS.iter().any(|ending| name.ends_with(ending))
}
