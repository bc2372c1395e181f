//! Takes a catalog in place of a `.pte` file.

use std::path::{Path, PathBuf};

use ptero_backend_qnn::Soc;

use super::{Failure, console};
use crate::{Catalog, CatalogError, CatalogFile};

/// If `path` is a catalog, replaces it with the file for this machine, and says which that is.
pub(super) fn pick_here(path: &mut PathBuf) -> Result<(), Failure> {
    if Catalog::is_named_like_one(path) {
        *path = pick_from_catalog(path, Soc::detect())?.1;
    }
    Ok(())
}

/// The entry for `chip` in the catalog at `path`, and its file. The user is told which it is.
pub fn pick_from_catalog(
    path: &Path,
    chip: Option<Soc>,
) -> Result<(CatalogFile, PathBuf), Failure> {
    let failed = |error: CatalogError| Failure::failed(format!("{}: {error}", path.display()));
    let catalog = Catalog::open(path).map_err(failed)?;
    let entry = catalog.pick(chip).map_err(failed)?;
    let name = &entry.name;
    console::note(match chip {
        Some(chip) if !entry.is_twin() => format!("the catalog's file for {chip} is {name}"),
        Some(chip) => format!("the catalog has no file for {chip}, so this is its twin, {name}"),
        None => format!("there is no NPU that ptero knows, so this is the catalog's twin, {name}"),
    });
    let file = path.with_file_name(name);
    entry.check_size(&file).map_err(failed)?;
    Ok((entry.clone(), file))
}
