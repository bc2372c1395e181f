//! What each kind of checkpoint calls the tensors that the decoder asks for by the names of
//! `transformers`.

/// Parts of the names of `transformers`, each with what stands in its place.
pub(super) type Naming = &'static [(&'static str, &'static str)];

pub(super) const META: Naming = &[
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

pub(super) fn spell(naming: Naming, name: &str) -> String {
    let replace = |name: String, (from, to): &(&str, &str)| name.replace(from, to);
    naming.iter().fold(name.into(), replace)
}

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
