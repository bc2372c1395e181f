//! What a file says about itself, beyond ExecuTorch's metadata methods.

use ptero_problem::{Explain, Problem, problem};

use ptero_tokenizer::{ChatConfig, TokenizerSettings};
use serde::{Deserialize, Serialize};

use crate::{MethodRoles, Role, StateKind};

/// The description that ptero's exporter stores in each program, as JSON.
///
/// Readers skip keys that they do not know, so adding one keeps the format version, unless
/// a reader that skips it would give wrong results.
///
/// ```
/// use ptero_runner_llama::Manifest;
///
/// let mut manifest = Manifest::new("SmolLM2-135M-Instruct", 49152);
/// manifest.stop_ids = vec![2];
/// assert_eq!(Manifest::from_bytes(&manifest.to_bytes())?, manifest);
/// # Ok::<(), ptero_runner_llama::ManifestError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    format_version: u32,
    /// The model's name, for people.
    pub model: String,
    /// The number of logits at each position.
    pub vocab_size: u32,
    /// How a conversation becomes a prompt. A base model has none.
    pub chat_template: Option<ChatConfig>,
    /// What the model's folder adds to the stored tokenizer file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tokenizer_settings: Option<TokenizerSettings>,
    /// The token put before a prompt that no template formats, if the model expects one.
    pub bos_id: Option<u32>,
    /// The tokens that end an answer.
    #[serde(default)]
    pub stop_ids: Vec<u32>,
    /// The defaults of an answer that the checkpoint states, if it states any.
    #[serde(default, rename = "sampling", skip_serializing_if = "Option::is_none")]
    pub generation_config: Option<crate::GenerationConfig>,
    /// What a model that embeds or reranks texts needs besides its methods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoder: Option<crate::EncoderConfig>,
    /// The chip that the model was quantized for, such as `SM8650`.
    pub soc: Option<String>,
    /// The version of Qualcomm's SDK that compiled the file.
    pub sdk_version: Option<String>,
    /// The quantization recipe's name, such as `16a4w`.
    pub recipe: Option<String>,
    /// The mean size of a decoder weight, codes and scales together.
    pub bits_per_weight: Option<f64>,
    /// Whether the file was built so that the x86 emulator can load it.
    #[serde(default)]
    pub emulator: bool,
    /// What the export measured.
    #[serde(default)]
    pub quality: Quality,
    /// How fast the export expected the NPU to be.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimated_speed: Option<EstimatedSpeed>,
    /// The file name, without a folder, of the same model lowered for the CPU.
    pub twin: Option<String>,
    /// In a twin, the file name of the program for the NPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub twin_of: Option<String>,
    /// How each method is called, and which network it belongs to. Without it, the file holds one
    /// decoder, with ExecuTorch's order of inputs and outputs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub methods: Vec<MethodRoles>,
    /// How pictures reach the decoder, if the model takes them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    image_encoder: Option<crate::ImageEncoder>,
}

/// Agreement between the forms of one model. Each figure is absent unless it was measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Quality {
    /// Mean KL divergence, in nats, of the quantized model from the float one.
    pub kl: Option<f64>,
    /// The share of positions where those two pick the same token.
    pub top1: Option<f64>,
    /// Mean KL divergence, in nats, of Qualcomm's emulator from the twin.
    pub emulator_kl: Option<f64>,
    /// The share of positions where those two pick the same token.
    pub emulator_top1: Option<f64>,
    /// For outputs that are not logits, the mean cosine between the twin's and the float ones.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cosine: Option<f64>,
    /// The same between Qualcomm's emulator and the twin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub emulator_cosine: Option<f64>,
}

/// A decoder's speed on the NPU, from the compiler's count of bytes. No device was timed for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EstimatedSpeed {
    /// The chip whose published speeds were used.
    pub based_on: String,
    /// For each length of the file.
    pub lengths: Vec<LengthSpeed>,
}

/// The speed in one length of a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LengthSpeed {
    /// The length.
    pub context: usize,
    /// For a prompt that fills it.
    pub prefill_tokens_per_s: f64,
    /// At its end.
    pub decode_tokens_per_s: f64,
}

/// Why a manifest could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
pub enum ManifestError {
    /// A later ptero wrote the file.
    TooNew {
        /// The file's format version.
        found: u64,
    },
    /// The bytes are not a manifest.
    Damaged(String),
}

impl Explain for ManifestError {
    fn problem(&self) -> Problem {
        match self {
            Self::TooNew { found } => problem!(
                "the file has format version {found} and this ptero reads up to version ",
                Manifest::FORMAT_VERSION.to_string();
                "update ptero, or export the model again with this one"
            ),
            Self::Damaged(how) => problem!(
                "the file's manifest is damaged ({how})";
                "download or export the file again"
            ),
        }
    }
}

impl Manifest {
    /// The key of the named data that holds the manifest.
    pub const KEY: &str = "ptero.manifest";
    /// The key of the named data that holds the tokenizer file's bytes.
    pub const TOKENIZER_KEY: &str = "ptero.tokenizer";
    /// The newest format version that this crate reads. It writes the lowest that a file needs.
    pub const FORMAT_VERSION: u32 = 3;
    const MAX_BYTES: usize = 4 << 20;

    /// A manifest with every optional field empty.
    pub fn new(model: impl Into<String>, vocab_size: u32) -> Self {
        Self {
            format_version: 1,
            model: model.into(),
            vocab_size,
            chat_template: None,
            tokenizer_settings: None,
            bos_id: None,
            stop_ids: Vec::new(),
            generation_config: None,
            encoder: None,
            soc: None,
            sdk_version: None,
            recipe: None,
            bits_per_weight: None,
            emulator: false,
            quality: Quality::default(),
            estimated_speed: None,
            twin: None,
            twin_of: None,
            methods: Vec::new(),
            image_encoder: None,
        }
    }

    /// Sets how text becomes ids, and raises the format version if a reader of version 1 would
    /// get other ids.
    pub fn set_language(&mut self, chat: Option<ChatConfig>, settings: Option<TokenizerSettings>) {
        if settings.is_some() || chat.iter().any(|it| !it.special_tokens.is_empty()) {
            self.format_version = self.format_version.max(2);
        }
        (self.chat_template, self.tokenizer_settings) = (chat, settings);
    }

    /// Sets the methods, and raises the format version if a reader of version 2 would call them
    /// wrongly.
    pub fn set_methods(&mut self, methods: Vec<MethodRoles>) {
        let is_new_role = |role: &Role| {
            let is_ring = matches!(role.state(), Some(StateKind::Cache { window: Some(_) }));
            is_ring || *role == Role::LastToken
        };
        let is_new =
            |it: &MethodRoles| it.short_rope.is_some() || it.inputs.iter().any(is_new_role);
        if methods.iter().any(is_new) {
            self.format_version = self.format_version.max(3);
        }
        self.methods = methods;
    }

    /// Describes the image encoder, and raises the format version, as a reader of version 2 cannot
    /// call a decoder that takes pictures.
    pub fn set_image_encoder(&mut self, encoder: crate::ImageEncoder) {
        self.format_version = self.format_version.max(3);
        self.image_encoder = Some(encoder);
    }

    /// How pictures reach the decoder, if the model takes them.
    pub fn image_encoder(&self) -> Option<&crate::ImageEncoder> {
        self.image_encoder.as_ref()
    }

    /// What the model's folder adds to the tokenizer file under [`Self::TOKENIZER_KEY`].
    pub fn tokenizer_settings(&self) -> Option<&TokenizerSettings> {
        self.tokenizer_settings.as_ref()
    }

    /// The format version that the manifest was written in.
    pub fn format_version(&self) -> u32 {
        self.format_version
    }

    /// The manifest of a program, if it has one.
    pub fn of(program: &ptero_runtime::Program) -> Result<Option<Self>, ManifestError> {
        let bytes = program.named_data(Self::KEY);
        bytes.map(|bytes| Self::from_bytes(&bytes)).transpose()
    }

    /// Parses the named data under [`Self::KEY`], which may hold up to 4 MiB.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ManifestError> {
        #[derive(Deserialize)]
        struct Version {
            format_version: u64,
        }
        if bytes.len() > Self::MAX_BYTES {
            return Err(ManifestError::Damaged("it is larger than 4 MiB".into()));
        }
        let damaged = |error: serde_json::Error| ManifestError::Damaged(error.to_string());
        // The version comes first, as a later format may give the other keys other types.
        let version: Version = serde_json::from_slice(bytes).map_err(damaged)?;
        if version.format_version > Self::FORMAT_VERSION.into() {
            return Err(ManifestError::TooNew {
                found: version.format_version,
            });
        }
        serde_json::from_slice(bytes).map_err(damaged)
    }

    /// The bytes to store under [`Self::KEY`].
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a struct of strings and numbers always serializes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_keys_are_skipped_and_optional_ones_may_be_absent() {
        let json = br#"{"format_version":1,"model":"m","vocab_size":8,"later":[1],
                        "quality":{"kl":0.5,"later":1}}"#;
        let mut expected = Manifest::new("m", 8);
        expected.quality.kl = Some(0.5);
        assert_eq!(Manifest::from_bytes(json).unwrap(), expected);
    }

    #[test]
    fn a_newer_version_is_named_even_if_its_keys_changed_type() {
        let error = Manifest::from_bytes(br#"{"format_version":99,"model":{}}"#).unwrap_err();
        assert!(matches!(error, ManifestError::TooNew { found: 99 }));
        assert!(error.to_string().contains("update ptero"));
    }

    #[test]
    fn every_truncation_is_damage() {
        let bytes = Manifest::new("m", 8).to_bytes();
        for len in 0..bytes.len() {
            let result = Manifest::from_bytes(&bytes[..len]);
            assert!(matches!(result, Err(ManifestError::Damaged(_))));
        }
    }
}
