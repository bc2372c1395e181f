//! Compiles a method once more, as the emulator cannot load weights that methods share.
//!
//! Every method of a large network would cost too much. Then the methods divide the layers among
//! themselves, and each runs its other layers on the twin: the emulator still sees every method and
//! every weight, for the price of one whole method.

use std::fs;
use std::ops::Range;
use std::path::Path;

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::BACKEND_ID;
use ptero_exir::Preprocess;

use super::Subject;
use super::fallback::OnNpu;
use super::lower::interleave;
use crate::error::Error;
use crate::network::{Method, Network};
use crate::size::Budget;
use crate::twin::Lowered;

const WHOLE_METHODS: Budget = Budget {
    weight_reads: 1e8,
    least: 0,
};

/// Writes a program with only the method `index` to `path`. Gives the method's name there, and
/// words for the part of it that the emulator runs, unless that is all.
pub(super) fn write_share<'a>(
    subject: Subject<'a>,
    index: usize,
    path: &Path,
) -> Result<(&'a str, String), Error> {
    let plan = subject.context.plan;
    let methods = &plan.methods.npu;
    let name = &methods[index].name_alone;
    let method = subject.methods[index].resized(name, &methods[index].sizes)?;
    let mut layers = method.layers();
    let has_head = layers.last().is_some_and(|it| !it.block.kind.is_body());
    layers.retain(|layer| layer.block.kind.is_body());
    let is_whole = plan.recipe.quantization().is_none()
        || layers.is_empty()
        || plan.size.affordable(WHOLE_METHODS, methods.len()) == methods.len();

    let mut on_npu = 0..method.graph().len();
    let mut part = String::new();
    if !is_whole {
        let own = share(layers.len(), index, &portions(methods));
        if own.start > 0 {
            on_npu.start = layers[own.start].nodes.start;
        }
        if own.end < layers.len() {
            on_npu.end = layers[own.end].nodes.start;
        }
        let head = match has_head && own.end == layers.len() {
            true => " and the head",
            false => "",
        };
        let last = own.end - 1;
        part = format!(
            ": layers {} to {last}{head}, with the rest on the twin",
            own.start
        );
    }
    let lowered = lower(subject, &method, on_npu)?;
    lowered.write_alone(path, |method, it| subject.kind.add_metadata(method, it))?;
    Ok((name, part))
}

/// How the methods divide the layers. A wide call is slow on the emulator, so it gets fewer.
pub(crate) fn portions(methods: &[Method]) -> Vec<usize> {
    const MOST_NARROW_ROWS: usize = 8;
    let portion = |method: &Method| match method.rows {
        ..=MOST_NARROW_ROWS => 3,
        _ => 1,
    };
    methods.iter().map(portion).collect()
}

/// The layers of the method `index`. There is at least one.
fn share(layers: usize, index: usize, portions: &[usize]) -> Range<usize> {
    let sum = |methods: usize| portions[..methods].iter().sum::<usize>();
    let [start, end] = [index, index + 1].map(|it| sum(it) * layers / sum(portions.len()));
    start..end.max(start + 1)
}

/// `method` with the nodes at `on_npu` in the export's shards, and the others on the twin. It
/// refers to files that the next call replaces.
pub(super) fn lower(
    Subject {
        context,
        npu,
        on_cpu,
        ..
    }: Subject,
    method: &Network,
    mut on_npu: Range<usize>,
) -> Result<Lowered, Error> {
    let outside = method.outside_gathers().iter();
    for gather in outside.filter_map(|name| method.graph().find(name)) {
        on_npu.start = on_npu.start.max(gather.index() + 1);
    }
    let twin = CpuTarget::new();
    let graphs = std::slice::from_ref(method.graph());
    let on_npu = OnNpu {
        positions: on_npu,
        on_cpu,
    };
    let partitioned = ptero_exir::partition(graphs, &[&on_npu, &twin], &npu.shards.cuts())?;
    let root = context.folder("check")?;
    fs::remove_dir_all(&root).map_err(Error::io("remove", &root))?;
    let mut options = npu.options;
    options.share_weights = false;
    let mut compiled = Vec::new();
    let mut packed = Vec::new();
    for (index, shard) in partitioned.shards().iter().enumerate() {
        let folder = context.folder(&format!("check/{index}"))?;
        if shard.backend_id == BACKEND_ID {
            let doing = format!("compiling {} for the emulator", method.graph().name());
            let (binary, _) = npu
                .worker
                .compile(&doing, &shard.graphs, options, &folder)?;
            compiled.push(binary);
            packed.push(None);
        } else {
            packed.push(Some(twin.preprocess(&shard.graphs, &folder)?));
        }
    }
    Ok(Lowered {
        methods: vec![method.clone()],
        partitioned,
        shards: interleave(packed, &compiled)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_method_gets_a_layer_and_every_layer_a_method() {
        for (layers, count) in (1..40).flat_map(|layers| (1..14).map(move |it| (layers, it))) {
            let portions = Vec::from_iter((0..count).map(|it| 3 - it % 2 * 2));
            let shares = Vec::from_iter((0..count).map(|it| share(layers, it, &portions)));
            assert!(shares.iter().all(|it| !it.is_empty() && it.end <= layers));
            assert!((0..layers).all(|layer| shares.iter().any(|it| it.contains(&layer))));
        }
    }
}
