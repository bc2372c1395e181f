//! The files in which `sentence-transformers` says how a model is used, from its version 1 to 6.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use ptero_hub::Progress;
use ptero_problem::problem;
use serde_json::Value;

use crate::Error;
use crate::config::{MAX_HIDDEN_DIM, MAX_POSITIONS};
use crate::json::JsonObject;
use crate::place::Place;

pub(super) const MODULES: &str = "modules.json";
const MAX_MODULES: usize = 64;
/// The first versions named the transformer's settings after its architecture.
const TRANSFORMER_SETTINGS: [&str; 5] = [
    "sentence_bert_config.json",
    "sentence_roberta_config.json",
    "sentence_distilbert_config.json",
    "sentence_camembert_config.json",
    "sentence_xlm-roberta_config.json",
];
/// The switches that came before `pooling_mode`, in the order in which their results are joined.
const POOLING_SWITCHES: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

/// How texts become a model's input, and how its last layer becomes the result.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SentenceConfig {
    /// Whether it scores pairs of texts, and does not embed single ones.
    pub reranks: bool,
    /// The most tokens of a text, if any file says.
    pub max_tokens: Option<usize>,
    /// Whether a text is put in lower case before the tokenizer sees it.
    pub lowercases: bool,
    /// The ways of pooling, such as `mean`, whose results are joined.
    pub pooling: Vec<String>,
    /// Whether the prompt's tokens are left out of the pooling.
    pub excludes_prompt: bool,
    /// What follows the pooling.
    pub modules: Vec<Module>,
    /// The texts that go before a caller's, by name.
    pub prompts: BTreeMap<String, String>,
    /// The one for a caller who names none.
    pub default_prompt_name: Option<String>,
    /// How many numbers of an embedding are kept, if not all.
    pub truncate_dim: Option<usize>,
}

/// A step after the pooling.
#[derive(Clone, Debug, PartialEq)]
pub enum Module {
    /// A linear layer.
    Dense(Dense),
    /// Scales the row to length 1.
    Normalize,
}

/// A linear layer after the pooling.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    /// Its outputs and its inputs.
    pub shape: [usize; 2],
    /// Whether it has a bias.
    pub bias: bool,
    /// PyTorch's class of the function that follows, such as `Tanh`.
    pub activation: String,
    pub(super) stored: Stored,
}

/// Where a linear layer's weights are.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stored {
    /// In a file of their own, in this folder.
    Folder(Folder),
    /// With the body's, under this name.
    Body(&'static str),
}

/// A module's folder, as the start of its files' names.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Folder(String);

impl Folder {
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}{name}", self.0)
    }

    /// The first of `names` that is in it.
    pub fn find(
        &self,
        place: &Place,
        names: &[&str],
        progress: Progress,
    ) -> Result<Option<PathBuf>, Error> {
        let names = Vec::from_iter(names.iter().map(|name| self.file(name)));
        place.find(&Vec::from_iter(names.iter().map(String::as_str)), progress)
    }

    pub fn require(
        &self,
        place: &Place,
        names: &[&str],
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        let found = self.find(place, names, progress)?;
        found.ok_or_else(|| place.lacks(self.file(&names.join(" or "))))
    }

    /// The first of the JSON files `names` that is in it, or else an empty object.
    pub fn settings(
        &self,
        place: &Place,
        names: &[&str],
        progress: Progress,
    ) -> Result<JsonObject, Error> {
        match self.find(place, names, progress)? {
            Some(path) => JsonObject::read(&path),
            None => Ok(JsonObject::empty(self.file(names[0]).as_ref())),
        }
    }
}

/// All that the files say, before it is held against the body's configuration.
#[derive(Default)]
pub(super) struct Files {
    pub config: SentenceConfig,
    /// Where the body's files are.
    pub transformer: Folder,
    /// The class of the function on a reranker's score, if they name one.
    pub score_activation: Option<String>,
}

impl Files {
    pub fn read(place: &Place, progress: Progress) -> Result<Self, Error> {
        let mut files = Self::default();
        let Some(list) = place.find(&[MODULES], progress)? else {
            return Ok(files);
        };
        let modules = JsonObject::read_list(&list)?;
        if !(1..=MAX_MODULES).contains(&modules.len()) {
            return Err(Error::bad_config(
                &list,
                format!("it must list from 1 to {MAX_MODULES} modules"),
            ));
        }
        for (index, entry) in modules.iter().enumerate() {
            files.add_module(place, index, entry, progress)?;
        }
        let name = "config_sentence_transformers.json";
        files.read_model(&Folder::default().settings(place, &[name], progress)?)?;
        Ok(files)
    }

    fn add_module(
        &mut self,
        place: &Place,
        index: usize,
        entry: &JsonObject,
        progress: Progress,
    ) -> Result<(), Error> {
        let class: String = entry.require("type")?;
        let folder = folder(entry)?;
        let known = class.strip_prefix("sentence_transformers.");
        let name = known.and_then(|it| it.rsplit('.').next());
        let is_pooled = !self.config.pooling.is_empty();
        let own = ["config.json"];
        let required = || JsonObject::read(&folder.require(place, &own, progress)?);
        match name {
            Some("Transformer") if index == 0 => {
                self.read_transformer(&folder.settings(place, &TRANSFORMER_SETTINGS, progress)?)?;
                self.transformer = folder;
            }
            Some("Pooling") if index > 0 && !is_pooled => self.read_pooling(&required()?)?,
            Some("Dense") if is_pooled => {
                let dense = dense(&required()?, folder.clone())?;
                self.config.modules.push(Module::Dense(dense));
            }
            Some("Normalize") if is_pooled => {
                refuse_other_features(&folder.settings(place, &own, progress)?)?;
                self.config.modules.push(Module::Normalize);
            }
            Some("Dropout") if is_pooled => {}
            _ => {
                return Err(entry.unsupported(problem!(
                    "`{class}` as module {index}";
                    "export a model with a Transformer, a Pooling, and then only Dense, Normalize or Dropout"
                )));
            }
        }
        Ok(())
    }

    fn read_transformer(&mut self, json: &JsonObject) -> Result<(), Error> {
        match json.get::<String>("transformer_task")?.as_deref() {
            None | Some("feature-extraction" | "sequence-classification") => {}
            Some(task) => {
                return Err(json.unsupported(format!("the task `{task}` (`transformer_task`)")));
            }
        }
        let is_empty = |value: &Value| value.as_object().is_some_and(|it| it.is_empty());
        for key in [
            "config_args",
            "config_kwargs",
            "processing_kwargs",
            "tokenizer_name_or_path",
            "query_length",
            "document_length",
            "query_expansion",
        ] {
            if json.value(key).is_some_and(|it| !is_empty(it)) {
                return Err(json.unsupported(format!("the setting `{key}`")));
            }
        }
        let modalities = json.object("modality_config")?;
        if let Some((other, _)) = modalities.entries().find(|(name, _)| *name != "text") {
            return Err(
                json.unsupported(format!("inputs of the kind `{other}` (`modality_config`)"))
            );
        }
        let tokenizer = json
            .object("processor_kwargs")?
            .or(json.object("tokenizer_args")?);
        let stated = json.size("max_seq_length", MAX_POSITIONS)?;
        self.config.max_tokens = tokenizer
            .size("model_max_length", MAX_POSITIONS)?
            .or(stated);
        self.config.lowercases = json.flag("do_lower_case")?;
        Ok(())
    }

    fn read_pooling(&mut self, json: &JsonObject) -> Result<(), Error> {
        let mut modes = Vec::new();
        match json.value("pooling_mode") {
            Some(Value::Array(_)) => modes = json.require("pooling_mode")?,
            Some(_) => modes.push(json.require("pooling_mode")?),
            None => {
                for (key, mode) in POOLING_SWITCHES {
                    modes.extend(json.flag(key)?.then(|| mode.to_owned()));
                }
            }
        }
        if modes.len() > POOLING_SWITCHES.len() {
            return Err(json.invalid("`pooling_mode` lists more modes than there are"));
        } else if modes.is_empty() {
            modes.push("mean".into());
        }
        self.config.pooling = modes;
        self.config.excludes_prompt = json.get("include_prompt")? == Some(false);
        Ok(())
    }

    fn read_model(&mut self, json: &JsonObject) -> Result<(), Error> {
        let config = &mut self.config;
        config.reranks = match json.get::<String>("model_type")?.as_deref() {
            None | Some("SentenceTransformer") => false,
            Some("CrossEncoder") => true,
            Some(other) => return Err(json.unsupported(format!("models of the type `{other}`"))),
        };
        let prompts: BTreeMap<String, Option<String>> = json.get("prompts")?.unwrap_or_default();
        for (name, prompt) in prompts {
            config.prompts.insert(name, prompt.unwrap_or_default());
        }
        config.default_prompt_name = json.get("default_prompt_name")?;
        if let Some(name) = &config.default_prompt_name
            && !config.prompts.contains_key(name)
        {
            return Err(json.invalid(format!(
                "`default_prompt_name` is `{name}`, which `prompts` lacks"
            )));
        }
        config.truncate_dim = json.size("truncate_dim", MAX_HIDDEN_DIM)?;
        self.score_activation = torch_class(json, "activation_fn")?;
        Ok(())
    }
}

fn folder(entry: &JsonObject) -> Result<Folder, Error> {
    let path: String = entry.get("path")?.unwrap_or_default();
    let mut prefix = String::new();
    for part in Path::new(&path).components() {
        match part {
            Component::CurDir => {}
            Component::Normal(name) => prefix += &format!("{}/", name.display()),
            _ => {
                return Err(
                    entry.invalid(format!("the path `{path}` leads out of the model's folder"))
                );
            }
        }
    }
    Ok(Folder(prefix))
}

fn dense(json: &JsonObject, folder: Folder) -> Result<Dense, Error> {
    refuse_other_features(json)?;
    let size = |key| json.require_size(key, MAX_HIDDEN_DIM);
    Ok(Dense {
        shape: [size("out_features")?, size("in_features")?],
        bias: json.get("bias")?.unwrap_or(true),
        activation: torch_class(json, "activation_function")?.unwrap_or("Tanh".into()),
        stored: Stored::Folder(folder),
    })
}

fn refuse_other_features(json: &JsonObject) -> Result<(), Error> {
    if json.flag("use_residual")? {
        return Err(json.unsupported("a residual connection around a Dense (`use_residual`)"));
    }
    for key in ["module_input_name", "module_output_name"] {
        let name = json.get::<String>(key)?;
        if let Some(name) = name.filter(|it| !["sentence_embedding", "scores"].contains(&&it[..])) {
            return Err(json.unsupported(format!("a module on `{name}` (`{key}`)")));
        }
    }
    Ok(())
}

/// The last part of a name such as `torch.nn.modules.activation.Tanh`.
pub(super) fn torch_class(json: &JsonObject, key: &str) -> Result<Option<String>, Error> {
    match json.get::<String>(key)? {
        Some(name) if name.starts_with("torch.") => Ok(name.rsplit('.').next().map(Into::into)),
        Some(name) => Err(json.unsupported(format!("the function `{name}` (`{key}`)"))),
        None => Ok(None),
    }
}
