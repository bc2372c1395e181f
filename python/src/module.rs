//! Calls of any file's methods. A tensor crosses as its type's name, its shape and its bytes.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use ptero_runner_llama::{self as runner, Severity, tensor_from_bytes};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyByteArray;

use crate::{Error, load_options, raise};

type Output<'py> = (&'static str, Vec<usize>, Bound<'py, PyByteArray>);

#[pyclass(frozen)]
pub struct Module {
    /// `None` once it is closed.
    module: Mutex<Option<runner::Module>>,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    methods: Vec<String>,
    #[pyo3(get)]
    warnings: Vec<String>,
}

#[pymethods]
impl Module {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: &str) -> PyResult<Self> {
        let options = load_options(options)?;
        let module = py.detach(|| runner::Module::load(path, &options).map_err(raise))?;
        let warnings = module
            .findings()
            .iter()
            .filter(|it| it.severity > Severity::Note);
        Ok(Self {
            backend: module.backend().to_string(),
            methods: module.methods().map(Into::into).collect(),
            warnings: warnings.map(ToString::to_string).collect(),
            module: Mutex::new(Some(module)),
        })
    }

    fn call<'py>(
        &self,
        py: Python<'py>,
        method: Option<String>,
        inputs: Vec<(String, Vec<usize>, PyBackedBytes)>,
    ) -> PyResult<Vec<Output<'py>>> {
        let inputs = inputs
            .iter()
            .map(|(dtype, shape, bytes)| tensor_from_bytes(dtype, shape, bytes));
        let inputs = inputs.collect::<Result<Vec<_>, _>>().map_err(raise)?;
        let outputs = py.detach(|| {
            let mut module = self.module.lock().unwrap_or_else(PoisonError::into_inner);
            let module = module
                .as_mut()
                .ok_or_else(|| Error::new_err("the module is closed"))?;
            let method = method.map_or_else(|| module.default_method().map(Into::into), Ok);
            method
                .and_then(|method| module.call(&method, &inputs))
                .map_err(raise)
        })?;
        let outputs = outputs.iter().map(|tensor| {
            let info = tensor.info();
            (
                info.scalar_type.name(),
                info.shape.clone(),
                PyByteArray::new(py, tensor.bytes()),
            )
        });
        Ok(outputs.collect())
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| {
            drop(
                self.module
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .take(),
            )
        });
    }
}
