//! What each kind of checkpoint calls the decoder's tensors.

/// The names of modules, to which `.weight` or `.bias` is added. Those from `attention_norm` on
/// follow `layers` and the layer's number.
pub(super) struct Names {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    pub head: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub output: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub mlp_norm: &'static str,
    pub gate: &'static str,
    pub up: &'static str,
    pub down: &'static str,
}

pub(super) const TRANSFORMERS: Names = Names {
    embedding: "model.embed_tokens",
    final_norm: "model.norm",
    head: "lm_head",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key: "self_attn.k_proj",
    value: "self_attn.v_proj",
    output: "self_attn.o_proj",
    query_norm: "self_attn.q_norm",
    key_norm: "self_attn.k_norm",
    mlp_norm: "post_attention_layernorm",
    gate: "mlp.gate_proj",
    up: "mlp.up_proj",
    down: "mlp.down_proj",
};

pub(super) const META: Names = Names {
    embedding: "tok_embeddings",
    final_norm: "norm",
    head: "output",
    layers: "layers",
    attention_norm: "attention_norm",
    query: "attention.wq",
    key: "attention.wk",
    value: "attention.wv",
    output: "attention.wo",
    query_norm: "attention.q_norm_fn",
    key_norm: "attention.k_norm_fn",
    mlp_norm: "ffn_norm",
    gate: "feed_forward.w1",
    up: "feed_forward.w3",
    down: "feed_forward.w2",
};

/// Whether a tensor is a table that older code saved, and that follows from the configuration.
pub(super) fn is_derived_buffer(name: &str) -> bool {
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
