//! Drives Qualcomm's compiler.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use ptero_exir::passes::expand_composites;
use ptero_exir::{Element, Graph, NodeId, Op, Partitioner, Preprocess, Preprocessed, Support};
use ptero_files::PendingFile;
use sha2::{Digest, Sha256};

use super::composite::spelling;
use super::fold_concats::fold_concats;
use super::lower::{Lowering, output_name, refusal};
use super::pad_rows::pad_rows;
use super::rules::check_node;
use super::split_gates::split_gates;
use super::split_heads::split_heads;
use super::take_turns::take_turns;
use super::{Compiled, CompiledMethod, Options, link};
use crate::api::builder::{GraphBuilder, Traffic};
use crate::api::{Context, GraphInfo, Library, Metadata, Session, SessionConfig, TensorInfo};
use crate::sys::{Custom, graph_option};
use crate::{Arch, BACKEND_ID, Error, Result, Sdk, SdkVersion, blob};

/// Validates and compiles graphs for one chip, with Qualcomm's library in this process.
pub struct Compiler {
    session: Arc<Session>,
    options: Options,
}

impl Compiler {
    /// Loads the SDK's compiler, and sets it up for the chip of `options`.
    pub fn new(sdk: &Sdk, options: Options) -> Result<Self> {
        if !(1..=3).contains(&options.optimization_level) {
            return Err(Error::Lowering {
                what: "anything".into(),
                reason: "the optimization level is 1, 2 or 3".into(),
            });
        }
        let config = SessionConfig {
            target: Some(options.soc),
            signed_process: false,
            log_info: true,
        };
        Ok(Self {
            session: Arc::new(Session::open(Library::open(sdk)?, config)?),
            options,
        })
    }

    /// The release of the loaded library.
    pub fn sdk_version(&self) -> Option<SdkVersion> {
        self.session.library.version()
    }

    /// Compiles graphs into one context binary, and writes it to a file in `work_dir`. The graphs
    /// are as [`Preprocess::preprocess`] describes them. Weights are loaded one at a time.
    pub fn compile(&self, graphs: &[Graph], work_dir: &Path) -> Result<Compiled> {
        let weight_sharing = self.options.share_weights && graphs.len() > 1;
        let context = Context::create(self.session.clone(), weight_sharing)?;
        let traffic = graphs
            .iter()
            .map(|graph| self.add_graph(&context, graph))
            .collect::<Result<Vec<_>>>()?;
        let binary = context.serialize()?;
        drop(context);

        let metadata = Metadata::read(&self.session.library, &binary)?;
        let method = |(graph, traffic): (&Graph, Traffic)| {
            Ok(CompiledMethod {
                name: graph.name().into(),
                same_as: None,
                output_order: output_order(graph, &metadata)?,
                ddr_read_bytes: traffic.read,
                ddr_write_bytes: traffic.write,
                spill_bytes: traffic.spill,
                fill_bytes: traffic.fill,
            })
        };
        let methods = graphs
            .iter()
            .zip(traffic)
            .map(method)
            .collect::<Result<_>>()?;

        let signature = Sha256::digest(&binary)
            .iter()
            .take(8)
            .fold(0, |word, byte| word << 8 | u64::from(*byte))
            >> 1;
        let header = blob::header(signature, binary.len() as u64);
        let path = work_dir.join(format!("qnn-{signature:016x}.bin"));
        let write = || {
            let mut file = PendingFile::create(&path)?;
            file.write_all(&header)?;
            file.write_all(&binary)?;
            file.commit_without_sync()
        };
        write().map_err(Error::io("write", &path))?;
        Ok(Compiled {
            blob: path,
            blob_bytes: (header.len() + binary.len()) as u64,
            soc: self.options.soc,
            sdk_version: metadata.sdk_version,
            fp16: graphs.iter().any(computes_in_floats),
            weight_sharing,
            spill_fill_bytes: metadata.spill_fill_bytes,
            methods,
        })
    }

    fn add_graph(&self, context: &Context, graph: &Graph) -> Result<Traffic> {
        let graph = &expand_composites(graph, |_, composite| Ok(spelling(composite).is_none()))?;
        for (id, _) in graph.nodes().filter(|(_, node)| node.constant().is_none()) {
            check_node(self.options.soc, graph, id).map_err(|reason| refusal(graph, id, reason))?;
        }
        let soc = self.options.soc;
        let vtcm_bytes = u64::from(soc.vtcm_mb) << 20;
        let mut graph = split_gates(&fold_concats(graph)?, vtcm_bytes)?;
        graph = take_turns(&graph, vtcm_bytes)?;
        // On v69, sibling products go wrong unless each has one head and whole tiles of rows.
        let is_v69 = soc.arch == Arch::V69;
        graph = split_heads(&graph, vtcm_bytes, is_v69)?;
        if is_v69 {
            graph = pad_rows(&graph)?;
        }
        let graph = &graph;
        let mut builder = GraphBuilder::new(context, graph.name(), &self.graph_options(graph))?;
        Lowering::new(graph, &mut builder, &self.options).whole_graph()?;
        Ok(builder.finalize()?)
    }

    fn graph_options(&self, graph: &Graph) -> Vec<Custom> {
        let level = f32::from(self.options.optimization_level).to_bits();
        let mut options = vec![
            Custom::aligned(graph_option::VTCM_MB, &[self.options.soc.vtcm_mb]),
            Custom::aligned(
                graph_option::OPTIMIZATION,
                &[graph_option::OPTIMIZATION_LEVEL, level],
            ),
        ];
        if computes_in_floats(graph) {
            options.push(Custom::aligned(
                graph_option::PRECISION,
                &[graph_option::PRECISION_FP16],
            ));
        }
        options
    }
}

fn computes_in_floats(graph: &Graph) -> bool {
    graph.nodes().any(|(_, node)| {
        node.ty.element == Element::F32
            && !matches!(node.op, Op::Input | Op::Constant(_) | Op::Convert)
    })
}

/// QNN lists a graph's outputs in an order of its own, and the runtime binds them in that order.
fn output_order(graph: &Graph, metadata: &Metadata) -> Result<Vec<usize>> {
    let names: Vec<_> = (0..graph.outputs().len())
        .map(|index| output_name(graph, index))
        .collect();
    let compiled = metadata
        .graphs
        .iter()
        .find(|compiled| compiled.name == graph.name());
    let is_complete = |compiled: &&GraphInfo| {
        compiled.inputs.len() == graph.inputs().len() && compiled.outputs.len() == names.len()
    };
    let position = |output: &TensorInfo| names.iter().position(|name| *name == output.name);
    (compiled.filter(is_complete))
        .and_then(|compiled| compiled.outputs.iter().map(position).collect())
        .ok_or_else(|| Error::Lowering {
            what: format!("`{}`", graph.name()),
            reason: "the binary has other inputs or outputs than the graph; each input must be \
                     read, and each output computed and distinct"
                .into(),
        })
}

impl Partitioner for Compiler {
    fn backend_id(&self) -> &str {
        BACKEND_ID
    }

    fn supports(&self, graph: &Graph, node: NodeId) -> Result<Support, ptero_exir::Error> {
        if let Err(reason) = check_node(self.options.soc, graph, node) {
            return Ok(Support::No(reason));
        }
        let mut validator = GraphBuilder::validator(&self.session);
        match Lowering::new(graph, &mut validator, &self.options).node(node) {
            Ok(()) => Ok(Support::Yes),
            Err(Error::Call(refusal)) => Ok(Support::No(refusal.to_string())),
            Err(Error::Lowering { reason, .. }) => Ok(Support::No(reason)),
            Err(other) => Err(ptero_exir::Error::external(other)),
        }
    }
}

/// Compiles a shard that stands alone. To let several share a spill-fill buffer, call
/// [`Compiler::compile`] on each, and then [`link`].
impl Preprocess for Compiler {
    fn preprocess(
        &self,
        graphs: &[Graph],
        work_dir: &Path,
    ) -> Result<Preprocessed, ptero_exir::Error> {
        let linked = self
            .compile(graphs, work_dir)
            .and_then(|shard| link(&[shard]));
        Ok(linked.map_err(ptero_exir::Error::external)?.remove(0))
    }
}
