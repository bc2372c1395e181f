//! Prepares a DLC for the chip, and keeps the binary for the next load.
//!
//! An entry of the cache is a program that holds only the binary, so it is written whole or not at
//! all, and checked when it is read. A damaged one is prepared again.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ptero_runtime::schema::ProgramBuilder;
use ptero_runtime::{Bytes, Program};
use sha2::{Digest, Sha256};

use super::shared_memory::Warn;
use crate::api::{Session, dlc};
use crate::sys::{Custom, graph_option};
use crate::{Result, Soc, Spec};

const BINARY_KEY: &str = "binary";

/// Where binaries are kept unless the caller names a folder.
pub fn default_folder() -> Option<PathBuf> {
    // Android has no home folder. An app's temporary folder is its cache.
    let root = match cfg!(target_os = "android") && std::env::var_os("PTERO_CACHE").is_none() {
        true => std::env::temp_dir().join("ptero"),
        false => crate::cache_dir()?,
    };
    Some(root.join("prepared"))
}

/// The context binary of `dlc`, from the cache in `folder` if it is there.
pub fn binary(
    session: &Arc<Session>,
    dlc: &[u8],
    spec: &Spec,
    folder: Option<&Path>,
    warn: &Warn,
) -> Result<Bytes> {
    let chip = session.chip.unwrap_or(spec.soc);
    let name = entry_name(dlc, spec, chip, &session.library.build_id());
    let path = folder.map(|folder| folder.join(name));
    if let Some(binary) = path.as_deref().and_then(read) {
        return Ok(binary);
    }
    let mut options = vec![Custom::aligned(graph_option::VTCM_MB, &[chip.vtcm_mb])];
    if spec.fp16 {
        options.push(Custom::aligned(
            graph_option::PRECISION,
            &[graph_option::PRECISION_FP16],
        ));
    }
    let binary = Bytes::from(dlc::compile(session.clone(), dlc, &options)?);
    let written = match &path {
        Some(path) => write(path, binary.clone()),
        None => Err("there is no cache folder".into()),
    };
    if let Err(cause) = written {
        warn(&format!(
            "the graph will be prepared again at each load, as {cause}; set PTERO_CACHE to a folder that can be written"
        ));
    }
    // A mapped binary can give its pages back once it is loaded.
    Ok(path.as_deref().and_then(read).unwrap_or(binary))
}

/// The hash covers all that the binary depends on. The chip is spelled out for people.
fn entry_name(dlc: &[u8], spec: &Spec, chip: Soc, build_id: &str) -> String {
    let Soc {
        id, arch, vtcm_mb, ..
    } = chip;
    let setting = format!("{id} {arch} {vtcm_mb} {} {build_id}\n", spec.fp16);
    let hash = Sha256::new_with_prefix(setting)
        .chain_update(dlc)
        .finalize();
    format!("{chip}-{hash:x}.bin")
}

fn read(path: &Path) -> Option<Bytes> {
    Program::open(path).ok()?.named_data(BINARY_KEY)
}

fn write(path: &Path, binary: Bytes) -> Result<(), String> {
    let folder = path.parent().unwrap_or(path);
    let failed =
        |cause: &dyn std::error::Error| format!("{} cannot be written ({cause})", folder.display());
    std::fs::create_dir_all(folder).map_err(|cause| failed(&cause))?;
    let mut entry = ProgramBuilder::new();
    entry.add_named_data(BINARY_KEY, binary);
    entry
        .write_to_path(path)
        .map(drop)
        .map_err(|cause| failed(&cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_belongs_to_one_graph_chip_and_release() {
        let [old, new] = ["SM8550", "SM8650"].map(|name| Soc::named(name).unwrap());
        let spec = Spec::new(old);
        let name = entry_name(b"graph", &spec, old, "v2.50");
        assert_eq!(name, entry_name(b"graph", &spec, old, "v2.50"));
        assert_ne!(name, entry_name(b"other", &spec, old, "v2.50"));
        assert_ne!(name, entry_name(b"graph", &spec, new, "v2.50"));
        assert_ne!(name, entry_name(b"graph", &spec, old, "v2.51"));
    }
}
