//! What is in a program, read without any backend.

mod data;
mod summary;
mod xnnpack;

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use ptero_backend_qnn::{Description, Wrapper};
use ptero_dialect::Dialect;
use ptero_runtime::schema::{self, BackendDelegate, ExecutionPlan, Value};
use ptero_runtime::{MethodMeta, Program, TensorInfo};
use ptero_tokenizer::ChatTemplate;
use serde::Serialize;

use crate::decoder::Contract;
use crate::model::load_tokenizer;
use crate::{DialectSummary, Error, Manifest};
pub(crate) use data::{data_keys, describe_xnnpack, needs_data_file, with_data};
pub(crate) use summary::Size;
pub use xnnpack::XnnpackInfo;

/// A description of a `.pte` file. It displays as a summary, and serializes in full.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The file's length.
    pub file_bytes: u64,
    /// The ids of the backends that it needs.
    pub backends: Vec<String>,
    /// The chip that it was made for.
    pub soc: Option<String>,
    /// That chip's NPU generation, such as `v75`.
    pub arch: Option<String>,
    /// The QNN release that compiled it, which is also the oldest that loads it.
    pub sdk_version: Option<String>,
    /// The ExecuTorch releases that write this layout.
    pub executorch_releases: Option<&'static str>,
    /// How its language model is called, if it has one.
    pub language_model: Option<LanguageModelInfo>,
    /// What ptero's exporter recorded: recipe, measured quality and more.
    pub manifest: Option<Manifest>,
    /// How its model writes tool calls and reasoning, if it has a chat template.
    pub dialect: Option<DialectSummary>,
    /// The methods that compute something.
    pub methods: Vec<MethodInfo>,
    /// What the other methods return.
    pub metadata: serde_json::Map<String, serde_json::Value>,
    /// The size in bytes of the named data under each key.
    pub named_data: std::collections::BTreeMap<String, u64>,
    /// The size of all delegates' blobs, with shared ones counted once.
    pub delegate_bytes: u64,
    /// Whether some of its weights are in a `.ptd` file.
    pub needs_data_file: bool,
    /// What its XNNPACK delegates hold, if it has any.
    pub xnnpack: Option<XnnpackInfo>,
    /// What could not be read.
    pub problems: Vec<String>,
}

/// The calling contract of a language model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LanguageModelInfo {
    /// `hybrid`, `kv`, `prefill`, or `stateful` for `forward(tokens, input_pos)`.
    pub mode: &'static str,
    /// The most tokens that it holds.
    pub context: usize,
    /// Every length that it has methods for, ascending.
    pub contexts: Vec<usize>,
    /// The most tokens in one call for a prompt.
    pub prefill: Option<usize>,
    /// The number of logits at each position.
    pub vocab_size: usize,
    /// The width of a cached value, if the runner keeps the cache.
    pub cache_bits: Option<usize>,
    /// Whether each head has its own cache tensors, not each layer.
    pub cache_per_head: bool,
    /// The size of that cache.
    pub cache_bytes: u64,
    /// The attention mask's rank, if the runner supplies one.
    pub mask_rank: Option<usize>,
    /// Whether tensors of integers are declared as `f32`.
    pub integers_declared_as_f32: bool,
}

/// A method that computes something.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MethodInfo {
    /// Its name.
    pub name: String,
    /// The declared type and shape of each input, such as `i32[1, 32]`.
    pub inputs: Vec<String>,
    /// The same for its outputs.
    pub outputs: Vec<String>,
    /// The operators that it runs outside its delegates.
    pub operators: Vec<String>,
    /// Its compiled parts. More than one are shards.
    pub delegates: Vec<DelegateInfo>,
    /// The memory that it plans for itself.
    pub planned_bytes: u64,
}

/// A compiled part of a method.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DelegateInfo {
    /// The backend's id.
    pub backend: String,
    /// The size of its blob.
    pub bytes: u64,
    /// More, if it is a readable QNN delegate.
    pub qnn: Option<QnnInfo>,
}

/// A QNN context binary and its options.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QnnInfo {
    /// Whether it is a DLC, a graph that is prepared on the device.
    pub prepared_on_device: bool,
    /// The binary's size, without its wrapper.
    pub binary_bytes: u64,
    /// What is around it.
    pub wrapper: &'static str,
    /// The compiler's build id.
    pub sdk_build: Option<String>,
    /// The on-chip memory that it was planned for.
    pub vtcm_mb: u32,
    /// Whether its graphs share their weights.
    pub weight_sharing: bool,
    /// The size of the spill-fill buffer that the shards share.
    pub spill_fill_bytes: u64,
}

/// Describes a file. This needs no SDK, and reads only a few pages of each blob.
pub fn inspect(path: impl AsRef<Path>) -> Result<Inspection, Error> {
    let program = open(path.as_ref())?;
    let mut problems = BTreeSet::new();
    let manifest = Manifest::of(&program).unwrap_or_else(|error| {
        problems.insert(error.to_string());
        None
    });
    let mut first_qnn = None;
    let mut describe = |delegate: &BackendDelegate| {
        let qnn = describe_qnn(&program, delegate).and_then(|described| {
            let described = described.map_err(|error| problems.insert(error.to_string()));
            described.ok()
        });
        first_qnn = first_qnn.take().or(qnn.clone());
        DelegateInfo {
            backend: delegate.id.clone(),
            bytes: program.data(delegate.blob).len() as u64,
            qnn: qnn.map(QnnInfo::from),
        }
    };
    let (constant, computing): (Vec<_>, Vec<_>) =
        program.methods().iter().partition(|it| it.is_metadata());
    let mut methods = Vec::new();
    for plan in computing {
        let meta = MethodMeta::new(&program, &plan.name)?;
        let shapes = |infos: &[TensorInfo]| infos.iter().map(ToString::to_string).collect();
        methods.push(MethodInfo {
            inputs: shapes(&meta.inputs),
            outputs: shapes(&meta.outputs),
            operators: plan.operators.iter().map(ToString::to_string).collect(),
            delegates: plan.delegates.iter().map(&mut describe).collect(),
            planned_bytes: meta.planned_bytes,
            name: meta.name,
        });
    }
    let contract = Contract::detect(&program).ok();
    let backends: BTreeSet<_> = delegates(&program).map(|it| it.id.clone()).collect();
    let (qnn, stated) = (first_qnn.as_ref(), manifest.as_ref());
    let named_len = |key: &str| Some((key.into(), program.named_data(key)?.len() as u64));
    Ok(Inspection {
        file_bytes: program.file_len(),
        backends: backends.into_iter().collect(),
        soc: (qnn.map(|it| it.spec.soc.to_string())).or_else(|| stated?.soc.clone()),
        arch: qnn.map(|it| it.spec.soc.arch.to_string()),
        sdk_version: (qnn.and_then(|it| Some(it.sdk_version?.to_string())))
            .or_else(|| stated?.sdk_version.clone()),
        executorch_releases: qnn.map(|it| releases(it, contract.as_ref())),
        language_model: contract.as_ref().map(LanguageModelInfo::of),
        dialect: stated.and_then(|manifest| dialect(&program, manifest)),
        manifest,
        methods,
        metadata: (constant.iter().map(|it| (it.name.clone(), constants(it)))).collect(),
        named_data: program.named_data_keys().filter_map(named_len).collect(),
        delegate_bytes: delegate_bytes(&program),
        needs_data_file: needs_data_file(&program),
        xnnpack: XnnpackInfo::of(&program, &mut problems),
        problems: problems.into_iter().collect(),
    })
}

fn dialect(program: &Program, manifest: &Manifest) -> Option<DialectSummary> {
    let template = ChatTemplate::new(manifest.chat_template.clone()?).ok()?;
    let tokenizer = load_tokenizer(program, None, manifest.vocab_size as usize)
        .ok()
        .flatten();
    Some(Dialect::of_model(&template, tokenizer.as_ref(), &manifest.stop_ids).summary())
}

/// Opens a file to describe it, without reading its weights.
pub(crate) fn open(path: &Path) -> Result<Program, Error> {
    Program::open_unverified(path).map_err(in_file(path))
}

/// Opens a file to run it.
pub(crate) fn open_verified(path: &Path) -> Result<Program, Error> {
    Program::open(path).map_err(in_file(path))
}

fn in_file(path: &Path) -> impl FnOnce(schema::Error) -> Error {
    let path = path.to_owned();
    |cause| Error::Program { path, cause }
}

/// Every method's delegates, each blob once.
pub(crate) fn delegates(program: &Program) -> impl Iterator<Item = &BackendDelegate> {
    let mut seen = HashSet::new();
    let all = program.methods().iter().flat_map(|plan| &plan.delegates);
    all.filter(move |delegate| seen.insert((delegate.blob, &delegate.id)))
}

pub(crate) fn delegate_bytes(program: &Program) -> u64 {
    let sizes = delegates(program).map(|delegate| program.data(delegate.blob).len() as u64);
    sizes.fold(0, u64::saturating_add)
}

/// `None` for another backend's delegate.
pub(crate) fn describe_qnn(
    program: &Program,
    delegate: &BackendDelegate,
) -> Option<ptero_backend_qnn::Result<Description>> {
    (delegate.id == ptero_backend_qnn::BACKEND_ID)
        .then(|| ptero_backend_qnn::describe(&program.data(delegate.blob), &delegate.compile_specs))
}

/// The delegate's layout has not changed since 1.2, but the model's contract has.
fn releases(qnn: &Description, contract: Option<&Contract>) -> &'static str {
    let signature = contract.and_then(|contract| contract.signatures().next());
    match signature.filter(|_| qnn.wrapper == Wrapper::PaddedHeader) {
        Some(signature) if signature.mask_rank == 4 => "1.4 and later",
        Some(signature) if signature.mask_rank == 3 => "1.2 to 1.3",
        _ => qnn.executorch_releases(),
    }
}

fn constants(plan: &ExecutionPlan) -> serde_json::Value {
    let json = |&index: &usize| match &plan.values[index] {
        Value::Int(value) => (*value).into(),
        Value::Bool(value) => (*value).into(),
        Value::Double(value) => (*value).into(),
        // A file may return one long string many times over.
        Value::String(value) => value.chars().take(256).collect::<String>().into(),
        Value::Tensor(tensor) => tensor.to_string().into(),
        _ => serde_json::Value::Null,
    };
    match &plan.outputs[..] {
        [only] => json(only),
        several => several.iter().map(json).collect(),
    }
}

impl LanguageModelInfo {
    fn of(contract: &Contract) -> Self {
        let first = contract.signatures().next();
        let shorter = contract.others.iter().map(|it| it.context());
        let contexts = BTreeSet::from_iter(shorter.chain([contract.context]));
        let cache = first.and_then(|signature| signature.cache);
        let mask_rank = first.map(|it| it.mask_rank).filter(|&rank| rank > 0);
        Self {
            mode: match (&contract.decode, &contract.prefill) {
                _ if first.is_some_and(|it| it.keeps_own_cache()) => "stateful",
                (Some(_), Some(_)) => "hybrid",
                (Some(_), None) => "kv",
                (None, _) => "prefill",
            },
            context: contract.context,
            contexts: Vec::from_iter(contexts),
            prefill: (contract.prefill.as_ref())
                .or(first.filter(|it| it.keeps_own_cache() && it.width > 1))
                .map(|signature| signature.width),
            vocab_size: contract.vocab,
            cache_bits: cache.map(|(scalar, _)| 8 * scalar.size()),
            cache_per_head: cache.is_some_and(|(_, rank)| rank == 3),
            cache_bytes: contract.state_bytes(),
            mask_rank,
            integers_declared_as_f32: first.is_some_and(|signature| signature.misdeclared),
        }
    }
}

impl From<Description> for QnnInfo {
    fn from(description: Description) -> Self {
        Self {
            prepared_on_device: description.is_dlc,
            binary_bytes: description.binary_bytes,
            wrapper: match description.wrapper {
                Wrapper::Bare => "no wrapper",
                Wrapper::FlatBuffer => "FlatBuffer wrapper",
                Wrapper::ShortHeader => "20-byte header",
                Wrapper::PaddedHeader => "256-byte header",
                _ => "another wrapper",
            },
            sdk_build: description.sdk_build,
            vtcm_mb: description.spec.soc.vtcm_mb,
            weight_sharing: description.spec.weight_sharing,
            spill_fill_bytes: description.spec.spill_fill_bytes,
        }
    }
}
