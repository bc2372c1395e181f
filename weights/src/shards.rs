//! Checkpoints that are split into shards, which an index lists.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ptero_problem::problem;
use serde::Deserialize;

use crate::{Error, Tensors, format};

const INDEX_ENDING: &str = ".index.json";
const MAX_INDEX_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Lists the tensors of the checkpoint that `path` is, indexes, or is one shard of.
pub fn open(path: impl AsRef<Path>) -> Result<Tensors, Error> {
    let path = path.as_ref();
    let name = file_name(path);
    if name.starts_with("consolidated.0") && path.with_file_name("consolidated.01.pth").exists() {
        return Err(Error::unsupported(
            path,
            problem!("checkpoints split for several GPUs (consolidated.01.pth)"; "use the model's Hugging Face weights"),
        ));
    }
    if name.ends_with(INDEX_ENDING) {
        return join_shards(path);
    }
    match index_of_shard(name).map(|index| path.with_file_name(index)) {
        Some(index) if index.exists() => join_shards(&index),
        _ => format::list_tensors(path),
    }
}

/// The files that must lie beside `path` before it is opened. Only an index has any.
pub fn shard_names(path: &Path) -> Result<BTreeSet<String>, Error> {
    if !file_name(path).ends_with(INDEX_ENDING) {
        return Ok(BTreeSet::new());
    }
    let text = ptero_files::read_text(path, MAX_INDEX_BYTES).map_err(Error::io(path))?;
    format::refuse_placeholder(path, text.as_bytes())?;
    let index: Index = serde_json::from_str(&text).map_err(|error| Error::damaged(path, error))?;
    let names: BTreeSet<_> = index.weight_map.into_values().collect();
    match names
        .iter()
        .find(|name| file_name(Path::new(name)) != *name)
    {
        Some(name) => Err(Error::damaged(
            path,
            format!("the shard `{name}` is not a file beside this index"),
        )),
        None => Ok(names),
    }
}

/// `model-00001-of-00002.safetensors` belongs to `model.safetensors.index.json`.
fn index_of_shard(name: &str) -> Option<String> {
    let (numbered, total) = name.rsplit_once("-of-")?;
    let (stem, _) = numbered.rsplit_once('-')?;
    let (_, extension) = total.split_once('.')?;
    Some(format!("{stem}.{extension}{INDEX_ENDING}"))
}

fn join_shards(index: &Path) -> Result<Tensors, Error> {
    let mut tensors = Tensors::new();
    for shard in shard_names(index)? {
        let path = index.with_file_name(&shard);
        if !path.exists() {
            let index = index.into();
            return Err(Error::MissingShard { index, shard });
        }
        for (name, tensor) in format::list_tensors(&path)? {
            if tensors.insert(name.clone(), tensor).is_some() {
                let reason = format!("another shard has the tensor `{name}` too");
                return Err(Error::damaged(&path, reason));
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
