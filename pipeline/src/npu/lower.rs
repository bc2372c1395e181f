//! Lowers a network for the NPU, shard by shard.

use std::path::Path;

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::BACKEND_ID;
use ptero_backend_qnn::export::{Compiled, link};
use ptero_exir::{Graph, HostGather, Partitioner, Preprocess};

use super::Subject;
use super::fallback::OnNpu;
use crate::error::Error;
use crate::plan::Npu;
use crate::twin::{Lowered, graphs};

/// A network for the NPU, and what the compiler said of its shards.
pub(super) struct Compilation {
    pub lowered: Lowered,
    pub shards: Vec<Compiled>,
    /// The most memory that one compilation took, if it had a process of its own.
    pub peak_memory: Option<u64>,
}

pub(super) fn compile(
    Subject {
        context,
        npu,
        methods,
        on_cpu,
        ..
    }: Subject,
) -> Result<Compilation, Error> {
    let hosts = Vec::from_iter(npu.host_gathers.iter().map(|it| HostGather::of(it)));
    let mut partitioners = Vec::from_iter(hosts.iter().map(|it| it as &dyn Partitioner));
    let positions = 0..usize::MAX;
    let on_npu = OnNpu { positions, on_cpu };
    let cpu = CpuTarget::new();
    partitioners.extend([&on_npu as &dyn Partitioner, &cpu]);
    let partitioned = ptero_exir::partition(&graphs(methods), &partitioners, &npu.shards.cuts())?;
    let on_npu = partitioned.shards().iter();
    let count = on_npu.filter(|it| it.backend_id == BACKEND_ID).count();
    let mut on_host = Vec::new();
    let mut shards = Vec::new();
    let mut peak_memory = None;
    for (index, shard) in partitioned.shards().iter().enumerate() {
        let folder = context.folder(&format!("shard{index}"))?;
        if shard.backend_id == cpu.backend_id() {
            on_host.push(Some(cpu.preprocess(&shard.graphs, &folder)?));
            continue;
        } else if let Some(host) = hosts.get(shard.partitioner) {
            on_host.push(Some(host.preprocess(&shard.graphs, &folder)?));
            continue;
        }
        let number = shards.len() + 1;
        let doing = format!(
            "compiling shard {number} of {count} for {}",
            npu.options.soc
        );
        let (compiled, memory) = compile_each_shape(npu, &doing, &shard.graphs, &folder)?;
        on_host.push(None);
        shards.push(compiled);
        peak_memory = peak_memory.max(memory);
        context.log.progress(number as f64 / count as f64);
    }
    let lowered = Lowered {
        methods: methods.to_vec(),
        partitioned,
        shards: interleave(on_host, &shards)?,
    };
    Ok(Compilation {
        lowered,
        shards,
        peak_memory,
    })
}

/// Links the NPU's shards, and puts them into the gaps between the `others`.
pub(super) fn interleave(
    others: Vec<Option<ptero_exir::Preprocessed>>,
    on_npu: &[Compiled],
) -> Result<Vec<ptero_exir::Preprocessed>, Error> {
    let mut linked = link(on_npu)?.into_iter();
    let shards = others.into_iter();
    Ok(shards
        .filter_map(|it| it.or_else(|| linked.next()))
        .collect())
}

/// Methods whose shard has one shape share its graph, as those that differ only in their cache do
/// for the head. The first of them has it.
fn compile_each_shape(
    npu: &Npu,
    doing: &str,
    graphs: &[Graph],
    folder: &Path,
) -> Result<(Compiled, Option<u64>), Error> {
    let mut distinct: Vec<Graph> = Vec::new();
    let mut index_of = |graph: &Graph| {
        let known = distinct.iter().position(|it| have_one_shape(it, graph));
        known.unwrap_or_else(|| {
            distinct.push(graph.clone());
            distinct.len() - 1
        })
    };
    let indices: Vec<usize> = graphs.iter().map(&mut index_of).collect();
    let (mut compiled, memory) = npu.worker.compile(doing, &distinct, npu.options, folder)?;
    let method = |(graph, index): (&Graph, usize)| {
        let mut method = compiled.methods[index].clone();
        let owner = std::mem::replace(&mut method.name, graph.name().into());
        method.same_as = Some(owner).filter(|owner| owner != graph.name());
        method
    };
    compiled.methods = graphs.iter().zip(indices).map(method).collect();
    Ok((compiled, memory))
}

/// For the same shard of two methods, which have the same weights and operators.
fn have_one_shape(a: &Graph, b: &Graph) -> bool {
    let [a, b] = [a, b].map(|graph| graph.nodes().map(|(_, node)| (&node.name, &node.ty)));
    a.eq(b)
}
