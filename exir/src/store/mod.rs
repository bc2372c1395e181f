//! Tensors and graphs in files, so that they need not be in memory and can reach other processes.
//!
//! Every file appears whole or not at all. The formats serve as a cache, and may change between
//! releases: a file in another format is refused.
//!
//! ```
//! use ptero_exir::{Tensor, store};
//!
//! let folder = tempfile::tempdir()?;
//! let tensor = Tensor::from_f32([2], vec![1.0, 2.0])?;
//! let constant = store::write_tensor(&folder.path().join("bias.tensor"), &tensor)?;
//! assert_eq!(*constant.load()?, tensor);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod graphs;
mod tensor;

use std::fs::File;
use std::io::Write;
use std::path::Path;

pub use graphs::{load_graphs, save_graphs};
use ptero_files::PendingFile;
pub use tensor::{open_tensor, write_tensor};

use crate::Error;

/// These files are a cache and are checked when they are read, so they need not reach the disk.
fn write_pieces(path: &Path, pieces: &[&[u8]]) -> Result<(), Error> {
    let write = || {
        let mut file = PendingFile::create(path)?;
        pieces.iter().try_for_each(|piece| file.write_all(piece))?;
        file.commit_without_sync()
    };
    write().map_err(Error::io("write", path))
}

/// Opens a regular file, and gives its length. Opening a pipe could wait for ever.
fn open(path: &Path) -> Result<(File, u64), Error> {
    let metadata = path.metadata().map_err(Error::io("read", path))?;
    if !metadata.is_file() {
        return Err(damaged(path, "it is not a regular file"));
    }
    Ok((
        File::open(path).map_err(Error::io("read", path))?,
        metadata.len(),
    ))
}

fn damaged(path: &Path, reason: impl Into<String>) -> Error {
    Error::Damaged {
        path: path.to_owned(),
        reason: reason.into(),
    }
}
