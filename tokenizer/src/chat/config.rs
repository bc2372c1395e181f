//! Where chat templates come from: a model's files, or the built-in set.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::pretrained::Folder;
use crate::{Error, Result, file};

const WHAT: &str = "tokenizer_config.json";

/// The name, then the template with its BOS and EOS. `None` is a model that takes plain prompts.
type Builtin = (
    &'static str,
    Option<(&'static str, Option<&'static str>, &'static str)>,
);

const CHATML: &str = include_str!("templates/chatml.jinja");
const GEMMA: &str = include_str!("templates/gemma.jinja");
const BUILTINS: [Builtin; 15] = [
    ("chatml", Some((CHATML, None, "<|im_end|>"))),
    ("codegen", None),
    ("gemma", Some((GEMMA, Some("<bos>"), "<end_of_turn>"))),
    ("gemma2", Some((GEMMA, Some("<bos>"), "<end_of_turn>"))),
    ("gemma3", Some((GEMMA, Some("<bos>"), "<end_of_turn>"))),
    (
        "gemma4",
        Some((
            include_str!("templates/gemma4.jinja"),
            Some("<bos>"),
            "<turn|>",
        )),
    ),
    (
        "glm",
        Some((include_str!("templates/glm.jinja"), None, "<|user|>")),
    ),
    (
        "granite",
        Some((
            include_str!("templates/granite.jinja"),
            None,
            "<|end_of_text|>",
        )),
    ),
    ("llama2", None),
    (
        "llama3",
        Some((
            include_str!("templates/llama3.jinja"),
            Some("<|begin_of_text|>"),
            "<|eot_id|>",
        )),
    ),
    (
        "phi_4_mini",
        Some((include_str!("templates/phi4.jinja"), None, "<|end|>")),
    ),
    ("qwen2_5", None),
    (
        "qwen3",
        Some((include_str!("templates/qwen3.jinja"), None, "<|im_end|>")),
    ),
    (
        "smollm2_135m",
        Some((
            include_str!("templates/smollm2.jinja"),
            Some("<|im_start|>"),
            "<|im_end|>",
        )),
    ),
    ("smollm3", Some((CHATML, None, "<|im_end|>"))),
];

/// A model's chat format: all that is needed to make a [`ChatTemplate`](crate::ChatTemplate), in a
/// form that can be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChatConfig {
    /// The Jinja source.
    pub template: String,
    /// The value of the template's `bos_token`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bos_token: Option<String>,
    /// The value of the template's `eos_token`, which ends the model's turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub eos_token: Option<String>,
    /// The other special tokens that the template names, such as `pad_token`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub special_tokens: BTreeMap<String, String>,
    /// The template named `tool_use`, which takes the other's place when there are tools.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_template: Option<String>,
}

impl ChatConfig {
    /// A template that needs no BOS or EOS.
    pub fn new(template: impl Into<String>) -> Self {
        Self {
            template: template.into(),
            bos_token: None,
            eos_token: None,
            special_tokens: BTreeMap::new(),
            tool_template: None,
        }
    }

    /// Reads the chat format from a model's folder: `tokenizer_config.json` and its
    /// [companions](crate::Pretrained::COMPANIONS). Any may be missing, and `chat_template.jinja`
    /// wins over a template in the config. Gives `None` if there is no template.
    pub fn from_dir(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        Folder::read(folder.as_ref())?.chat_config()
    }

    /// Like [`Self::from_dir`], on the content of `tokenizer_config.json` and `chat_template.jinja`.
    pub fn from_bytes(
        tokenizer_config: &[u8],
        chat_template: Option<&[u8]>,
    ) -> Result<Option<Self>> {
        let template = chat_template.map(Self::parse_template).transpose()?;
        Self::combine(&parse_settings(tokenizer_config)?, template, None)
    }

    pub(crate) fn parse_template(bytes: &[u8]) -> Result<String> {
        not_empty(&file::text(bytes)?)
    }

    /// Whether `token` is among what the format may put into a prompt.
    pub(crate) fn writes(&self, token: &str) -> bool {
        let mut templates = self.tool_template.iter().chain([&self.template]);
        let named = self
            .bos_token
            .iter()
            .filter(|_| self.template.contains("bos_token"));
        let mut named = named
            .chain(&self.eos_token)
            .chain(self.special_tokens.values());
        templates.any(|template| template.contains(token)) || named.any(|text| text == token)
    }

    pub(crate) fn combine(
        settings: &Map<String, Value>,
        template: Option<String>,
        tool_template: Option<String>,
    ) -> Result<Option<Self>> {
        let setting = settings.get("chat_template").unwrap_or(&Value::Null);
        let (template, tool_template) = match template {
            Some(template) => (Some(template), tool_template),
            None => (
                default_template(setting)?,
                named(setting, "tool_use").map(String::from),
            ),
        };
        let Some(template) = template else {
            return Ok(None);
        };
        let mut config = Self {
            bos_token: token(settings, "bos_token")?,
            eos_token: token(settings, "eos_token")?,
            tool_template,
            ..Self::new(template)
        };
        for (name, setting) in settings {
            let mut templates = config.tool_template.iter().chain([&config.template]);
            if name.ends_with("_token")
                && !matches!(name.as_str(), "bos_token" | "eos_token")
                && templates.any(|template| template.contains(name))
                && let Some(text) = setting.as_str().or_else(|| setting["content"].as_str())
            {
                config.special_tokens.insert(name.clone(), text.into());
            }
        }
        Ok(Some(config))
    }

    /// The built-in format of this name: `chatml`, or a value of ExecuTorch's
    /// `--decoder_model_version`. Gives `None` for `llama2`, `qwen2_5` and `codegen`, whose prompts
    /// that runner passes through unchanged.
    pub fn builtin(name: &str) -> Result<Option<Self>> {
        let (_, format) = BUILTINS
            .iter()
            .find(|builtin| builtin.0 == name)
            .ok_or_else(|| {
                let known = Self::builtin_names().collect::<Vec<_>>().join(", ");
                Error::UnknownTemplate {
                    name: name.to_owned(),
                    known,
                }
            })?;
        Ok(format.map(|(template, bos, eos)| Self {
            bos_token: bos.map(String::from),
            eos_token: Some(eos.to_owned()),
            ..Self::new(template)
        }))
    }

    /// The names that [`Self::builtin`] knows.
    pub fn builtin_names() -> impl Iterator<Item = &'static str> {
        BUILTINS.iter().map(|builtin| builtin.0)
    }
}

fn parse_settings(bytes: &[u8]) -> Result<Map<String, Value>> {
    serde_json::from_str(&file::text(bytes)?).map_err(|error| Error::malformed(WHAT, error))
}

fn not_empty(template: &str) -> Result<String> {
    match template.trim() {
        "" => Err(Error::EmptyTemplate),
        _ => Ok(template.to_owned()),
    }
}

/// `chat_template` is a string, or a list of named templates.
fn default_template(setting: &Value) -> Result<Option<String>> {
    let template = match setting {
        Value::Null => return Ok(None),
        Value::Array(_) => named(setting, "default"),
        other => other.as_str(),
    };
    let reason = "`chat_template` is neither a string nor a list with a template named `default`";
    not_empty(template.ok_or_else(|| Error::malformed(WHAT, reason))?).map(Some)
}

fn named<'a>(templates: &'a Value, name: &str) -> Option<&'a str> {
    let mut entries = templates.as_array()?.iter();
    entries.find(|entry| entry["name"] == name)?["template"].as_str()
}

/// A token is a string, or an object with the string under `content`.
fn token(settings: &Map<String, Value>, key: &str) -> Result<Option<String>> {
    let Some(setting) = settings.get(key).filter(|setting| !setting.is_null()) else {
        return Ok(None);
    };
    match setting.as_str().or_else(|| setting["content"].as_str()) {
        Some(text) => Ok(Some(text.to_owned())),
        None => Err(Error::malformed(WHAT, format!("`{key}` is not a token"))),
    }
}
