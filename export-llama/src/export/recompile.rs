//! Compiles a method once more, as the emulator cannot load weights that methods share.
//!
//! Every method of a large model would cost too much. Then the methods divide the layers among
//! themselves, and each runs its other layers on the twin: the emulator still sees every method and
//! every weight, for the price of one whole method.

use std::fs;
use std::ops::Range;
use std::path::Path;

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::BACKEND_ID;
use ptero_backend_qnn::export::link;
use ptero_exir::{Graph, NodeId, Partitioner, Preprocess, Support};
use ptero_runtime::schema::ProgramBuilder;

use super::emulator::Subject;
use super::lengths::{DECODE_METHOD, Lengths, PREFILL_METHOD};
use super::program;
use super::size::Budget;
use crate::Error;
use crate::decoder::{self, Shape, names};

const WHOLE_METHODS: Budget = Budget {
    weight_reads: 1e8,
    least: 0,
};

/// The nodes at these positions. Each is validated where it is compiled.
struct OnNpu(Range<usize>);

impl Partitioner for OnNpu {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, _: &Graph, node: NodeId) -> Result<Support, ptero_exir::Error> {
        Ok(match self.0.contains(&node.index()) {
            true => Support::Yes,
            false => Support::No("it is the twin's".into()),
        })
    }
}

/// Writes a program with only the method `index` to `path`. Gives the method's name there, and
/// words for the part of it that the emulator runs, unless that is all.
pub(super) fn share_of(
    subject: &Subject,
    index: usize,
    path: &Path,
) -> Result<(&'static str, String), Error> {
    let (target, count) = (subject.target, subject.methods.len());
    let (shape, layers) = (
        target.lengths.methods()[index].1,
        subject.model.checkpoint.config.layers.len(),
    );
    let name = if shape.tokens == 1 {
        DECODE_METHOD
    } else {
        PREFILL_METHOD
    };
    let method = decoder::reshape(&subject.methods[index], name, shape)?;
    let is_whole =
        target.recipe.quantize().is_none() || target.size.affordable(WHOLE_METHODS, count) == count;
    let own = if is_whole {
        0..layers
    } else {
        share(layers, index, &portions(target.lengths))
    };

    let residuals = names::residuals(layers);
    let before = |layer: usize| {
        method
            .find(&residuals[2 * layer])
            .expect("a residual")
            .index()
            + 1
    };
    let start = if own.start == 0 { 0 } else { before(own.start) };
    let end = if own.end == layers {
        method.len()
    } else {
        before(own.end)
    };
    let mut program = lower(subject, &method, start..end)?;
    program::add_metadata(&mut program, subject.model, target.lengths, &method);
    program.write_to_path(path)?;
    let part = match is_whole {
        true => String::new(),
        false => format!(
            ": layers {} to {}{}, with the rest on the twin",
            own.start,
            own.end - 1,
            if own.end == layers {
                " and the head"
            } else {
                ""
            }
        ),
    };
    Ok((name, part))
}

/// How the methods divide the layers. A wide call is slow on the emulator, so it gets fewer.
pub(super) fn portions(lengths: Lengths) -> Vec<usize> {
    const MOST_NARROW_TOKENS: usize = 8;
    let portion = |(_, shape): (_, Shape)| match shape.tokens {
        ..=MOST_NARROW_TOKENS => 3,
        _ => 1,
    };
    lengths.methods().into_iter().map(portion).collect()
}

/// The layers of the method `index`. There is at least one.
fn share(layers: usize, index: usize, portions: &[usize]) -> Range<usize> {
    let sum = |methods: usize| portions[..methods].iter().sum::<usize>();
    let [start, end] = [index, index + 1].map(|it| sum(it) * layers / sum(portions.len()));
    start..end.max(start + 1)
}

/// `method` with the nodes at `on_npu` in the export's shards, and the others on the twin. The
/// program refers to files that the next call replaces.
pub(super) fn lower(
    subject: &Subject,
    method: &Graph,
    on_npu: Range<usize>,
) -> Result<ProgramBuilder, Error> {
    let (npu, twin) = (subject.npu, CpuTarget::new());
    let partitioned = ptero_exir::partition(
        std::slice::from_ref(method),
        &[&OnNpu(on_npu), &twin],
        &npu.shards.cuts(),
    )?;
    let root = subject.scratch.folder("check")?;
    fs::remove_dir_all(&root).map_err(Error::io("remove", &root))?;
    let mut options = npu.options;
    options.share_weights = false;
    let (mut compiled, mut packed) = (Vec::new(), Vec::new());
    for (index, shard) in partitioned.shards().iter().enumerate() {
        let folder = subject.scratch.folder(&format!("check/{index}"))?;
        if shard.backend_id == BACKEND_ID {
            let doing = format!("compiling {} for the emulator", method.name());
            compiled.push(
                npu.worker
                    .compile(&doing, &shard.graphs, options, &folder)?
                    .0,
            );
            packed.push(None);
        } else {
            packed.push(Some(twin.preprocess(&shard.graphs, &folder)?));
        }
    }
    let mut linked = link(&compiled)?.into_iter();
    let shards = packed
        .into_iter()
        .filter_map(|it| it.or_else(|| linked.next()));
    Ok(ptero_exir::emit(&partitioned, shards.collect())?)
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
