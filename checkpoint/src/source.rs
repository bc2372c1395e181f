//! From what a user calls a model to its files.

use std::path::{Path, PathBuf};

use ptero_hub::{Hub, Progress};
use ptero_problem::{Text, option, problem, text};
use ptero_tokenizer::Pretrained;
use serde_json::{Map, Value};

use crate::adapter::{self, Adapter};
use crate::config::{ConfigFile, Dialect};
use crate::json::JsonObject;
use crate::place::Place;
use crate::{Error, ModelConfig, ModelFiles, VisionConfig, WeightStore, store, weight_files};

const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER_NAMES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];

/// Where to look for a model, and which files to use in place of its own.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SourceOptions {
    /// A `config.json` or a `params.json`, under any name.
    pub config: Option<PathBuf>,
    /// A tokenizer's file, or the folder that holds it.
    pub tokenizer: Option<PathBuf>,
    /// An adapter of PEFT or MLX to merge into the model: its folder, or its id on the hub.
    pub adapter: Option<PathBuf>,
    /// Whether one of Meta's quantized checkpoints was made with SpinQuant. The default is what its
    /// `params.json` says, and else that it was unless it has QLoRA's adapters.
    pub spinquant: Option<bool>,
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
    adapter: Option<Adapter>,
    /// Whether the adapter was not asked for, but lies beside the weights.
    adapter_is_beside: bool,
    notes: Vec<Text>,
    tokenizer: Option<PathBuf>,
    /// Where the tokenizer's settings are, a fine-tune's first.
    tokenizer_folders: Vec<PathBuf>,
    bos_id: Option<u32>,
    stop_ids: Vec<u32>,
    generation_config: Option<Map<String, Value>>,
}

impl ModelSource {
    /// Finds `model`, which is a folder, a checkpoint file or a Hugging Face id with an optional
    /// `@revision`, and reads its configuration. A path that exists wins over an id.
    ///
    /// If `model` holds an adapter, that is merged into the model beside it, or else into the
    /// one that it names.
    pub fn resolve(
        model: impl AsRef<Path>,
        options: &SourceOptions,
        progress: Progress,
    ) -> Result<Self, Error> {
        Self::read(ModelFiles::locate(model, &options.hub)?, options, progress)
    }

    /// Like [`resolve`](Self::resolve), for a model that has been found.
    pub fn read(
        files: ModelFiles,
        options: &SourceOptions,
        progress: Progress,
    ) -> Result<Self, Error> {
        let ModelFiles {
            mut place,
            mut weights,
        } = files;
        let adapter_file = weights
            .take_if(|path| adapter::is_weights(path) || path.ends_with(adapter::CONFIG_NAME));
        let mut name = model_name(&place, weights.as_deref());
        let mut notes = Vec::new();
        let adapter = match &options.adapter {
            Some(path) => {
                let adapter = named_adapter(path, &options.hub, progress)?;
                let own = place.find(&[adapter::CONFIG_NAME], progress)?;
                if let Some(own) =
                    own.filter(|it| it.canonicalize().ok() != adapter.config.canonicalize().ok())
                {
                    notes.push(text![
                        "the adapter of ",
                        own.display(),
                        " is left out, as another was given"
                    ]);
                }
                let adapter_name = adapter.place.model_name();
                if adapter_name != name {
                    name = format!("{name}-{adapter_name}");
                }
                Some(adapter)
            }
            None => Adapter::find(&place, adapter_file, progress)?,
        };
        let mut names_base = None;
        if let Some(adapter) = &adapter {
            if options.adapter.is_none() && weights.is_none() && !has_model(&place, progress)? {
                (place, weights) = adapter.locate_base(&options.hub)?;
                names_base = Some(adapter);
            }
            notes.push(text![
                "the adapter in ",
                adapter.place.to_string(),
                " is merged into the model in {place}"
            ]);
        }
        let config_path = match &options.config {
            Some(path) => path.clone(),
            None => find_config(&place, weights.as_deref(), progress)?,
        };
        let config = ConfigFile::read(&config_path, || {
            let path = find_weights(&place, weights.as_deref(), progress)?;
            store::embedding_rows(&weight_files::list_tensors(&place, &path, progress)?)
                .ok_or_else(|| Error::unsupported(&path, "a checkpoint with no embedding table"))
        });
        let mut config = match (config, names_base) {
            (Err(Error::Quantized { .. }), Some(adapter)) => Err(adapter.advise_float_base(&place)),
            (config, _) => config,
        }?;
        config.fit(options.spinquant, adapter.as_ref())?;
        notes.extend(config.notes());

        // A fine-tune's files come before those of its base.
        let adapter_place = adapter.as_ref().map(|it| &it.place);
        let own: Vec<_> = adapter_place.into_iter().chain([&place]).collect();
        if let Some(vision) = &mut config.model.vision {
            read_processor(vision, &own, progress)?;
        }
        let (tokenizer_place, tokenizer) = match &options.tokenizer {
            None => {
                let found = first_with(&own, &TOKENIZER_NAMES, progress)?;
                (found.clone(), found.find(&TOKENIZER_NAMES, progress)?)
            }
            Some(path) => {
                given_tokenizer(path, progress).map(|(place, file)| (place, Some(file)))?
            }
        };
        let beside_given = options.tokenizer.as_ref().map(|_| &tokenizer_place);
        let companions = [&Pretrained::COMPANIONS[..], &["config.json"]].concat();
        let mut tokenizer_folders = Vec::new();
        for place in beside_given.into_iter().chain(own.iter().copied()) {
            tokenizer_folders.extend(place.folder_with(&companions, progress)?);
        }
        let (bos_id, stop_ids) = special_ids(adapter_place, &place, &config, progress)?;
        let generation = first_with(&own, &[GENERATION_CONFIG], progress)?;
        let generation = generation.find(&[GENERATION_CONFIG], progress)?;
        let generation = generation.map(|path| JsonObject::read(&path)).transpose()?;
        Ok(Self {
            adapter_is_beside: options.adapter.is_none() && names_base.is_none(),
            name,
            generation_config: generation.map(JsonObject::into_fields),
            notes,
            tokenizer,
            tokenizer_folders,
            bos_id,
            stop_ids,
            place,
            weights,
            config,
            adapter,
        })
    }

    /// Fetches the weights if need be, and lists them.
    pub fn open(&self, progress: Progress) -> Result<WeightStore, Error> {
        let path = find_weights(&self.place, self.weights.as_deref(), progress)?;
        let tensors = weight_files::list_tensors(&self.place, &path, progress)?;
        weight_files::verify(&self.place, &tensors)?;
        for place in self.adapter.iter().map(|it| &it.place).chain([&self.place]) {
            if let Place::Hub(repo) = place {
                repo.keep_for_offline_use()?;
            }
        }
        let store = WeightStore::new(&self.config, &path, &tensors, self.adapter.as_ref())?;
        if let Some(adapter) = &self.adapter
            && self.adapter_is_beside
            && store.includes_adapter()?
        {
            let problem = problem!(
                "the weights beside this adapter include it already, and it would be merged twice";
                "export a folder without this file or, to merge it all the same, name it with ",
                option("adapter")
            );
            return Err(Error::bad_config(&adapter.config, problem));
        }
        Ok(store)
    }

    /// The content of `generation_config.json`, if there is one. A fine-tune's comes first.
    pub fn generation_config(&self) -> Option<&Map<String, Value>> {
        self.generation_config.as_ref()
    }

    /// The content of `config.json` or `params.json`.
    pub fn config_json(&self) -> &Map<String, Value> {
        &self.config.fields
    }

    /// What a user should know of how the model is read, such as that an adapter is merged.
    pub fn notes(&self) -> &[Text] {
        &self.notes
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
            self.place.lacks(problem!(
                TOKENIZER_NAMES.join(" or ");
                "put the model's tokenizer there, or name it with ", option("tokenizer")
            ))
        };
        self.tokenizer.as_deref().ok_or_else(missing)
    }

    /// Loads the tokenizer with its settings and its chat template. A fine-tune's come first, and
    /// its base gives what it lacks.
    pub fn load_tokenizer(&self) -> Result<Pretrained, Error> {
        let rows = Some(self.config().vocab_size);
        Ok(Pretrained::open(
            self.tokenizer()?,
            &self.tokenizer_folders,
            rows,
        )?)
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

/// The place and the file of the tokenizer that the user named by either.
pub(crate) fn given_tokenizer(path: &Path, progress: Progress) -> Result<(Place, PathBuf), Error> {
    if !path.metadata().map_err(Error::io(path))?.is_dir() {
        return Ok((Place::beside(path), path.into()));
    }
    let folder = Place::Folder(path.into());
    let found = folder.find(&TOKENIZER_NAMES, progress)?;
    let found = found.ok_or_else(|| folder.lacks(TOKENIZER_NAMES.join(" or ")))?;
    Ok((folder, found))
}

fn named_adapter(path: &Path, hub: &Hub, progress: Progress) -> Result<Adapter, Error> {
    let (place, file) = Place::locate(path, hub)?;
    Adapter::find(&place, file, progress)?
        .ok_or_else(|| place.lacks(format!("{}, so it is no adapter", adapter::CONFIG_NAME)))
}

/// Trainers may save the base's configuration beside an adapter, so the weights decide. Those on
/// the hub are looked for only where there is a configuration, as that downloads them.
fn has_model(place: &Place, progress: Progress) -> Result<bool, Error> {
    if matches!(place, Place::Hub(_)) && place.find(&["config.json"], progress)?.is_none() {
        return Ok(false);
    }
    match weight_files::find(place, progress) {
        Err(Error::MissingFile { .. }) => Ok(false),
        found => found.map(|_| true),
    }
}

/// Takes the settings for pictures from the first of `places` that has any.
fn read_processor(
    vision: &mut VisionConfig,
    places: &[&Place],
    progress: Progress,
) -> Result<(), Error> {
    for place in places {
        let [outer, apart] = VisionConfig::PROCESSOR_FILES.map(|it| place.find(&[it], progress));
        if vision.read_processor([outer?.as_deref(), apart?.as_deref()])? {
            return Ok(());
        }
    }
    Err(places[places.len() - 1].lacks(problem!(
        "preprocessor_config.json, which says how pictures are prepared";
        "copy it and processor_config.json from the model that this one was trained from"
    )))
}

/// The first of `places` that has any of `names`, or else the last.
fn first_with<'a>(
    places: &[&'a Place],
    names: &[&str],
    progress: Progress,
) -> Result<&'a Place, Error> {
    let (last, others) = places.split_last().expect("the model's own place");
    for place in others {
        if place.find(names, progress)?.is_some() {
            return Ok(place);
        }
    }
    Ok(last)
}

fn find_weights(place: &Place, named: Option<&Path>, progress: Progress) -> Result<PathBuf, Error> {
    named.map_or_else(
        || weight_files::find(place, progress),
        |path| Ok(path.into()),
    )
}

/// A folder may hold both layouts, so the weights say which file is theirs.
fn find_config(place: &Place, named: Option<&Path>, progress: Progress) -> Result<PathBuf, Error> {
    let local_weights = match place {
        Place::Folder(_) => find_weights(place, named, progress).ok(),
        Place::Hub(_) => None,
    };
    let mut names = ["config.json", "params.json"];
    if local_weights.is_some_and(|path| !weight_files::is_named_by_transformers(&path)) {
        names.reverse();
    }
    if let Some(path) = place.find(&names, progress)? {
        return Ok(path);
    }
    // A file that is no checkpoint at all is the better thing to report.
    if let Some(path) = named {
        weight_files::list_tensors(place, path, progress)?;
    }
    Err(place.lacks(problem!(
        "config.json or params.json";
        "put the model's there, or name it with ", option("config")
    )))
}

pub(crate) fn model_name(place: &Place, weights: Option<&Path>) -> String {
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
    adapter: Option<&Place>,
    place: &Place,
    config: &ConfigFile,
    progress: Progress,
) -> Result<(Option<u32>, Vec<u32>), Error> {
    let generation = |place: &Place| place.find(&[GENERATION_CONFIG], progress);
    let files = [
        adapter.map(generation).transpose()?.flatten(),
        generation(place)?,
        Some(config.path.clone()).filter(|path| path.is_file()),
        place
            .find(&["config.json"], progress)?
            .filter(|_| config.dialect != Dialect::Transformers),
    ];
    let (mut bos_id, mut stop_ids) = (None, Vec::new());
    for path in files.iter().flatten() {
        let outer = JsonObject::read(path)?;
        let json = outer.or(outer.object("text_config")?);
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
