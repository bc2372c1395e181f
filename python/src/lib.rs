//! `ptero._native`: the runner for Python. Settings, messages and answers cross as JSON, and the
//! package in `ptero/` gives them their types.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use ptero_runner_llama as runner;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use runner::{Answer, Generation, LoadOptions, Prompt, Severity, Token, messages_from_json};
use serde_json::{Map, Value, json};

pyo3::import_exception!(ptero._types, Error);
pyo3::import_exception!(ptero._types, SettingError);
pyo3::import_exception!(ptero._types, ContextError);
pyo3::import_exception!(ptero._types, StateError);

fn raise(error: runner::Error) -> PyErr {
    use runner::Error::*;
    let message = error.to_string();
    match error {
        Setting(_) | Field { .. } | Constraint(_) | EmptyPrompt | UnknownToken { .. } => {
            SettingError::new_err(message)
        }
        ContextExceeded { .. } => ContextError::new_err(message),
        State { .. } => StateError::new_err(message),
        _ => Error::new_err(message),
    }
}

fn not_json(error: serde_json::Error) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn read_messages(json: &str) -> PyResult<Vec<runner::Message>> {
    messages_from_json(&serde_json::from_str(json).map_err(not_json)?).map_err(raise)
}

fn generation(model: &runner::Model, settings: &str) -> PyResult<Generation> {
    let settings: Map<String, Value> = serde_json::from_str(settings).map_err(not_json)?;
    let mut generation = model.default_generation();
    generation.update(&settings).map_err(raise)?;
    Ok(generation)
}

/// Calls `work` with the prompt that `json` holds: a text, or a list of messages.
fn with_prompt<T>(
    json: &str,
    raw: bool,
    work: impl FnOnce(Prompt<'_>) -> PyResult<T>,
) -> PyResult<T> {
    match serde_json::from_str(json).map_err(not_json)? {
        Value::String(text) if raw => work(Prompt::Raw(&text)),
        Value::String(text) => work(Prompt::User(&text)),
        _ if raw => Err(SettingError::new_err("a raw prompt must be a text")),
        messages => work(Prompt::Messages(
            &messages_from_json(&messages).map_err(raise)?,
        )),
    }
}

type OnToken<'a> = &'a mut dyn FnMut(Token<'_>) -> ControlFlow<()>;

/// Runs `generate`, and hands each token to `sink` as `(id, text, reasoning)`. The answer ends if
/// `sink` or a signal's handler raises, and so does this.
fn stream(
    sink: Option<&Py<PyAny>>,
    generate: impl FnOnce(OnToken<'_>) -> Result<Answer, runner::Error>,
) -> PyResult<String> {
    let mut raised = Ok(());
    let answer = generate(&mut |token| {
        // An interpreter that is shutting down has no use for the rest.
        let delivered = Python::try_attach(|py| {
            py.check_signals()?;
            let call = |sink: &Py<PyAny>| sink.call1(py, (token.id, token.text, token.reasoning));
            sink.map(call).transpose().map(drop)
        });
        raised = delivered.unwrap_or_else(|| Err(Error::new_err("Python is shutting down")));
        match raised {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        }
    });
    raised?;
    Ok(answer.map_err(raise)?.to_json().to_string())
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

/// A loaded model, or `None` once it is closed.
#[pyclass(frozen)]
struct Model(Mutex<Option<runner::Model>>);

impl Model {
    /// Waits for the model and works on it, while other Python threads run.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut runner::Model) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| match self.0.lock().as_deref_mut() {
            Ok(Some(model)) => work(model),
            Ok(None) => Err(Error::new_err("the model is closed")),
            Err(_) => Err(Error::new_err(
                "an earlier call met a bug in ptero; load the model again",
            )),
        })
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        threads: Option<NonZeroUsize>,
        tokenizer: Option<PathBuf>,
        qnn_sdk: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut options = LoadOptions::default();
        (options.threads, options.tokenizer, options.qnn_sdk) = (threads, tokenizer, qnn_sdk);
        let model = py.detach(|| runner::Model::load(path, &options).map_err(raise))?;
        Ok(Self(Mutex::new(Some(model))))
    }

    fn describe(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |model| {
            let warnings = model
                .findings()
                .iter()
                .filter(|it| it.severity > Severity::Note);
            let description = json!({
                "backend": model.backend(),
                "context_length": model.context_len(),
                "warnings": warnings.map(ToString::to_string).collect::<Value>(),
            });
            Ok(description.to_string())
        })
    }

    fn generate(
        &self,
        py: Python<'_>,
        prompt: &str,
        raw: bool,
        settings: &str,
        sink: Option<Py<PyAny>>,
        cancel: &Cancel,
    ) -> PyResult<String> {
        self.with(py, |model| {
            let mut generation = generation(model, settings)?;
            (generation.cancel, generation.separate_reasoning) = (cancel.0.clone(), !raw);
            with_prompt(prompt, raw, |prompt| {
                stream(sink.as_ref(), |on_token| {
                    model.generate(prompt, &generation, on_token)
                })
            })
        })
    }

    fn count_tokens(
        &self,
        py: Python<'_>,
        prompt: &str,
        raw: bool,
        settings: &str,
    ) -> PyResult<usize> {
        self.with(py, |model| {
            let generation = generation(model, settings)?;
            with_prompt(prompt, raw, |prompt| {
                model.count_tokens(prompt, &generation).map_err(raise)
            })
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }
}

/// A conversation. Its lock is only ever held to copy or to replace it.
#[pyclass(frozen)]
struct Chat(Mutex<runner::Chat>);

impl Chat {
    fn get(&self) -> runner::Chat {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    fn set(&self, chat: runner::Chat) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = chat;
    }
}

#[pymethods]
impl Chat {
    #[new]
    fn new(messages: &str) -> PyResult<Self> {
        Ok(Self(
            runner::Chat::from_messages(read_messages(messages)?).into(),
        ))
    }

    #[staticmethod]
    fn restore(py: Python<'_>, model: &Model, path: PathBuf) -> PyResult<Self> {
        let chat = model.with(py, |model| {
            runner::Chat::restore(model, path).map_err(raise)
        })?;
        Ok(Self(chat.into()))
    }

    fn save(&self, py: Python<'_>, model: &Model, settings: &str, path: PathBuf) -> PyResult<()> {
        model.with(py, |model| {
            let generation = generation(model, settings)?;
            self.get().save(model, &generation, path).map_err(raise)
        })
    }

    fn messages(&self) -> String {
        json!(self.get().messages()).to_string()
    }

    fn reset(&self) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .reset();
    }

    fn count_tokens(&self, py: Python<'_>, model: &Model, settings: &str) -> PyResult<usize> {
        model.with(py, |model| {
            self.get()
                .count_tokens(model, &generation(model, settings)?)
                .map_err(raise)
        })
    }

    fn reply(
        &self,
        py: Python<'_>,
        model: &Model,
        messages: &str,
        settings: &str,
        sink: Option<Py<PyAny>>,
        cancel: &Cancel,
    ) -> PyResult<String> {
        model.with(py, |model| {
            let (mut chat, mut generation) = (self.get(), generation(model, settings)?);
            generation.cancel = cancel.0.clone();
            read_messages(messages)?
                .into_iter()
                .for_each(|message| chat.push(message));
            let answer = stream(sink.as_ref(), |on_token| {
                chat.reply(model, &generation, on_token)
            })?;
            self.set(chat);
            Ok(answer)
        })
    }
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Cancel>()?;
    module.add_class::<Chat>()?;
    module.add_class::<Model>()
}
