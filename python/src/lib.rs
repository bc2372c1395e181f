//! `ptero._native`: the runner for Python. Options, requests and answers cross as JSON, and the
//! package in `ptero/` gives them their types.

mod embedder;
mod module;
mod pictures;
mod shared;

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use ptero_runner_llama as runner;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use runner::{ErrorKind, Explain, LoadOptions, Request, Severity, Token, messages_from_json};
use serde_json::{Value, json};
use shared::Shared;

pyo3::import_exception!(ptero._types, Error);
pyo3::import_exception!(ptero._types, SettingError);
pyo3::import_exception!(ptero._types, ContextError);
pyo3::import_exception!(ptero._types, StateError);

fn raise(error: runner::Error) -> PyErr {
    let fix = error.problem().fix.map(|fix| fix.to_string());
    let arguments = (error.to_string(), fix);
    match error.kind() {
        ErrorKind::Option | ErrorKind::Schema => SettingError::new_err(arguments),
        ErrorKind::Context => ContextError::new_err(arguments),
        ErrorKind::State => StateError::new_err(arguments),
        ErrorKind::File | ErrorKind::Device | ErrorKind::Other => Error::new_err(arguments),
    }
}

fn not_json(error: serde_json::Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn load_options(json: &str) -> PyResult<LoadOptions> {
    let given = serde_json::from_str(json).map_err(not_json)?;
    let mut options = LoadOptions::default();
    options.update(&given).map_err(raise)?;
    Ok(options)
}

/// Hands a token to `sink` as `(id, text, reasoning)`, and runs the handlers of pending signals.
fn deliver(sink: Option<&Py<PyAny>>, token: Token<'_>) -> PyResult<()> {
    let delivered = Python::try_attach(|py| {
        py.check_signals()?;
        let call = |sink: &Py<PyAny>| sink.call1(py, (token.id, token.text, token.reasoning));
        sink.map(call).transpose().map(drop)
    });
    delivered.unwrap_or_else(|| Err(Error::new_err("Python is shutting down")))
}

/// Stops an answer from another thread.
#[pyclass(frozen)]
#[derive(Default)]
struct Cancel(runner::Cancel);

#[pymethods]
impl Cancel {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

#[pyclass(frozen)]
struct Model(Shared<runner::Model>);

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: &str) -> PyResult<Self> {
        let options = load_options(options)?;
        let model = py.detach(|| runner::Model::load(path, &options).map_err(raise))?;
        Ok(Self(Shared::new(model)))
    }

    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        self.0.with(py, |model| {
            let findings = model.findings().iter();
            let warnings = findings.filter(|it| it.severity > Severity::Note);
            let description = json!({
                "backend": model.backend(),
                "context_length": model.context_len(),
                "takes_pictures": model.takes_pictures(),
                "warnings": warnings.map(ToString::to_string).collect::<Value>(),
            });
            Ok(description.to_string())
        })
    }

    /// If `sink` or a signal's handler raises, so does this, and `chat` is as it was.
    fn answer(
        &self,
        py: Python<'_>,
        chat: Option<&Chat>,
        request: &str,
        sink: Option<Py<PyAny>>,
        cancel: &Cancel,
    ) -> PyResult<String> {
        self.0.with(py, |model| {
            let mut request = Request::parse(model, request).map_err(raise)?;
            request.generation.cancel = cancel.0.clone();
            let mut raised = Ok(());
            let on_token = |token: Token<'_>| {
                raised = deliver(sink.as_ref(), token);
                match raised {
                    Ok(()) => ControlFlow::Continue(()),
                    Err(_) => ControlFlow::Break(()),
                }
            };
            let mut longer = chat.map(Chat::get);
            let answer = match &mut longer {
                Some(longer) => request.reply(model, longer, on_token),
                None => request.answer(model, on_token),
            };
            raised?;
            let answer = answer.map_err(raise)?;
            if let Some((chat, longer)) = chat.zip(longer) {
                *chat.lock() = longer;
            }
            Ok(answer.to_json().to_string())
        })
    }

    fn count_tokens(&self, py: Python<'_>, chat: Option<&Chat>, request: &str) -> PyResult<usize> {
        self.0.with(py, |model| {
            let request = Request::parse(model, request).map_err(raise)?;
            let chat = chat.map(Chat::get);
            request.count_tokens(model, chat.as_ref()).map_err(raise)
        })
    }

    fn close(&self, py: Python<'_>) {
        self.0.close(py);
    }
}

/// A conversation. Its lock is only ever held to copy or to replace it.
#[pyclass(frozen)]
struct Chat(Mutex<runner::Chat>);

impl Chat {
    fn lock(&self) -> MutexGuard<'_, runner::Chat> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn get(&self) -> runner::Chat {
        self.lock().clone()
    }
}

#[pymethods]
impl Chat {
    #[new]
    fn new(messages: &str) -> PyResult<Self> {
        let messages = serde_json::from_str(messages).map_err(not_json)?;
        let messages = messages_from_json(&messages).map_err(raise)?;
        Ok(Self(runner::Chat::from_messages(messages).into()))
    }

    #[staticmethod]
    fn restore(py: Python<'_>, model: &Model, path: PathBuf) -> PyResult<Self> {
        let chat = model.0.with(py, |model| {
            runner::Chat::restore(model, path).map_err(raise)
        })?;
        Ok(Self(chat.into()))
    }

    fn save(&self, py: Python<'_>, model: &Model, settings: &str, path: PathBuf) -> PyResult<()> {
        let settings = serde_json::from_str(settings).map_err(not_json)?;
        model.0.with(py, |model| {
            let generation = model.generation(&settings).map_err(raise)?;
            self.get().save(model, &generation, path).map_err(raise)
        })
    }

    fn messages(&self) -> String {
        json!(self.lock().messages()).to_string()
    }

    fn reset(&self) {
        self.lock().reset();
    }
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(pictures::read_picture, module)?)?;
    module.add_function(wrap_pyfunction!(pictures::picture_of_pixels, module)?)?;
    module.add_class::<Cancel>()?;
    module.add_class::<Chat>()?;
    module.add_class::<embedder::Embedder>()?;
    module.add_class::<module::Module>()?;
    module.add_class::<Model>()
}
