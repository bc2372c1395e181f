//! Opens an archive, and says what its program takes.

mod entries;
pub(crate) mod schema;
pub(crate) mod sizes;
mod stored;

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ptero_exir::Constant;
use ptero_problem::problem;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::schema::{Argument, Dtype, InputSpec, Program, StoredTensor, StoredTensors, Symbolic};
use self::sizes::Symbols;
use crate::error::{Error, Refusal, Result};

/// The major version of the program's schema. Minor versions only add to it.
const SCHEMA_VERSION: u64 = 8;

/// A file that `torch.export.save` wrote.
#[derive(Debug)]
pub struct Archive {
    pub(crate) path: PathBuf,
    pub(crate) program: Program,
    inputs: Vec<Input>,
    file: Arc<File>,
    entries: HashMap<String, Range<u64>>,
    /// Their paths are those of entries.
    stored: HashMap<String, StoredTensor>,
}

/// A tensor that the program takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// The name of its argument of `forward`, as PyTorch spells it in the graph.
    pub name: String,
    /// What it holds.
    pub kind: Kind,
    /// The shape of the example that the model was exported with.
    pub shape: Vec<usize>,
    /// Whether that shape has a dynamic size.
    pub is_dynamic: bool,
}

/// What a tensor's elements are. Each kind includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// 0 or 1.
    Boolean,
    /// Whole numbers.
    Integer,
    /// Any numbers.
    Real,
}

impl Kind {
    pub(crate) fn of(dtype: Dtype) -> Result<Self> {
        match dtype {
            Dtype::BOOL => Ok(Self::Boolean),
            Dtype::U8 | Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Ok(Self::Integer),
            Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64 => Ok(Self::Real),
            _ => Err(stored::UNKNOWN_TYPE.into()),
        }
    }
}

impl Archive {
    /// Verifies the file's checksums, and parses its program.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        // Opening a pipe would wait for a writer.
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            let problem = problem!("it is no file"; entries::SAVE_IT);
            return Err(Error::archive(path, problem));
        }
        let file = File::open(path).map_err(|cause| Error::Io {
            path: path.into(),
            cause,
        })?;
        let entries = entries::list(path, &file)?;
        let read = |name: &str| match entries.get(name) {
            Some(place) => entries::read(path, &file, place.clone()),
            None => Err(Error::damaged(path, format!("it lacks `{name}`"))),
        };
        if read("archive_format")? != b"pt2" || read("archive_version")? != b"0" {
            return Err(too_new(path, "a later format of archive"));
        } else if entries.contains_key("byteorder") && read("byteorder")? != b"little" {
            return Err(Error::archive(path, problem!("the archive is big-endian")));
        }
        let model = only_model(path, &entries)?;
        let json = read(&format!("models/{model}.json"))?;
        check_version(path, &json)?;
        let program = parse(path, &json)?;
        if entries.contains_key(&format!("data/weights/{model}.pt")) {
            return Err(Error::archive(path, entries::too_old()));
        }
        let mut stored = HashMap::new();
        for folder in ["weights", "constants"] {
            let json = read(&format!("data/{folder}/{model}_{folder}_config.json"))?;
            for (name, mut tensor) in parse::<StoredTensors>(path, &json)?.config {
                tensor.path_name = format!("data/{folder}/{}", tensor.path_name);
                stored.insert(name, tensor);
            }
        }
        let inputs = inputs(&program).map_err(|Refusal(reason)| {
            Error::archive(path, problem!("ptero cannot take an input: {reason}"))
        })?;
        Ok(Self {
            path: path.into(),
            program,
            inputs,
            file: Arc::new(file),
            entries,
            stored,
        })
    }

    /// The tensors that the program takes, in order.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    pub(crate) fn constant(&self, name: &str) -> Result<Constant> {
        let lacking = || Refusal(format!("the archive lacks the data of `{name}`"));
        let stored = self.stored.get(name).ok_or_else(lacking)?;
        let Some(meta) = stored.tensor_meta.as_ref().filter(|_| !stored.use_pickle) else {
            return Err(
                "it is no plain tensor, as after quantizing; export the float model".into(),
            );
        };
        let storage = self.entries.get(&stored.path_name).ok_or_else(lacking)?;
        stored::constant(&self.file, storage.clone(), meta)
    }
}

/// Whether `path` is named as an archive, or starts as one does.
pub fn is_archive(path: &Path) -> bool {
    const FIRST_FOLDER: &[u8] = b"/data/weights/";
    let mut start = [0; 512];
    let is_read =
        path.is_file() && File::open(path).is_ok_and(|mut it| it.read_exact(&mut start).is_ok());
    let has_weights = start
        .windows(FIRST_FOLDER.len())
        .any(|it| it == FIRST_FOLDER);
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case("pt2"))
        || is_read && start.starts_with(b"PK") && has_weights
}

fn parse<T: DeserializeOwned>(path: &Path, json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|error| Error::damaged(path, error))
}

fn too_new(path: &Path, what: &str) -> Error {
    let problem = problem!(
        "it has {what}, which this ptero cannot read"; "update ptero, or export with PyTorch 2.15"
    );
    Error::archive(path, problem)
}

/// The version is read first, as a later schema may give the other keys other types.
fn check_version(path: &Path, json: &[u8]) -> Result<(), Error> {
    #[derive(Deserialize)]
    struct Version {
        major: u64,
    }
    #[derive(Deserialize)]
    struct Versioned {
        schema_version: Version,
    }
    match parse::<Versioned>(path, json)?.schema_version.major {
        SCHEMA_VERSION => Ok(()),
        ..SCHEMA_VERSION => Err(Error::archive(path, entries::too_old())),
        later => Err(too_new(
            path,
            &format!("version {later} of PyTorch's schema"),
        )),
    }
}

fn only_model<'a>(path: &Path, entries: &'a HashMap<String, Range<u64>>) -> Result<&'a str, Error> {
    let model = |name: &'a String| name.strip_prefix("models/")?.strip_suffix(".json");
    match Vec::from_iter(entries.keys().filter_map(model))[..] {
        [only] => Ok(only),
        ref all => {
            let count = all.len();
            let problem =
                problem!("it holds {count} exported programs, and not one"; entries::SAVE_IT);
            Err(Error::archive(path, problem))
        }
    }
}

fn inputs(program: &Program) -> Result<Vec<Input>> {
    let module = &program.graph_module;
    let example = |size: &Symbolic| match size {
        Symbolic::Expression {
            hint: Some(hint), ..
        } => Symbols::default().size(hint),
        fixed => Symbols::default().size(fixed),
    };
    let mut inputs = Vec::new();
    for spec in &module.signature.input_specs {
        if let InputSpec::UserInput {
            arg: Argument::Tensor(named),
        } = spec
        {
            let meta = module.graph.tensor_values.get(&named.name);
            let meta = meta.ok_or("the archive does not describe it")?;
            let is_dynamic = |size| !matches!(size, &Symbolic::Number(_));
            inputs.push(Input {
                name: named.name.clone(),
                kind: Kind::of(meta.dtype)?,
                shape: meta.sizes.iter().map(example).collect::<Result<_>>()?,
                is_dynamic: meta.sizes.iter().any(is_dynamic),
            });
        }
    }
    Ok(inputs)
}
