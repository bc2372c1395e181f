//! Cuts methods into runs of nodes that one backend takes.

use std::collections::{BTreeSet, HashSet};

use super::{Partitioner, Support};
use crate::passes::expand_composites;
use crate::{Error, Graph, NodeId, Problem, verify};

/// Methods, and the shards into which they were cut.
#[derive(Clone, Debug)]
pub struct Partitioned {
    methods: Vec<Graph>,
    shards: Vec<Shard>,
}

impl Partitioned {
    /// The whole methods.
    pub fn methods(&self) -> &[Graph] {
        &self.methods
    }

    /// The shards, in the order in which they run.
    pub fn shards(&self) -> &[Shard] {
        &self.shards
    }
}

/// One partition of every method, all for the same backend.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shard {
    /// The position of the partitioner that took it.
    pub partitioner: usize,
    /// That partitioner's backend.
    pub backend_id: String,
    /// One standalone graph for each method, named after it. Nodes keep their names, and inputs
    /// and outputs are in the order of the method's nodes.
    pub graphs: Vec<Graph>,
}

/// [Verifies](verify) the methods and cuts them into shards.
///
/// Each node goes to the first partitioner that takes it, and neighbouring nodes with the same
/// partitioner form a partition. A partition also ends **after** each node named in `cuts`. Nodes
/// that no output depends on are left out, and a composite that nobody takes is replaced with its
/// body. All methods must end up with the same sequence of backends.
///
/// # Errors
/// [`Error::Unsupported`] lists the nodes that nobody takes, with each backend's reason.
pub fn partition(
    methods: &[Graph],
    partitioners: &[&dyn Partitioner],
    cuts: &[&str],
) -> Result<Partitioned, Error> {
    verify(methods)?;
    let expand =
        |graph| expand_composites(graph, |id, _| Ok(choose(graph, id, partitioners)?.is_err()));
    let methods = methods.iter().map(expand).collect::<Result<Vec<_>, _>>()?;
    let mut problems = Vec::new();
    let runs = methods
        .iter()
        .map(|graph| find_runs(graph, partitioners, cuts, &mut problems))
        .collect::<Result<Vec<_>, _>>()?;
    if !problems.is_empty() {
        return Err(Error::Unsupported { problems });
    }

    let backend_id = |run: &Run| partitioners[run.partitioner].backend_id();
    let new_shard = |run: &Run| Shard {
        partitioner: run.partitioner,
        backend_id: backend_id(run).to_owned(),
        graphs: Vec::new(),
    };
    let mut shards: Vec<Shard> = runs.iter().take(1).flatten().map(new_shard).collect();
    for (graph, own) in methods.iter().zip(&runs) {
        if !own
            .iter()
            .map(|run| run.partitioner)
            .eq(shards.iter().map(|shard| shard.partitioner))
        {
            let list = |runs: &[Run]| runs.iter().map(backend_id).collect::<Vec<_>>().join(", ");
            return Err(Error::lowering(format!(
                "all methods need the same partitions, but `{}` has [{}] and `{}` has [{}]",
                methods[0].name(),
                list(&runs[0]),
                graph.name(),
                list(own),
            )));
        }
        let exported = exported(graph, own);
        for (shard, run) in shards.iter_mut().zip(own) {
            let outputs: Vec<NodeId> = run.nodes.intersection(&exported).copied().collect();
            shard.graphs.push(graph.subgraph(&run.nodes, &outputs)?);
        }
    }
    Ok(Partitioned { methods, shards })
}

/// The computed nodes of one partition.
struct Run {
    partitioner: usize,
    nodes: BTreeSet<NodeId>,
}

fn find_runs(
    graph: &Graph,
    partitioners: &[&dyn Partitioner],
    cuts: &[&str],
    refused: &mut Vec<Problem>,
) -> Result<Vec<Run>, Error> {
    let find = |name: &&str| {
        graph.find(name).ok_or_else(|| {
            Error::lowering(format!(
                "`{}` has no node `{name}` to cut after",
                graph.name()
            ))
        })
    };
    let cuts: HashSet<NodeId> = cuts.iter().map(find).collect::<Result<_, _>>()?;
    let live = graph.ancestors(graph.outputs());
    let mut runs: Vec<Run> = Vec::new();
    let mut is_open = false;
    for (id, node) in graph.nodes() {
        if live.contains(&id) && !node.inputs.is_empty() {
            match (choose(graph, id, partitioners)?, runs.last_mut()) {
                (Ok(partitioner), Some(run)) if is_open && run.partitioner == partitioner => {
                    run.nodes.insert(id);
                }
                (Ok(partitioner), _) => runs.push(Run {
                    partitioner,
                    nodes: [id].into(),
                }),
                (Err(problem), _) => refused.push(problem),
            }
            is_open = true;
        }
        is_open &= !cuts.contains(&id);
    }
    Ok(runs)
}

/// The first partitioner that takes a node, or the reasons of all.
fn choose(
    graph: &Graph,
    id: NodeId,
    partitioners: &[&dyn Partitioner],
) -> Result<Result<usize, Problem>, Error> {
    let mut message = format!("{} giving {}", graph[id].op.name(), graph[id].ty);
    for (index, partitioner) in partitioners.iter().enumerate() {
        match partitioner.supports(graph, id)? {
            Support::Yes => return Ok(Ok(index)),
            Support::No(reason) => message += &format!("; {}: {reason}", partitioner.backend_id()),
        }
    }
    Ok(Err(Problem::new(graph, Some(&graph[id]), message)))
}

/// The values that the caller gets, or that are read outside the run that makes them.
fn exported(graph: &Graph, runs: &[Run]) -> BTreeSet<NodeId> {
    let mut values: BTreeSet<NodeId> = graph.outputs().iter().copied().collect();
    for run in runs {
        let read = run.nodes.iter().flat_map(|&id| &graph[id].inputs);
        values.extend(read.filter(|input| !run.nodes.contains(input)));
    }
    values
}
