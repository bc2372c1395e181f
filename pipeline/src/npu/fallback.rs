//! Leaves to the CPU the nodes that the NPU does not take.

use std::ops::Range;

use ptero_backend_qnn::BACKEND_ID;
use ptero_exir::{Graph, NodeId, Partitioner, Support};

use crate::error::Error;
use crate::kind::{Context, Kind};
use crate::network::Network;
use crate::plan::Npu;
use crate::report::CpuNode;
use crate::twin::graphs;

/// Takes the nodes at some positions, but for those that are the CPU's. It loads no library, as
/// each shard is validated where it is compiled.
pub(super) struct OnNpu<'a> {
    pub positions: Range<usize>,
    pub on_cpu: &'a [CpuNode],
}

impl Partitioner for OnNpu<'_> {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<Support, ptero_exir::Error> {
        let refused = self.on_cpu.iter().find(|it| it.name == graph[node].name);
        Ok(match refused {
            Some(refused) => Support::No(refused.reason.clone()),
            None if self.positions.contains(&node.index()) => Support::Yes,
            None => Support::No("it is the twin's".into()),
        })
    }
}

/// Asks Qualcomm's library about each node, if the kind allows the CPU to step in. The CPU computes
/// only on codes, so it cannot for fp16.
pub(super) fn refused_nodes(
    kind: &dyn Kind,
    context: Context,
    npu: &Npu,
    methods: &[Network],
) -> Result<Vec<CpuNode>, Error> {
    if !kind.may_use_cpu() || context.plan.recipe.quantization().is_none() {
        return Ok(Vec::new());
    }
    let folder = context.folder("validate")?;
    let refused = npu
        .worker
        .validate(&graphs(methods), npu.options, &folder)?;
    if let [first, ..] = &refused[..] {
        context.log.warn(format!(
            "the NPU does not take {} of the nodes, such as `{}` ({}). They run on the CPU, which \
             costs time, and only ptero's runtime can run such a file",
            refused.len(),
            first.name,
            first.reason
        ));
    }
    Ok(refused)
}
