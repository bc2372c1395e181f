//! What `torch.save` writes: a zip archive with one pickle, and one entry for each storage.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::sync::Arc;

use ptero_problem::problem;
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use crate::Error;
use crate::Tensors;
use crate::pickle::{Id, Object, Pickle};
use crate::stored::{ElementType, StoredTensor, View, WeightFile};

const MAX_PICKLE_BYTES: u64 = 16 << 20;
const MAX_TENSORS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 512;
const MAX_RANK: usize = 8;
/// The record that ends a zip file, with the longest comment.
const MAX_END_RECORD_BYTES: u64 = 22 + u16::MAX as u64;
/// Where training scripts put the weights, beside the optimizer's state.
const STATE_KEYS: [&str; 3] = ["model", "state_dict", "model_state_dict"];

pub(crate) fn list_tensors(file: &Arc<WeightFile>) -> Result<Tensors, Error> {
    let path = &file.path;
    let mut archive = Archive::open(file)?;
    if archive.has("byteorder") && archive.read("byteorder", 16)? != b"little" {
        return Err(Error::unsupported(path, "big-endian checkpoints"));
    }
    let bytes = archive.read("data.pkl", MAX_PICKLE_BYTES)?;
    let pickle = Pickle::parse(&bytes).map_err(|error| Error::damaged(path, error))?;
    let entries = state_dict(&pickle).ok_or_else(|| {
        Error::unsupported(
            path,
            problem!(
                "a checkpoint that holds ", describe(&pickle, pickle.root);
                "save the model's state_dict()"
            ),
        )
    })?;

    let mut tensors = Tensors::new();
    for (index, (name, value)) in entries.enumerate() {
        if index == MAX_TENSORS || name.len() > MAX_NAME_BYTES {
            return Err(Error::unsupported(
                path,
                format!(
                    "more than {MAX_TENSORS} tensors, or names of more than {MAX_NAME_BYTES} bytes"
                ),
            ));
        }
        // A step count or a note may stand beside the weights.
        if !matches!(pickle.get(value), Object::Call { .. }) {
            continue;
        }
        let record = tensor_record(&pickle, value).ok_or_else(|| {
            Error::unsupported(
                path,
                format!(
                    "the entry `{name}`, which is no plain tensor but {}",
                    describe(&pickle, value)
                ),
            )
        })?;
        let storage = archive.locate(&format!("data/{}", record.storage_key))?;
        let tensor = StoredTensor::new(
            file,
            name.into(),
            element_type(record.type_name),
            storage,
            record.view,
        )?;
        tensors.insert(name.into(), tensor);
    }
    Ok(tensors)
}

fn state_dict<'a>(pickle: &Pickle<'a>) -> Option<impl Iterator<Item = (&'a str, Id)>> {
    let nested = pickle
        .entries(pickle.root)?
        .find(|&(key, value)| STATE_KEYS.contains(&key) && pickle.entries(value).is_some());
    pickle.entries(nested.map_or(pickle.root, |(_, value)| value))
}

fn describe(pickle: &Pickle, id: Id) -> String {
    if let Object::Call { callee, .. } = *pickle.get(id)
        && let Some((module, name)) = pickle.global(callee)
    {
        return format!("a call of `{module:.80}.{name:.80}` (code in a checkpoint is never run)");
    }
    "something other than a dictionary of tensors".into()
}

struct TensorRecord<'a> {
    storage_key: &'a str,
    type_name: &'a str,
    view: View,
}

fn tensor_record<'a>(pickle: &Pickle<'a>, id: Id) -> Option<TensorRecord<'a>> {
    let torch_call = |id| {
        let Object::Call { callee, arguments } = *pickle.get(id) else {
            return None;
        };
        let ("torch._utils", function) = pickle.global(callee)? else {
            return None;
        };
        Some((function, pickle.sequence(arguments)?))
    };
    let (function, arguments) = match torch_call(id)? {
        ("_rebuild_parameter" | "_rebuild_parameter_with_state", &[tensor, ..]) => {
            torch_call(tensor)?
        }
        call => call,
    };
    let &[
        storage,
        offset,
        shape,
        strides,
        _requires_grad,
        _hooks,
        ref rest @ ..,
    ] = arguments
    else {
        return None;
    };
    let Object::Persistent(storage) = *pickle.get(storage) else {
        return None;
    };
    let &[_tag, storage_class, key, ..] = pickle.sequence(storage)? else {
        return None;
    };
    // A further argument would be flags that negate or conjugate the values.
    let element_type = match (function, rest) {
        ("_rebuild_tensor_v2", []) => storage_class,
        ("_rebuild_tensor_v3", &[dtype]) => dtype,
        _ => return None,
    };
    let sizes = |id| -> Option<Vec<usize>> {
        let items = pickle
            .sequence(id)
            .filter(|items| items.len() <= MAX_RANK)?;
        items.iter().map(|&item| pickle.size(item)).collect()
    };
    let view = View {
        offset: pickle.size(offset)?,
        shape: sizes(shape)?,
        strides: sizes(strides)?,
    };
    (view.shape.len() == view.strides.len()).then_some(TensorRecord {
        storage_key: pickle.text(key).filter(|key| key.len() <= MAX_NAME_BYTES)?,
        type_name: pickle.global(element_type)?.1,
        view,
    })
}

fn element_type(name: &str) -> Result<ElementType, String> {
    match name {
        "FloatStorage" | "float32" => Ok(ElementType::F32),
        "HalfStorage" | "float16" => Ok(ElementType::F16),
        "BFloat16Storage" | "bfloat16" => Ok(ElementType::Bf16),
        "CharStorage" | "int8" => Ok(ElementType::I8),
        other => Err(format!("{other:.80}")),
    }
}

struct Archive<'a> {
    file: &'a WeightFile,
    zip: ZipArchive<BufReader<&'a File>>,
    /// The folder that holds every entry, with its slash.
    folder: String,
}

impl<'a> Archive<'a> {
    fn open(file: &'a WeightFile) -> Result<Self, Error> {
        // The zip reader would search gigabytes for the record that a cut file has lost.
        let tail_length = file.length.min(MAX_END_RECORD_BYTES);
        let tail = file.read_bytes(file.length - tail_length, tail_length as usize)?;
        if !tail.windows(4).any(|bytes| bytes == b"PK\x05\x06") {
            return Err(file.truncated("the directory that ends a zip archive is missing"));
        }
        let zip = ZipArchive::new(BufReader::new(&file.handle))
            .map_err(|error| Error::damaged(&file.path, error))?;
        let folder = zip
            .file_names()
            .find_map(|name| name.strip_suffix("/data.pkl"))
            .map(|folder| format!("{folder}/"));
        let folder = folder.ok_or_else(|| Error::wrong_kind(&file.path, problem!("a zip archive, but no PyTorch checkpoint"; "if it holds a model's folder, unpack it")))?;
        Ok(Self { file, zip, folder })
    }

    fn has(&self, name: &str) -> bool {
        self.zip
            .index_for_name(&format!("{}{name}", self.folder))
            .is_some()
    }

    /// Where an entry's bytes are in the file.
    fn locate(&mut self, name: &str) -> Result<Range<u64>, Error> {
        let path = &self.file.path;
        let index = self.zip.index_for_name(&format!("{}{name}", self.folder));
        let entry = index
            .ok_or(ZipError::FileNotFound)
            .and_then(|index| self.zip.by_index_raw(index))
            .map_err(|error| Error::damaged(path, format!("`{name}`: {error}")))?;
        if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
            return Err(Error::unsupported(
                path,
                problem!("compressed or encrypted checkpoints"; "use the file as torch.save wrote it"),
            ));
        }
        Ok(entry.data_start()..entry.data_start().saturating_add(entry.compressed_size()))
    }

    fn read(&mut self, name: &str, limit: u64) -> Result<Vec<u8>, Error> {
        let Range { start, end } = self.locate(name)?;
        if end - start > limit {
            return Err(Error::damaged(
                &self.file.path,
                format!("`{name}` has more than {limit} bytes"),
            ));
        }
        self.file.read_bytes(start, (end - start) as usize)
    }
}
