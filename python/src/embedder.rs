//! Embedding models and rerankers.

use std::ops::ControlFlow;
use std::path::PathBuf;

use ptero_runner_llama::{self as runner, EmbedRequest, Progress, RerankRequest};
use pyo3::prelude::*;

use crate::shared::Shared;
use crate::{Error, load_options, not_json, raise};

#[pyclass(frozen)]
pub struct Embedder(Shared<runner::Embedder>);

#[pymethods]
impl Embedder {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: &str) -> PyResult<Self> {
        let options = load_options(options)?;
        let embedder = py.detach(|| runner::Embedder::load(path, &options).map_err(raise))?;
        Ok(Self(Shared::new(embedder)))
    }

    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        self.0
            .with(py, |embedder| Ok(embedder.describe().to_string()))
    }

    fn embed(&self, py: Python<'_>, request: &str, sink: Option<Py<PyAny>>) -> PyResult<String> {
        let fields = serde_json::from_str(request).map_err(not_json)?;
        let request = EmbedRequest::from_json(fields).map_err(raise)?;
        self.0.with(py, |embedder| {
            let found = watched(sink, |on_progress| request.run(embedder, on_progress))?;
            serde_json::to_string(&found).map_err(not_json)
        })
    }

    fn rerank(&self, py: Python<'_>, request: &str, sink: Option<Py<PyAny>>) -> PyResult<String> {
        let fields = serde_json::from_str(request).map_err(not_json)?;
        let request = RerankRequest::from_json(fields).map_err(raise)?;
        self.0.with(py, |embedder| {
            let ranking = watched(sink, |on_progress| request.run(embedder, on_progress))?;
            serde_json::to_string(&ranking).map_err(not_json)
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

/// Tells `sink` how far `work` is. If it or a signal's handler raises, the work ends with that.
fn watched<T>(
    sink: Option<Py<PyAny>>,
    work: impl FnOnce(&mut dyn FnMut(Progress) -> ControlFlow<()>) -> Result<T, runner::Error>,
) -> PyResult<T> {
    let mut raised = Ok(());
    let outcome = work(&mut |progress| {
        let told = Python::try_attach(|py| {
            py.check_signals()?;
            let call = |sink: &Py<PyAny>| sink.call1(py, (progress.done, progress.total));
            sink.as_ref().map(call).transpose().map(drop)
        });
        raised = told.unwrap_or_else(|| Err(Error::new_err("Python is shutting down")));
        match raised {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    });
    raised?;
    outcome.map_err(raise)
}
