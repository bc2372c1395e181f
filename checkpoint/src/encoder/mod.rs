//! Models that embed texts, or score pairs of them.

mod bert;
mod sentence;
mod store;

use std::path::{Path, PathBuf};

use ptero_hub::Progress;
use ptero_problem::{Text, option, problem, text};
use ptero_tokenizer::Pretrained;

pub use self::bert::BertConfig;
use self::bert::{RELATIVES, Relative};
pub use self::sentence::{Dense, Module, SentenceConfig};
use self::sentence::{Files, Folder, Stored, torch_class};
pub use self::store::EncoderStore;
use crate::config::{ConfigFile, MAX_POSITIONS};
use crate::json::JsonObject;
use crate::place::Place;
use crate::source::{TOKENIZER_NAMES, given_tokenizer, model_name};
use crate::{Error, ModelConfig, ModelFiles, SourceOptions, adapter};

const CONFIG: &str = "config.json";
/// The decoders that serve as encoders.
const DECODERS: [&str; 5] = ["qwen3", "qwen2", "gemma3_text", "llama", "mistral"];

/// The layers of an encoder.
#[derive(Clone, Copy, Debug)]
pub enum EncoderBody<'a> {
    /// BERT, or one of its relatives.
    Bert(&'a BertConfig),
    /// A language model without its head. Its windows count the tokens on one side.
    Decoder(&'a ModelConfig),
}

#[derive(Clone, Debug)]
enum Body {
    Bert(BertConfig, &'static Relative),
    Decoder(Box<ConfigFile>),
}

/// An embedding model or a reranker whose configuration has been accepted, and whose weights have
/// not been touched.
#[derive(Clone, Debug)]
pub struct EncoderSource {
    files: ModelFiles,
    transformer: Folder,
    config_path: PathBuf,
    body: Body,
    causal: bool,
    sentence: SentenceConfig,
    notes: Vec<Text>,
    tokenizer: PathBuf,
    tokenizer_folders: Vec<PathBuf>,
}

/// Whether the files are those of an embedding model or a reranker.
pub(crate) fn is_encoder(
    place: &Place,
    config: Option<&Path>,
    progress: Progress,
) -> Result<bool, Error> {
    let path = match config {
        Some(path) => Some(path.into()),
        None => place.find(&[CONFIG], progress)?,
    };
    let json = path.and_then(|path| JsonObject::read(&path).ok());
    let is_bert = json.is_some_and(|json| Relative::of(&json).is_some());
    Ok(is_bert || place.find(&[sentence::MODULES], progress)?.is_some())
}

impl EncoderSource {
    /// Reads the small files of a model whose [kind](ModelFiles::kind) is an encoder. Of `options`,
    /// it takes the configuration and the tokenizer.
    pub fn read(
        files: ModelFiles,
        options: &SourceOptions,
        progress: Progress,
    ) -> Result<Self, Error> {
        let place = &files.place;
        if let Some(path) = place.find(&[adapter::CONFIG_NAME], progress)? {
            return Err(Error::unsupported(
                &path,
                problem!(
                    "an adapter on an embedding model";
                    "merge it with PEFT's `merge_and_unload`, and save the model"
                ),
            ));
        }
        let Files {
            config: mut sentence,
            transformer,
            score_activation,
        } = Files::read(place, progress)?;
        let config_path = match &options.config {
            Some(path) => path.clone(),
            None => transformer.require(place, &[CONFIG], progress)?,
        };
        let json = JsonObject::read(&config_path)?;
        let (body, causal) = Body::parse(&json)?;
        let mut notes = Vec::new();
        if sentence.pooling.is_empty() {
            notes.extend(add_head(&json, &body, &mut sentence)?);
        }
        if sentence.reranks {
            set_score_activation(&json, score_activation, &mut sentence)?;
        }

        let (beside_given, tokenizer) = match &options.tokenizer {
            Some(path) => {
                given_tokenizer(path, progress).map(|(place, file)| (Some(place), Some(file)))?
            }
            None => (None, transformer.find(place, &TOKENIZER_NAMES, progress)?),
        };
        let tokenizer = tokenizer.ok_or_else(|| {
            place.lacks(problem!(
            transformer.file(TOKENIZER_NAMES[0]);
            "save the tokenizer again with transformers, which writes that file, or name one with ",
            option("tokenizer")
        ))
        })?;
        let companions = [&Pretrained::COMPANIONS[..], &[CONFIG]].concat();
        let mut tokenizer_folders = Vec::new();
        if let Some(place) = beside_given {
            tokenizer_folders.extend(place.folder_with(&companions, progress)?);
        }
        let own = Vec::from_iter(companions.iter().map(|name| transformer.file(name)));
        let root = place.folder_with(&Vec::from_iter(own.iter().map(String::as_str)), progress)?;
        tokenizer_folders.extend(root.map(|root| root.join(transformer.file("."))));

        if sentence.max_tokens.is_none() {
            let settings = transformer.settings(place, &["tokenizer_config.json"], progress)?;
            // A tokenizer with no limit states 1e30.
            sentence.max_tokens = settings
                .size("model_max_length", MAX_POSITIONS)
                .ok()
                .flatten();
        }
        let limits = [sentence.max_tokens, body.max_positions()];
        sentence.max_tokens = limits.into_iter().flatten().min();
        if let Place::Hub(repo) = place {
            let cached = |reason| text!["the model comes from the hub's cache, as {reason}"];
            notes.extend(repo.offline_reason().map(cached));
        }
        Ok(Self {
            files,
            transformer,
            config_path,
            body,
            causal,
            sentence,
            notes,
            tokenizer,
            tokenizer_folders,
        })
    }

    /// A name to show, and to name files after, such as `all-MiniLM-L6-v2`.
    pub fn name(&self) -> String {
        model_name(&self.files.place, self.files.weights.as_deref())
    }

    /// The configuration of its layers.
    pub fn body(&self) -> EncoderBody<'_> {
        match &self.body {
            Body::Bert(config, _) => EncoderBody::Bert(config),
            Body::Decoder(config) => EncoderBody::Decoder(&config.model),
        }
    }

    /// The width of a layer's output.
    pub fn dim(&self) -> usize {
        self.body.dim()
    }

    /// The number of rows in the table of tokens.
    pub fn vocab_size(&self) -> usize {
        match self.body() {
            EncoderBody::Bert(config) => config.vocab_size,
            EncoderBody::Decoder(config) => config.vocab_size,
        }
    }

    /// The most tokens that it has positions for, which may be more than its files allow a text.
    pub fn max_positions(&self) -> Option<usize> {
        self.body.max_positions()
    }

    /// Whether a token sees only itself and those before it.
    pub fn is_causal(&self) -> bool {
        self.causal
    }

    /// What comes before and after its layers.
    pub fn sentence(&self) -> &SentenceConfig {
        &self.sentence
    }

    /// What a user should know of how the model is read.
    pub fn notes(&self) -> &[Text] {
        &self.notes
    }

    /// Loads the tokenizer with its settings.
    pub fn load_tokenizer(&self) -> Result<Pretrained, Error> {
        let rows = Some(self.vocab_size());
        Ok(Pretrained::open(
            &self.tokenizer,
            &self.tokenizer_folders,
            rows,
        )?)
    }
}

impl Body {
    /// The body, and whether it is causal.
    fn parse(json: &JsonObject) -> Result<(Self, bool), Error> {
        if json.object("auto_map")?.entries().next().is_some() {
            return Err(json.unsupported("models that bring their own code (`auto_map`)"));
        }
        if let Some(relative) = Relative::of(json) {
            return Ok((Self::Bert(relative.parse(json)?, relative), false));
        }
        let model_type: String = json.require("model_type")?;
        if !DECODERS.contains(&model_type.as_str()) {
            let known = RELATIVES.iter().map(|it| it.model_type).chain(DECODERS);
            let known = Vec::from_iter(known).join(", ");
            return Err(json.unsupported(format!(
                "embedding models of the type `{model_type}`; it supports {known}"
            )));
        }
        let halves_window =
            model_type == "gemma3_text" && json.flag("use_bidirectional_attention")?;
        let causal = !halves_window && json.get("is_causal")? != Some(false);
        // The class names a head, or none, and the decoder's own reader takes only causal models.
        let read_here = [
            "architectures",
            "use_bidirectional_attention",
            "is_causal",
            "tie_word_embeddings",
        ];
        let rest = json
            .without(&read_here)
            .with_defaults(r#"{"tie_word_embeddings": true}"#);
        let mut config =
            ConfigFile::parse(rest, || unreachable!("a config.json states its vocabulary"))?;
        for window in config
            .model
            .layers
            .iter_mut()
            .filter_map(|it| it.window.as_mut())
        {
            if halves_window {
                *window = *window / 2 + 1;
            } else if !causal {
                return Err(json.unsupported("sliding windows where `is_causal` is false"));
            }
        }
        Ok((Self::Decoder(Box::new(config)), causal))
    }

    fn dim(&self) -> usize {
        match self {
            Self::Bert(config, _) => config.dim,
            Self::Decoder(config) => config.model.dim,
        }
    }

    fn max_positions(&self) -> Option<usize> {
        match self {
            Self::Bert(config, _) => Some(config.max_positions()),
            Self::Decoder(config) => config.model.max_positions,
        }
    }
}

/// For a model whose files name no pooling: its own classifier if it has one, or else the mean.
fn add_head(
    json: &JsonObject,
    body: &Body,
    sentence: &mut SentenceConfig,
) -> Result<Option<Text>, Error> {
    let classes: Vec<String> = json.get("architectures")?.unwrap_or_default();
    sentence.reranks |= classes
        .iter()
        .any(|it| it.ends_with("ForSequenceClassification"));
    let Body::Bert(config, relative) = body else {
        return Err(json.unsupported(format!(
            "a decoder whose {} has no Pooling",
            sentence::MODULES
        )));
    };
    if !sentence.reranks {
        sentence.pooling.push("mean".into());
        let note = "the model's files name no pooling, so an embedding is the mean over the tokens, as in sentence-transformers";
        return Ok(Some(note.into()));
    }
    let labels = match json.value("id2label") {
        Some(_) => json.object("id2label")?.entries().count(),
        None => json.get("num_labels")?.unwrap_or(2),
    };
    if labels != 1 {
        return Err(json.unsupported(format!(
            "classifiers with {labels} labels, only rerankers, which have one"
        )));
    }
    let [first, second, between] = relative.classifier;
    sentence.pooling.push("cls".into());
    for (name, outputs, activation) in [(first, config.dim, between), (second, 1, "Identity")] {
        sentence.modules.push(Module::Dense(Dense {
            shape: [outputs, config.dim],
            bias: true,
            activation: activation.into(),
            stored: Stored::Body(name),
        }));
    }
    Ok(None)
}

/// The function on a score has had three places, and is the sigmoid if none names it.
fn set_score_activation(
    json: &JsonObject,
    newest: Option<String>,
    sentence: &mut SentenceConfig,
) -> Result<(), Error> {
    let older = torch_class(&json.object("sentence_transformers")?, "activation_fn")?;
    let oldest = torch_class(json, "sbert_ce_default_activation_function")?;
    let class = newest.or(older).or(oldest).unwrap_or("Sigmoid".into());
    match sentence.modules.last_mut() {
        Some(Module::Dense(last)) if last.shape[0] == 1 && class == "Identity" => {}
        Some(Module::Dense(last)) if last.shape[0] == 1 && last.activation == "Identity" => {
            last.activation = class
        }
        _ => return Err(json.unsupported("a reranker that does not end in one plain score")),
    }
    Ok(())
}
