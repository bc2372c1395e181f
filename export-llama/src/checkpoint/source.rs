//! From what a user calls a model to its files.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::config::{ConfigFile, Dialect};
use super::json::JsonObject;
use super::place::Place;
use super::{Checkpoint, Error, ModelConfig, shards, store};
use crate::hub::{Hub, Progress, Repo, RepoId};

const TOKENIZER_NAMES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];

/// Where to look for a model, and which files to use in place of its own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SourceOptions {
    /// A `config.json` or a `params.json`, under any name.
    pub config: Option<PathBuf>,
    /// A tokenizer's file, or the folder that holds it.
    pub tokenizer: Option<PathBuf>,
    /// Where ids are looked up. The default follows the environment.
    pub hub: Hub,
}

/// A model whose configuration has been accepted, and whose weights have not been touched.
#[derive(Clone, Debug)]
pub struct ModelSource {
    name: String,
    place: Place,
    /// The file of weights, if the user named it.
    weights: Option<PathBuf>,
    config: ConfigFile,
    tokenizer: Option<PathBuf>,
    tokenizer_config: Option<PathBuf>,
    chat_template: Option<PathBuf>,
    bos_id: Option<u32>,
    stop_ids: Vec<u32>,
}

impl ModelSource {
    /// Finds `model`, which is a folder, a checkpoint file or a Hugging Face id with an optional
    /// `@revision`, and reads its configuration. A path that exists wins over an id.
    pub fn resolve(
        model: impl AsRef<Path>,
        options: &SourceOptions,
        progress: Progress,
    ) -> Result<Self, Error> {
        let (place, weights) = locate(model.as_ref(), &options.hub)?;
        let config_path = match &options.config {
            Some(path) => path.clone(),
            None => find_config(&place, weights.as_deref(), progress)?,
        };
        let config = ConfigFile::read(&config_path, || {
            let path = find_weights(&place, weights.as_deref(), progress)?;
            store::embedding_rows(&path, &shards::list_tensors(&place, &path, progress)?)
        })?;

        let (tokenizer_place, tokenizer) = match &options.tokenizer {
            None => (place.clone(), place.find(&TOKENIZER_NAMES, progress)?),
            Some(path) if path.metadata().map_err(Error::io(path))?.is_dir() => {
                let folder = Place::Folder(path.clone());
                let found = folder.find(&TOKENIZER_NAMES, progress)?;
                let found = found.ok_or_else(|| folder.lacks(TOKENIZER_NAMES.join(" or ")))?;
                (folder, Some(found))
            }
            Some(path) => (Place::beside(path), Some(path.clone())),
        };
        // The settings and the template come from one place, lest one override the other.
        let companions = ["tokenizer_config.json", "chat_template.jinja"];
        let companion_place = match tokenizer_place.find(&companions, progress)? {
            Some(_) => &tokenizer_place,
            None => &place,
        };
        let (bos_id, stop_ids) = special_ids(&place, &config, progress)?;
        Ok(Self {
            name: model_name(&place, weights.as_deref()),
            tokenizer,
            tokenizer_config: companion_place.find(&companions[..1], progress)?,
            chat_template: companion_place.find(&companions[1..], progress)?,
            bos_id,
            stop_ids,
            place,
            weights,
            config,
        })
    }

    /// Fetches the weights if need be, and checks their names and shapes.
    pub fn open(&self, progress: Progress) -> Result<Checkpoint, Error> {
        let path = find_weights(&self.place, self.weights.as_deref(), progress)?;
        let tensors = shards::list_tensors(&self.place, &path, progress)?;
        if let Place::Hub(repo) = &self.place {
            repo.keep_for_offline_use()?;
        }
        store::open(&self.config, &path, tensors)
    }

    /// A name to show, and to name files after, such as `SmolLM2-135M-Instruct`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Why a hub model comes from the cache without the hub's word that it is current, if it does.
    pub fn offline_reason(&self) -> Option<&str> {
        match &self.place {
            Place::Hub(repo) => repo.offline_reason(),
            Place::Folder(_) => None,
        }
    }

    /// The configuration.
    pub fn config(&self) -> &ModelConfig {
        &self.config.model
    }

    /// The tokenizer's file, or an error that says where it was sought.
    pub fn tokenizer(&self) -> Result<&Path, Error> {
        let missing = || {
            self.place.lacks(format!(
                "{}; put the model's tokenizer there, or name it with the option `tokenizer`",
                TOKENIZER_NAMES.join(" or ")
            ))
        };
        self.tokenizer.as_deref().ok_or_else(missing)
    }

    /// `tokenizer_config.json`, if there is one.
    pub fn tokenizer_config(&self) -> Option<&Path> {
        self.tokenizer_config.as_deref()
    }

    /// `chat_template.jinja`, if there is one.
    pub fn chat_template(&self) -> Option<&Path> {
        self.chat_template.as_deref()
    }

    /// The id that the model's files give for the start of a text. Whether a prompt starts with
    /// it is for the tokenizer to say: Qwen names one and never uses it.
    pub fn bos_id(&self) -> Option<u32> {
        self.bos_id
    }

    /// The ids that end an answer. Meta's layout has none; they come from its tokenizer.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }
}

/// The place, and the file of weights if that is what `model` is.
fn locate(model: &Path, hub: &Hub) -> Result<(Place, Option<PathBuf>), Error> {
    if !model.try_exists().map_err(Error::io(model))? {
        let id = model
            .to_str()
            .filter(|_| !shards::has_checkpoint_extension(model))
            .and_then(RepoId::parse);
        let id = id.ok_or_else(|| Error::NoSuchModel {
            model: model.display().to_string(),
        })?;
        return Ok((Place::Hub(Box::new(Repo::open(hub, id)?)), None));
    }
    Ok(if model.is_dir() {
        (Place::Folder(model.into()), None)
    } else {
        (Place::beside(model), Some(model.into()))
    })
}

fn find_weights(place: &Place, named: Option<&Path>, progress: Progress) -> Result<PathBuf, Error> {
    named.map_or_else(|| shards::find(place, progress), |path| Ok(path.into()))
}

/// A folder may hold both layouts, so the weights say which file is theirs.
fn find_config(place: &Place, named: Option<&Path>, progress: Progress) -> Result<PathBuf, Error> {
    let local_weights = match place {
        Place::Folder(_) => find_weights(place, named, progress).ok(),
        Place::Hub(_) => None,
    };
    let mut names = ["config.json", "params.json"];
    if local_weights.is_some_and(|path| !shards::is_named_by_transformers(&path)) {
        names.reverse();
    }
    if let Some(path) = place.find(&names, progress)? {
        return Ok(path);
    }
    // A file that is no checkpoint at all is the better thing to report.
    if let Some(path) = named {
        shards::list_tensors(place, path, progress)?;
    }
    Err(match place.find(&["adapter_config.json"], progress)? {
        Some(path) => Error::unsupported(
            &path,
            "LoRA adapters; merge the adapter into its base model first",
        ),
        None => place
            .lacks("config.json or params.json; put the model's there, or name it with the option `config`"),
    })
}

fn model_name(place: &Place, weights: Option<&Path>) -> String {
    let is_generic = |stem: &str| {
        ["model", "pytorch_model", "consolidated"]
            .iter()
            .any(|usual| stem.starts_with(usual))
    };
    match weights.and_then(|path| path.file_stem()?.to_str()) {
        Some(stem) if !is_generic(stem) => stem.into(),
        _ => place.model_name(),
    }
}

/// The first id for the start of a text, and every id for its end, that the files give.
fn special_ids(
    place: &Place,
    config: &ConfigFile,
    progress: Progress,
) -> Result<(Option<u32>, Vec<u32>), Error> {
    let files = [
        place.find(&["generation_config.json"], progress)?,
        Some(config.path.clone()).filter(|path| path.is_file()),
        place
            .find(&["config.json"], progress)?
            .filter(|_| config.dialect != Dialect::Transformers),
    ];
    let (mut bos_id, mut stop_ids) = (None, Vec::new());
    for path in files.iter().flatten() {
        let json = JsonObject::read(path)?;
        bos_id = bos_id.or(token_ids(&json, "bos_token_id", &config.model)?
            .first()
            .copied());
        for id in token_ids(&json, "eos_token_id", &config.model)? {
            if !stop_ids.contains(&id) {
                stop_ids.push(id);
            }
        }
    }
    Ok((bos_id, stop_ids))
}

/// One id or a list. Ids that the model cannot produce are left out: configs of small models
/// often keep those of the model that they were copied from, and some use -1 for none.
fn token_ids(json: &JsonObject, key: &str, model: &ModelConfig) -> Result<Vec<u32>, Error> {
    const MAX_IDS: usize = 1024;
    let ids: Vec<i64> = match json.value(key) {
        Some(Value::Array(ids)) if ids.len() > MAX_IDS => {
            return Err(json.invalid(format!("`{key}` has more than {MAX_IDS} ids")));
        }
        Some(Value::Array(_)) => json.require(key)?,
        _ => json.get(key)?.into_iter().collect(),
    };
    let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
    Ok(ids.filter(|&id| (id as usize) < model.vocab_size).collect())
}
