//! The named data that a program needs, and the `.ptd` files that hold it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ptero_backend_xnnpack::Description;
use ptero_runtime::Program;
use ptero_runtime::schema::{BackendDelegate, Storage, Value};

use super::delegates;
use crate::Error;

/// `None` for another backend's delegate.
pub(crate) fn describe_xnnpack(
    program: &Program,
    delegate: &BackendDelegate,
) -> Option<Result<Description, ptero_backend_xnnpack::Error>> {
    (delegate.id == ptero_backend_xnnpack::BACKEND_ID)
        .then(|| ptero_backend_xnnpack::describe(&program.data(delegate.blob)))
}

/// The keys of the weights that are named data.
pub(crate) fn data_keys(program: &Program) -> BTreeSet<String> {
    let values = program.methods().iter().flat_map(|plan| &plan.values);
    let own = values
        .filter_map(Value::as_tensor)
        .filter_map(|tensor| match &tensor.storage {
            Storage::External(key) => Some(key.clone()),
            _ => None,
        });
    let described = delegates(program).filter_map(|it| describe_xnnpack(program, it)?.ok());
    own.chain(described.flat_map(|it| it.data_keys)).collect()
}

/// Whether some of the weights are not in the `.pte` file itself.
pub(crate) fn needs_data_file(program: &Program) -> bool {
    data_keys(program)
        .iter()
        .any(|key| program.named_data(key).is_none())
}

/// Adds `files` to the program at `path`. With none, `X.pte` gets `X.ptd` if it needs one. No other
/// file in the folder is tried, as two models may have weights of the same name.
pub(crate) fn with_data(
    program: Program,
    path: &Path,
    files: &[PathBuf],
) -> Result<Program, Error> {
    let beside = [path.with_extension("ptd")];
    let files = match files {
        [] if beside[0].is_file() && needs_data_file(&program) => &beside,
        files => files,
    };
    let program = files.iter().try_fold(program, Program::with_data_file);
    program.map_err(|cause| Error::Program {
        path: path.into(),
        cause,
    })
}
