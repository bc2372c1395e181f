//! What a decoder's program says of itself: to ExecuTorch's runners, and to ptero's.

use ptero_exir::{Element, NodeId};
use ptero_pipeline::Network;
use ptero_runner_llama::{Manifest, Role};
use ptero_runtime::schema::{ProgramBuilder, Value};

use crate::model::Model;

/// Adds the tokenizer, and what a runner needs to write text with it.
pub(super) fn describe(model: &Model, manifest: &mut Manifest, program: &mut ProgramBuilder) {
    let language = &model.language;
    let chat = language.template.as_ref().map(|it| it.config().clone());
    manifest.set_language(chat, language.tokenizer_settings.clone());
    manifest.vocab_size = model.checkpoint.config.vocab_size as u32;
    manifest.bos_id = language.bos_id;
    manifest.stop_ids.clone_from(&language.stop_ids);
    manifest.generation_config.clone_from(&language.sampling);
    program.add_named_data(Manifest::TOKENIZER_KEY, &language.tokenizer_file[..]);
}

/// Adds the metadata methods of ExecuTorch's static LLM contract.
pub(super) fn add_contract(model: &Model, method: &Network, program: &mut ProgramBuilder) {
    let Model {
        language, lengths, ..
    } = model;
    let config = &model.checkpoint.config;
    let element = |(_, id): (Role, NodeId)| method.graph()[id].ty.element;
    let logits = method.outputs().find(|(role, _)| *role == Role::Logits);
    let caches = method.outputs().filter(|(role, _)| role.is_cache());
    let caches = Vec::from_iter(caches.map(element));
    let cache_bytes = caches.first().map_or(0, |it| it.byte_size() as usize);
    let int = |value: usize| Value::Int(value as i64);
    let end = language.stop_ids.first().copied().unwrap_or(0);
    let start = language.bos_id.or(model.named_bos_id).unwrap_or(end);
    for (name, value) in [
        ("get_ar_len", 1),
        ("get_bos_id", start as usize),
        ("get_eos_id", end as usize),
        ("get_dim", config.dim),
        ("get_head_dim", config.head_dim),
        ("get_max_batch_size", 1),
        ("get_max_seq_len", lengths.context),
        ("get_max_context_len", lengths.context),
        ("get_n_bos", 1),
        ("get_n_eos", 1),
        ("get_n_kv_heads", config.kv_heads),
        ("get_n_layers", config.layers.len()),
        ("get_vocab_size", config.vocab_size),
        ("get_kv_io_bit_width", 8 * cache_bytes),
    ] {
        program.add_metadata(name, [int(value)]);
    }
    for (role, _) in method.inputs() {
        if let Role::Mask { window: Some(size) } = role {
            program.add_metadata("get_sliding_window", [int(size)]);
        }
    }
    if config.layers.iter().any(|it| it.cache_of.is_some()) {
        program.add_metadata("get_n_self_layers", [int(caches.len() / 2)]);
    }
    program.add_metadata("get_use_kv_cache", [Value::Bool(true)]);
    if !language.stop_ids.is_empty() {
        program.add_metadata(
            "get_eos_ids",
            language.stop_ids.iter().map(|&id| int(id as usize)),
        );
    }
    if let Some(encoding) = logits.map(element).and_then(Element::encoding) {
        program.add_metadata("get_logits_scale", [Value::Double(encoding.scale.into())]);
        program.add_metadata(
            "get_logits_zero_point",
            [Value::Int(encoding.zero_point.into())],
        );
    }
    for (index, cache) in caches.into_iter().enumerate() {
        let (encoding, highest, dtype) = match cache {
            Element::U8(encoding) => (encoding, 255, "torch.uint8"),
            Element::U16(encoding) => (encoding, 65535, "torch.uint16"),
            _ => continue,
        };
        let attributes = [
            Value::Double(encoding.scale.into()),
            Value::Int(encoding.zero_point.into()),
            int(0),
            int(highest),
            Value::String(dtype.into()),
        ];
        program.add_metadata(format!("get_kv_output_{index}_quant_attr"), attributes);
    }
}
