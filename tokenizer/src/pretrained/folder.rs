//! Reads what a model's folder says about its tokenizer, by the rules of `transformers` 5.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::added::AddedToken;
use crate::{ChatConfig, Error, Result, file};

pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const PROCESSOR_TEMPLATE: &str = "chat_template.json";
pub(super) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";

pub(super) const TOKENIZER_NAMES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];
const TEMPLATE_KEY: &str = "chat_template";

/// The standard special tokens, in the order in which new ones get their ids.
const NAMED_TOKENS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];
/// The families that take their `tokenizer.json` as it is, whatever class their files name.
const FAMILIES_WITHOUT_CLASS: [&str; 5] = ["granite", "ministral", "mistral", "phi3", "qwen2"];
const LLAMA_TOKENS: &[(&str, &str)] = &[
    ("bos_token", "<s>"),
    ("eos_token", "</s>"),
    ("unk_token", "<unk>"),
];
const GEMMA_TOKENS: &[(&str, &str)] = &[
    ("bos_token", "<bos>"),
    ("eos_token", "<eos>"),
    ("unk_token", "<unk>"),
    ("pad_token", "<pad>"),
    ("mask_token", "<mask>"),
];
const END_OF_TEXT: &str = "<|endoftext|>";

/// The Python class that would load the folder.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Class {
    Llama,
    Gemma,
    /// The byte-level classes are here too. `GPT2Tokenizer` would drop steps of the
    /// `tokenizer.json` that the model was trained with, such as SmolLM2's splitting of digits.
    #[default]
    Generic,
}

#[derive(Default)]
pub(crate) struct Folder {
    /// The folder that errors name: the first with a config.
    path: PathBuf,
    has_config: bool,
    /// Whether the folder has a tokenizer file, all of whose settings its config holds.
    is_whole: bool,
    config: Map<String, Value>,
    /// The special tokens of the class, for those that `config` leaves open.
    default_tokens: &'static [(&'static str, &'static str)],
    template: Option<String>,
    tool_template: Option<String>,
    /// The content of `added_tokens.json`.
    listed_tokens: BTreeMap<String, u32>,
    pub(super) class: Class,
    pub(super) notes: Vec<String>,
}

impl Folder {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_layers(&[path])
    }

    /// Reads a fine-tune's folder and those behind it, each of which adds what the earlier lack.
    pub(super) fn read_layers(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let mut folder = Self::default();
        let mut model = None;
        for path in paths.iter().map(AsRef::as_ref) {
            folder.inherit(Self::read_one(path)?);
            // The model's config is for the checkpoint's reader to complain about.
            model = model.or_else(|| optional_json(path, "config.json").unwrap_or_default());
        }
        folder.choose_class(&model.unwrap_or(Value::Null));
        Ok(folder)
    }

    fn inherit(&mut self, mut base: Self) {
        let listed = base.config.remove(TEMPLATE_KEY).filter(|it| !it.is_null());
        if !self.has_template() {
            self.template = base.template;
            self.tool_template = self.tool_template.take().or(base.tool_template);
            self.config
                .extend(listed.map(|it| (TEMPLATE_KEY.into(), it)));
            self.notes.extend(base.notes);
        }
        if self.is_whole {
            // The other settings describe the base's tokenizer file, which is not used.
            base.config
                .retain(|name, _| NAMED_TOKENS.contains(&name.as_str()));
        } else {
            base.listed_tokens.append(&mut self.listed_tokens);
            self.listed_tokens = base.listed_tokens;
        }
        for (name, value) in base.config {
            self.config.entry(name).or_insert(value);
        }
        if !self.has_config {
            self.path = base.path;
            self.has_config = base.has_config;
        }
        self.is_whole |= base.is_whole;
    }

    fn has_template(&self) -> bool {
        self.template.is_some()
            || self
                .config
                .get(TEMPLATE_KEY)
                .is_some_and(|it| !it.is_null())
    }

    fn read_one(path: &Path) -> Result<Self> {
        path.read_dir().map_err(|cause| Error::Io {
            path: path.to_owned(),
            cause,
        })?;
        let config: Option<Map<_, _>> = optional_json(path, CONFIG)?;
        let mut folder = Self {
            path: path.to_owned(),
            has_config: config.is_some(),
            is_whole: config.is_some() && TOKENIZER_NAMES.iter().any(|it| path.join(it).exists()),
            config: config.unwrap_or_default(),
            template: optional(&path.join(TEMPLATE), ChatConfig::parse_template)?,
            tool_template: optional(&path.join(TOOL_TEMPLATE), ChatConfig::parse_template)?,
            ..Self::default()
        };
        // The two older files count only where the config does not list the added tokens.
        if !folder.config.contains_key("added_tokens_decoder") {
            let special: Option<Map<_, _>> = optional_json(path, SPECIAL_TOKENS)?;
            folder.config.extend(special.unwrap_or_default());
            folder.listed_tokens = optional_json(path, ADDED_TOKENS)?.unwrap_or_default();
        }
        if let Some(Value::Object(named)) = folder.config.get("extra_special_tokens") {
            folder.config.extend(named.clone());
        }
        if folder.template.is_none() {
            folder.read_processor_template()?;
        }
        Ok(folder)
    }

    /// Models that see images keep their template in a file of its own, which `AutoTokenizer` does
    /// not read. So it serves only where the config has none, or where ptero prepares pictures as
    /// the model's processor does.
    fn read_processor_template(&mut self) -> Result<()> {
        let Some(fields) = optional_json(&self.path, PROCESSOR_TEMPLATE)? else {
            return Ok(());
        };
        let path = self.path.join(PROCESSOR_TEMPLATE);
        let chat = ChatConfig::combine(&fields, None, None).map_err(|it| it.in_file(&path))?;
        let missing =
            || Error::malformed(PROCESSOR_TEMPLATE, "it has no `chat_template`").in_file(&path);
        let chat = chat.ok_or_else(missing)?;
        let processor = self.config.get("processor_class").and_then(Value::as_str);
        if !self.has_template()
            || matches!(processor, Some("Idefics3Processor" | "SmolVLMProcessor"))
        {
            self.template = Some(chat.template);
            self.tool_template = self.tool_template.take().or(chat.tool_template);
        } else if self.config.get(TEMPLATE_KEY) != fields.get(TEMPLATE_KEY) {
            self.notes.push(format!(
                "the chat template of {CONFIG} is used, and the other one, in {PROCESSOR_TEMPLATE}, is not"
            ));
        }
        Ok(())
    }

    fn choose_class(&mut self, model: &Value) {
        let family = model["model_type"].as_str().unwrap_or_default();
        let named = self.config.get("tokenizer_class").and_then(Value::as_str);
        let named = named.or(model["tokenizer_class"].as_str());
        (self.class, self.default_tokens) = match named.map(|it| it.trim_end_matches("Fast")) {
            _ if !self.has_config => return,
            _ if FAMILIES_WITHOUT_CLASS
                .iter()
                .any(|it| family.starts_with(it)) =>
            {
                return;
            }
            Some("LlamaTokenizer") => (Class::Llama, LLAMA_TOKENS),
            Some("GemmaTokenizer") => (Class::Gemma, GEMMA_TOKENS),
            None if family.starts_with("gemma") => (Class::Gemma, GEMMA_TOKENS),
            Some("GPT2Tokenizer") => (
                Class::Generic,
                &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT)][..],
            ),
            Some("Qwen2Tokenizer") => (
                Class::Generic,
                &[("eos_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)][..],
            ),
            _ => return,
        };
    }

    pub(super) fn default_to_sentencepiece_tokens(&mut self) {
        if self.default_tokens.is_empty() {
            self.default_tokens = LLAMA_TOKENS;
        }
    }

    pub(super) fn has_config(&self) -> bool {
        self.has_config
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.config.get(name)?.as_bool()
    }

    pub(super) fn bos_to_add(&self) -> Option<&str> {
        let default = self.default_tokens.iter().find(|it| it.0 == "bos_token");
        let text = (self.config.get("bos_token")).map_or(default.map(|it| it.1), text_of);
        text.filter(|_| self.flag("add_bos_token") == Some(true))
    }

    /// The end of a text, if the config names one.
    pub(super) fn eos(&self) -> Option<&str> {
        text_of(self.config.get("eos_token")?)
    }

    pub fn chat_config(&self) -> Result<Option<ChatConfig>> {
        let mut config = self.config.clone();
        for &(name, text) in self.default_tokens {
            config.entry(name).or_insert(text.into());
        }
        let chat = ChatConfig::combine(&config, self.template.clone(), self.tool_template.clone());
        chat.map_err(|error| error.in_file(&self.path.join(CONFIG)))
    }

    /// The tokens that are listed with an id, in the order of their ids.
    pub(super) fn numbered_tokens(&self) -> Result<Vec<AddedToken>> {
        let special = self.special_tokens();
        let mut tokens = Vec::new();
        for (text, &id) in &self.listed_tokens {
            let special = special.iter().any(|token| token.content == *text);
            tokens.push(AddedToken {
                special,
                normalized: !special,
                ..AddedToken::special(id, text)
            });
        }
        let decoder = self.config.get("added_tokens_decoder");
        for (id, entry) in decoder.and_then(Value::as_object).into_iter().flatten() {
            let parsed = id.parse().ok().zip(token(entry, entry["special"] == true));
            let (id, token) = parsed.ok_or_else(|| {
                let reason = format!("`added_tokens_decoder` has no token under `{id:.20}`");
                Error::malformed(CONFIG, reason).in_file(&self.path.join(CONFIG))
            })?;
            tokens.push(AddedToken { id, ..token });
        }
        tokens.sort_by_key(|token| token.id);
        Ok(tokens)
    }

    /// Whether [`Self::numbered_tokens`] have the last word over those of a `tokenizer.json`.
    pub(super) fn overrides_file(&self) -> bool {
        self.config.contains_key("added_tokens_decoder")
    }

    /// The tokens that are only named or listed as special, with no id.
    pub(super) fn special_tokens(&self) -> Vec<AddedToken> {
        let standard = NAMED_TOKENS.iter().filter_map(|&it| self.config.get(it));
        let is_own = |name: &str| name.ends_with("_token") && !NAMED_TOKENS.contains(&name);
        let own = self.config.iter().filter(|(name, _)| is_own(name));
        let lists = ["extra_special_tokens", "additional_special_tokens"].iter();
        let listed = lists.filter_map(|&name| self.config.get(name)?.as_array());
        (standard.chain(own.map(|(_, entry)| entry)))
            .chain(listed.flatten())
            .filter_map(|entry| token(entry, true))
            .collect()
    }
}

/// A token is a string, or an object with the string under `content`.
fn text_of(entry: &Value) -> Option<&str> {
    entry.as_str().or_else(|| entry["content"].as_str())
}

fn token(entry: &Value, special: bool) -> Option<AddedToken> {
    Some(AddedToken {
        id: 0,
        content: text_of(entry)?.to_owned(),
        single_word: entry["single_word"] == true,
        lstrip: entry["lstrip"] == true,
        rstrip: entry["rstrip"] == true,
        normalized: entry["normalized"].as_bool().unwrap_or(!special),
        special,
    })
}

fn optional<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<Option<T>> {
    // A link that leads nowhere is a file that failed to arrive, not one that the model lacks.
    let exists = path.symlink_metadata().is_ok();
    exists.then(|| file::load(path, parse)).transpose()
}

fn optional_json<T: DeserializeOwned>(folder: &Path, name: &'static str) -> Result<Option<T>> {
    optional(&folder.join(name), |bytes| {
        serde_json::from_str(&file::text(bytes)?).map_err(|error| Error::malformed(name, error))
    })
}
