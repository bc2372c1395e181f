//! The models that are served, and which of them a request means.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use hyper::StatusCode;
use serde_json::{Value, json};

use super::error::ApiError;
use super::protocol::ModelInfo;
use super::queue::Queue;
use super::route::Route;
use crate::EncoderTask;
use crate::cli::Failure;

pub(super) struct Served {
    /// Its name is one that no other model has.
    pub info: ModelInfo,
    pub queue: Queue,
    file: PathBuf,
}

/// At least one, in the order of the command line.
pub(super) struct Models(Vec<Served>);

impl Deref for Models {
    type Target = [Served];

    fn deref(&self) -> &[Served] {
        &self.0
    }
}

impl Models {
    /// Models of one name, such as a file and its twin, get the names of their files.
    pub fn new(files: &[PathBuf], loaded: Vec<ModelInfo>) -> Result<Self, Failure> {
        let names = Vec::from_iter(loaded.iter().map(|info| info.name.clone()));
        let mut models: Vec<Served> = Vec::new();
        for (file, mut info) in files.iter().zip(loaded) {
            if names.iter().filter(|&name| *name == info.name).count() > 1 {
                info.name = file.file_stem().unwrap_or_default().display().to_string();
            }
            if let Some(other) = models.iter().find(|it| it.info.name == info.name) {
                return Err(Failure::usage(format!(
                    "{} and {} would both be served as `{}`; rename one, or leave it out",
                    other.file.display(),
                    file.display(),
                    info.name
                )));
            }
            models.push(Served {
                info,
                queue: Queue::default(),
                file: file.clone(),
            });
        }
        Ok(Self(models))
    }

    pub fn take_pictures(&self) -> bool {
        self.iter().any(|model| model.info.takes_pictures)
    }

    /// Why one of the models cannot answer now.
    pub fn outage(&self) -> Option<String> {
        self.iter().find_map(|model| {
            let outage = model.queue.outage()?;
            Some(format!("{}: {outage}", model.info.name))
        })
    }

    /// The model that a request's `model` means for `route`. A lone model answers to any name.
    pub fn pick(&self, name: &Value, route: Route) -> Result<&Served, ApiError> {
        let model = match (&self[..], name) {
            ([only], _) => only,
            (_, Value::String(name)) if !name.is_empty() => self.named(name)?,
            (_, Value::String(_) | Value::Null) => self.only_one_for(route)?,
            _ => return Err(ApiError::field("model", "expected a name")),
        };
        if route.suits(&model.info) {
            return Ok(model);
        }
        let (kind, own_route) = match model.info.task {
            None => ("a language model", "/v1/chat/completions"),
            Some(EncoderTask::Embed) => ("an embedding model", "/v1/embeddings"),
            Some(EncoderTask::Rerank) => ("a reranker", "/v1/rerank"),
        };
        let suitable = Vec::from_iter(self.iter().filter(|it| route.suits(&it.info)));
        let fix = match suitable.is_empty() {
            true => "add a file for this route to `serve`".into(),
            false => format!("this route takes {}", names(suitable)),
        };
        let name = &model.info.name;
        let problem = format!("`{name}` is {kind}, which answers at {own_route}; {fix}");
        Err(ApiError::field("model", problem))
    }

    pub fn named(&self, name: &str) -> Result<&Served, ApiError> {
        let exact = self.iter().find(|model| model.info.name == name);
        let aliased = Vec::from_iter(self.iter().filter(|model| model.has_alias(name)));
        match (exact, &aliased[..]) {
            (Some(model), _) | (None, &[model]) => Ok(model),
            _ => {
                let served = names(self.iter());
                let message = format!("there is no model `{name:.100}`; name one of {served}");
                let mut error = ApiError::new(StatusCode::NOT_FOUND, message);
                error.param = Some("model".into());
                Err(error.code("model_not_found"))
            }
        }
    }

    /// With none for the route, this gives the first, whose refusal says what is missing.
    fn only_one_for(&self, route: Route) -> Result<&Served, ApiError> {
        let suitable = Vec::from_iter(self.iter().filter(|it| route.suits(&it.info)));
        match suitable[..] {
            [] => Ok(&self[0]),
            [only] => Ok(only),
            _ => {
                let problem = format!("it is missing; name one of {}", names(suitable));
                Err(ApiError::field("model", problem))
            }
        }
    }
}

impl Served {
    /// Its entry in `/v1/models`.
    pub fn describe(&self) -> Value {
        let mut entry = json!({
            "id": self.info.name,
            "object": "model",
            "created": 0,
            "owned_by": "ptero",
            "backend": self.info.backend,
            "max_model_len": self.info.context_len,
            "task": self.info.task.map_or(json!("generate"), |task| json!(task)),
            "takes_pictures": self.info.takes_pictures,
        });
        if let Some(dimensions) = self.info.dimensions {
            entry["dimensions"] = dimensions.into();
        }
        entry
    }

    /// Clients also know a model by its file, or by its name on the hub, after its owner's.
    fn has_alias(&self, name: &str) -> bool {
        let file = &self.file;
        let parts = [file.file_name(), file.file_stem()];
        file == Path::new(name)
            || parts.contains(&Some(name.as_ref()))
            || (name.split_once('/')).is_some_and(|(_, own)| own == self.info.name)
    }
}

fn names<'a>(models: impl IntoIterator<Item = &'a Served>) -> String {
    let quoted = models.into_iter().map(|it| format!("`{}`", it.info.name));
    Vec::from_iter(quoted).join(", ")
}
