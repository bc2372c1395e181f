//! A folder of graphs: their text, and a tensor file for each constant that had none.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::tensor::{open_tensor, write_tensor_named};
use super::{damaged, open, write_pieces};
use crate::text::{self, ConstantText, MAX_TEXT_BYTES};
use crate::{Constant, Error, Graph};

/// The file that holds a folder's graphs. It is written last, so if it exists, so does the rest.
const GRAPHS_FILE: &str = "graphs.ir";

/// Saves graphs in `folder`, which is created if need be.
///
/// A constant that came from [`write_tensor`](super::write_tensor) or [`open_tensor`] is referred
/// to and not copied, so its file must stay. Files inside `folder` are named relative to it, and
/// move with it. Other constants are loaded one at a time and written there.
pub fn save_graphs(folder: &Path, graphs: &[Graph]) -> Result<(), Error> {
    fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
    let folder = folder.canonicalize().map_err(Error::io("read", folder))?;
    let mut written: HashMap<String, (Constant, String)> = HashMap::new();
    let mut describe = |name: &str, constant: &Constant| {
        let stored = constant.file().and_then(|file| {
            file.path
                .strip_prefix(&folder)
                .unwrap_or(&file.path)
                .to_str()
        });
        if let Some(path) = stored {
            return Ok(ConstantText::File(path.to_owned()));
        }
        if let Some((_, file)) = written.get(name).filter(|(earlier, _)| earlier == constant) {
            return Ok(ConstantText::File(file.clone()));
        }
        // Named after its contents, a file never replaces different data that a graph refers to.
        let mut file = String::new();
        write_tensor_named(&*constant.load()?, |checksum| {
            file = format!("{checksum:016x}.tensor");
            folder.join(&file)
        })?;
        written.insert(name.to_owned(), (constant.clone(), file.clone()));
        Ok(ConstantText::File(file))
    };
    let texts = graphs
        .iter()
        .map(|graph| text::print_with(graph, &mut describe))
        .collect::<Result<Vec<_>, _>>()?;
    write_pieces(&folder.join(GRAPHS_FILE), &[texts.join("\n").as_bytes()])
}

/// Loads the graphs that [`save_graphs`] saved. Of their constants only the headers are read, and
/// those that share a file are clones of one handle.
pub fn load_graphs(folder: &Path) -> Result<Vec<Graph>, Error> {
    let path = folder.join(GRAPHS_FILE);
    let source = ptero_files::read_from(open(&path)?.0, MAX_TEXT_BYTES as u64);
    let source = String::from_utf8(source.map_err(Error::io("read", &path))?)
        .map_err(|error| damaged(&path, error.to_string()))?;
    let mut opened: HashMap<PathBuf, Constant> = HashMap::new();
    let graphs = text::parse_with_files(&source, &mut |_, _, file| {
        let file = folder.join(file.ok_or_else(|| Error::external("the constant names no file"))?);
        if !opened.contains_key(&file) {
            opened.insert(file.clone(), open_tensor(&file)?);
        }
        Ok(opened[&file].clone())
    });
    graphs.map_err(|error| damaged(&path, error.to_string()))
}
