//! Finds the files of weights, and lists the tensors of them all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::format::{self, Tensors};
use super::json::JsonObject;
use super::place::Place;
use super::{Error, adapter};
use crate::hub::Progress;

const INDEX_ENDING: &str = ".index.json";
const META_FIRST_PART: &str = "consolidated.00.pth";
const USUAL_NAMES: [&str; 5] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    META_FIRST_PART,
];

/// The file of weights, or the index of its shards.
pub(super) fn find(place: &Place, progress: Progress) -> Result<PathBuf, Error> {
    if let Some(path) = place.find(&USUAL_NAMES, progress)? {
        return Ok(path);
    }
    lone_checkpoint(place).ok_or_else(|| {
        place.lacks(format!(
            "weights: none of {}; if they have another name, give that file as the model",
            USUAL_NAMES.join(", ")
        ))
    })
}

fn lone_checkpoint(place: &Place) -> Option<PathBuf> {
    let Place::Folder(folder) = place else {
        return None;
    };
    let paths = folder.read_dir().ok()?.flatten().map(|entry| entry.path());
    let mut checkpoints =
        paths.filter(|path| has_checkpoint_extension(path) && !adapter::is_weights(path));
    checkpoints.next().filter(|_| checkpoints.next().is_none())
}

pub(super) fn has_checkpoint_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        ["safetensors", "pth", "pt", "gguf"]
            .iter()
            .any(|known| extension == *known)
    })
}

/// Whether the file's name is one that `transformers` gives.
pub(super) fn is_named_by_transformers(path: &Path) -> bool {
    let name = file_name(path);
    name.contains(".safetensors") || name.starts_with("pytorch_model")
}

/// The tensors of the checkpoint that `path` is, indexes, or is one shard of.
pub(super) fn list_tensors(
    place: &Place,
    path: &Path,
    progress: Progress,
) -> Result<Tensors, Error> {
    let name = file_name(path);
    if name.starts_with("consolidated.0") && path.with_file_name("consolidated.01.pth").exists() {
        return Err(Error::unsupported(
            path,
            "checkpoints split for several GPUs (consolidated.01.pth); use the model's Hugging Face weights",
        ));
    }
    if name.ends_with(INDEX_ENDING) {
        return list_shards(place, path, progress);
    }
    match index_of_shard(name).map(|index| path.with_file_name(index)) {
        Some(index) if index.exists() => list_shards(place, &index, progress),
        _ => format::list_tensors(path),
    }
}

/// `model-00001-of-00002.safetensors` belongs to `model.safetensors.index.json`.
fn index_of_shard(name: &str) -> Option<String> {
    let (numbered, total) = name.rsplit_once("-of-")?;
    Some(format!(
        "{}.{}{INDEX_ENDING}",
        numbered.rsplit_once('-')?.0,
        total.split_once('.')?.1
    ))
}

fn list_shards(place: &Place, index_path: &Path, progress: Progress) -> Result<Tensors, Error> {
    let index = JsonObject::read(index_path)?;
    let shard_of_tensor: BTreeMap<String, String> = index.require("weight_map")?;
    let mut tensors = Tensors::new();
    for shard in shard_of_tensor.values().collect::<BTreeSet<_>>() {
        if file_name(Path::new(shard)) != shard {
            return Err(index.invalid(format!(
                "the shard `{shard}` is not a file beside this index"
            )));
        }
        let path = place.find(&[shard], progress)?;
        let path = path
            .ok_or_else(|| place.lacks(format!("{shard}, which its index lists; download it")))?;
        for (name, tensor) in format::list_tensors(&path)? {
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(Error::damaged(
                    &path,
                    format!("another shard has the tensor `{name}` too"),
                ));
            }
        }
    }
    Ok(tensors)
}

fn file_name(path: &Path) -> &str {
    path.file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
}
