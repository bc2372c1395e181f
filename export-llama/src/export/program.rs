//! The methods of a decoder's program, and the metadata that ExecuTorch's runners read.

use ptero_backend_cpu::CpuTarget;
use ptero_exir::{Element, Graph, NodeId, passes};
use ptero_runner_llama::Role;
use ptero_runtime::schema::{ProgramBuilder, Value};

use super::Model;
use super::journal::{Journal, Stage};
use super::lengths::Lengths;
use crate::scratch::Scratch;
use crate::{Error, decoder};

/// The graph in the shape of each method.
pub(super) fn methods(graph: &Graph, lengths: Lengths) -> Result<Vec<Graph>, Error> {
    let shaped = lengths.methods().into_iter().map(|(name, shape)| {
        passes::remove_float_converts(&decoder::reshape(graph, &name, shape)?)
    });
    Ok(shaped.collect::<Result<_, _>>()?)
}

/// The program for the CPU, whose weights lie in the folder `label` of `scratch`.
pub(super) fn twin(
    model: &Model,
    graph: &Graph,
    lengths: Lengths,
    label: &str,
    scratch: &Scratch,
    journal: &Journal,
) -> Result<ProgramBuilder, Error> {
    let (methods, folder) = (methods(graph, lengths)?, scratch.folder(label)?);
    journal.methods(label, &methods)?;
    let lower = || ptero_exir::lower(&methods, &[&CpuTarget::new()], &folder);
    let mut program = journal.run(Stage::Twin, lower)?;
    add_metadata(&mut program, model, lengths, graph);
    Ok(program)
}

/// Adds the metadata methods of the static LLM contract for `graph`.
pub(super) fn add_metadata(
    program: &mut ProgramBuilder,
    source: &Model,
    lengths: Lengths,
    graph: &Graph,
) {
    let (model, language) = (&source.checkpoint.config, &source.language);
    let element = |id: &NodeId| graph[*id].ty.element;
    let (logits, caches) = graph.outputs().split_first().expect("a decoder has logits");
    let int = |value: usize| Value::Int(value as i64);
    let end = language.stop_ids.first().copied().unwrap_or(0);
    let start = language.bos_id.or(source.named_bos_id).unwrap_or(end);
    for (name, value) in [
        ("get_ar_len", 1),
        ("get_bos_id", start as usize),
        ("get_eos_id", end as usize),
        ("get_dim", model.dim),
        ("get_head_dim", model.head_dim),
        ("get_max_batch_size", 1),
        ("get_max_seq_len", lengths.context),
        ("get_max_context_len", lengths.context),
        ("get_n_bos", 1),
        ("get_n_eos", 1),
        ("get_n_kv_heads", model.kv_heads),
        ("get_n_layers", model.layers.len()),
        ("get_vocab_size", model.vocab_size),
        (
            "get_kv_io_bit_width",
            8 * element(&caches[0]).byte_size() as usize,
        ),
    ] {
        program.add_metadata(name, [int(value)]);
    }
    for role in decoder::roles(graph).inputs {
        if let Role::Mask { window: Some(size) } = role {
            program.add_metadata("get_sliding_window", [int(size)]);
        }
    }
    program.add_metadata("get_use_kv_cache", [Value::Bool(true)]);
    if !language.stop_ids.is_empty() {
        program.add_metadata(
            "get_eos_ids",
            language.stop_ids.iter().map(|&id| int(id as usize)),
        );
    }
    if let Some(encoding) = element(logits).encoding() {
        program.add_metadata("get_logits_scale", [Value::Double(encoding.scale.into())]);
        program.add_metadata(
            "get_logits_zero_point",
            [Value::Int(encoding.zero_point.into())],
        );
    }
    for (index, cache) in caches.iter().enumerate() {
        let (encoding, highest, dtype) = match element(cache) {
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
