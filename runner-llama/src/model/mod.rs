//! A model that takes and gives text.

mod answer;
mod backend;
mod chat;
mod companions;
mod constraint;
mod cycle;
mod generate;
mod generation;
mod generation_config;
mod json;
mod load_options;
mod lookup;
mod pictures;
mod request;
mod speculation;
mod state;
mod tools;
mod writer;

use std::path::Path;
use std::sync::{Arc, OnceLock};

use ptero_dialect::Dialect;
use ptero_runtime::Program;
use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};

use crate::decoder::Contract;
use crate::doctor::{Diagnosis, Finding, Severity};
use crate::{Decoder, Error, Manifest, embedder, inspect};
pub use answer::{Answer, Stats, Stop, Token};
pub use backend::BackendKind;
pub(crate) use backend::{BACKEND_IDS, Backends};
pub use chat::Chat;
pub(crate) use companions::{Companions, image_encoder, refuse_companion};
pub use constraint::Constraint;
pub use generation::Generation;
pub use generation_config::GenerationConfig;
pub use json::messages_from_json;
pub(crate) use json::{field, read};
pub use load_options::LoadOptions;
use pictures::{Encoder, LaidOut, PictureCache};
pub use request::Request;
pub use speculation::Speculation;
pub use state::StateError;
pub use tools::{ToolCall, ToolChoice};
#[cfg(feature = "cli")]
pub(crate) use {
    chat::OtherConversation,
    request::place_pictures,
    state::{Conversation, Restored, is_vacant},
};

/// What a model is to answer or continue.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// A user's message, laid out by the chat template; a model with none continues the text.
    /// Special-token text in it stays text.
    User(&'a str),
    /// A conversation, laid out by the chat template. Special-token text in it stays text. Its
    /// messages may hold [pictures](Message::with_picture).
    Messages(&'a [Message]),
    /// Text to continue, in which special tokens count as such. It gets the model's BOS token
    /// unless it starts with it.
    Raw(&'a str),
    /// Token ids, used as they are. This needs no tokenizer.
    Ids(&'a [u32]),
}

/// A language model with its tokenizer, chat template and cache.
///
/// Loading verifies the checksums of a file that ptero exported. Other files have none, and damage
/// to one can crash Qualcomm's library, which runs inside the calling process.
#[derive(Debug)]
pub struct Model {
    decoder: Decoder,
    encoder: Option<Encoder>,
    picture_cache: PictureCache,
    backend: BackendKind,
    manifest: Option<Manifest>,
    tokenizer: Option<Tokenizer>,
    template: Option<ChatTemplate>,
    dialect: OnceLock<Dialect>,
    bos_id: Option<u32>,
    stop_ids: Vec<u32>,
    findings: Vec<Finding>,
    /// Kept for its fingerprint, which only a saved state needs.
    program: Program,
    fingerprint: OnceLock<u64>,
    vocabulary: Option<Arc<constraint::Vocabulary>>,
    drafter: Option<speculation::Drafter>,
}

impl Model {
    /// Loads a `.pte` file with the default options.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(path, &LoadOptions::default())
    }

    /// Checks a `.pte` file against this machine, and loads it on the backend that it was made for.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let program = inspect::with_data(inspect::open_verified(path)?, path, &options.data)?;
        let manifest = Manifest::of(&program)?;
        let backend = BackendKind::of(&program);
        embedder::refuse_encoder(manifest.as_ref())?;
        refuse_companion(&program, path)?;
        let point_to_twin = |cause| backend.point_to_twin(cause, path, manifest.as_ref());
        let mut diagnosis = backend.check(&program, options).map_err(point_to_twin)?;
        let contract = Contract::detect(&program)?;
        let tokenizer = load_tokenizer(&program, options.tokenizer.as_deref(), contract.vocab)?;
        let companions = Companions::find(&contract, path, tokenizer.as_ref(), &mut diagnosis)?;
        let config = match (&manifest, &tokenizer) {
            (Some(manifest), _) if manifest.chat_template.is_some() => {
                manifest.chat_template.clone()
            }
            (_, Some(tokenizer)) if options.chat_template.is_some() => {
                (options.chat_template.clone()).filter(|it| suits(it, tokenizer, &mut diagnosis))
            }
            (None, Some(tokenizer)) => find_template(tokenizer, options.tokenizer.as_deref())?,
            _ => None,
        };
        // ExecuTorch's `get_bos_id` is 1 for every model, unless its user has set it.
        let bos_id = match &manifest {
            Some(manifest) => manifest.bos_id,
            None => tokenizer.as_ref().and_then(Tokenizer::bos_id),
        };
        let stop_ids = match (&manifest, &tokenizer) {
            (Some(manifest), _) if !manifest.stop_ids.is_empty() => manifest.stop_ids.clone(),
            (_, Some(tokenizer)) => {
                let mut stated = stated_stop_ids(&program);
                stated.retain(|&id| tokenizer.is_special(id));
                [tokenizer.chat_stop_ids(config.as_ref()), stated].concat()
            }
            _ => stated_stop_ids(&program),
        };
        let template = config.map(ChatTemplate::new).transpose()?;
        let (decoder, encoder) = backend::load_networks(
            &program,
            manifest.as_ref(),
            companions.as_ref(),
            options,
            &mut diagnosis,
        )
        .map_err(point_to_twin)?;
        if options.speculation.is_asked_for() && decoder.narrowest_wide_call().is_none() {
            let cause = "speculation has no effect, as no method of the file can check several tokens at once";
            diagnosis.report(
                Severity::Warning,
                "options",
                cause,
                "export the model in hybrid mode, or in ExecuTorch with `generate_full_logits`",
            );
        }
        let mut model = Self {
            template,
            decoder,
            encoder,
            picture_cache: PictureCache::default(),
            backend,
            manifest,
            tokenizer,
            bos_id,
            stop_ids,
            findings: diagnosis.findings,
            program,
            fingerprint: OnceLock::new(),
            dialect: OnceLock::new(),
            vocabulary: None,
            drafter: None,
        };
        model.drafter = model.drafter(options)?;
        Ok(model)
    }

    /// The tokenizer in a `.pte` file. This loads no weights and needs no backend.
    pub fn read_tokenizer(path: impl AsRef<Path>) -> Result<Tokenizer, Error> {
        let program = inspect::open_verified(path.as_ref())?;
        let vocab = match Manifest::of(&program)? {
            Some(manifest) if manifest.encoder.is_some() => manifest.vocab_size as usize,
            _ => Contract::detect(&program)?.vocab,
        };
        load_tokenizer(&program, None, vocab)?.ok_or(Error::NoTokenizer)
    }

    /// The most tokens that a prompt and its answer can have together.
    pub fn context_len(&self) -> usize {
        self.decoder.context_len()
    }

    /// How many tokens of the context `prompt` takes, with the tools of `generation`.
    pub fn count_tokens(
        &self,
        prompt: Prompt<'_>,
        generation: &Generation,
    ) -> Result<usize, Error> {
        Ok(self.encode(prompt, &generation.chat_options())?.len())
    }

    /// What runs the model.
    pub fn backend(&self) -> BackendKind {
        self.backend
    }

    /// The warnings and notes of the checks before loading.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The file's description of itself, if ptero exported it.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    /// The tokenizer, if the file holds one or one was given.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.tokenizer.as_ref()
    }

    /// The chat template, if the model has one.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.template.as_ref()
    }

    /// The model at the level of ids and logits.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// The same, to feed or to reset.
    pub fn decoder_mut(&mut self) -> &mut Decoder {
        &mut self.decoder
    }

    /// The ids that the model is given for `prompt`, with the image token for each row of a picture.
    pub fn encode(&self, prompt: Prompt<'_>, options: &ChatOptions) -> Result<Vec<u32>, Error> {
        Ok(self.lay_out(prompt, options)?.ids)
    }

    fn lay_out(&self, prompt: Prompt<'_>, options: &ChatOptions) -> Result<LaidOut, Error> {
        let tokenizer = || self.tokenizer.as_ref().ok_or(Error::NoTokenizer);
        let plain = |text, special| {
            let mut ids = tokenizer()?.encode(text, special)?;
            if let Some(bos) = self.bos_id.filter(|bos| ids.first() != Some(bos)) {
                ids.insert(0, bos);
            }
            Ok(LaidOut::text(ids))
        };
        match prompt {
            Prompt::Ids(ids) => Ok(LaidOut::text(ids.to_vec())),
            Prompt::Raw(text) => plain(text, SpecialTokens::Recognize),
            Prompt::User(text) if self.template.is_none() => plain(text, SpecialTokens::AsText),
            Prompt::User(text) => self.lay_out_messages(&[Message::user(text)], options),
            Prompt::Messages(messages) => self.lay_out_messages(messages, options),
        }
    }
}

/// The tokenizer at `path`, else the program's own, checked against the model's vocabulary.
pub(crate) fn load_tokenizer(
    program: &Program,
    path: Option<&Path>,
    vocab: usize,
) -> Result<Option<Tokenizer>, Error> {
    let manifest = Manifest::of(program)?;
    let settings = manifest.as_ref().and_then(Manifest::tokenizer_settings);
    let settings = settings.cloned().unwrap_or_default();
    let tokenizer = match (path, program.named_data(Manifest::TOKENIZER_KEY)) {
        // Another exporter's file says nothing of added tokens, but the tokenizer's folder may.
        (Some(path), _) if manifest.is_none() => {
            ptero_tokenizer::Pretrained::find(path, None)?.tokenizer
        }
        (Some(path), _) => settings.load_file(path)?,
        (None, Some(bytes)) => settings.load_bytes(&bytes)?,
        (None, None) => return Ok(None),
    };
    tokenizer.check_fits(vocab)?;
    Ok(Some(tokenizer))
}

/// The stop tokens that a file of ExecuTorch's states, unless that is only its default of 2.
fn stated_stop_ids(program: &Program) -> Vec<u32> {
    let methods = ["get_eos_ids", "get_eos_id"].into_iter();
    let values = methods.filter_map(|name| program.metadata(name)).flatten();
    let ids: Vec<u32> = values
        .filter_map(|it| it.as_int()?.try_into().ok())
        .collect();
    if ids.iter().all(|&id| id == 2) {
        Vec::new()
    } else {
        ids
    }
}

fn find_template(tokenizer: &Tokenizer, path: Option<&Path>) -> Result<Option<ChatConfig>, Error> {
    let path = path.and_then(|path| std::path::absolute(path).ok());
    let beside = path
        .as_deref()
        .and_then(Path::parent)
        .map(ChatConfig::from_dir);
    Ok((beside.transpose()?.flatten()).or_else(|| tokenizer.implied_chat_config()))
}

/// Another family's template would reach the model as ordinary text.
fn suits(config: &ChatConfig, tokenizer: &Tokenizer, diagnosis: &mut Diagnosis) -> bool {
    let missing = (config.eos_token.as_ref()).filter(|end| tokenizer.token_to_id(end).is_none());
    if let Some(end) = missing {
        diagnosis.report(
            Severity::Warning,
            "template",
            format!("the chat template is not applied, as the tokenizer has no {end}"),
            "name the template of this model's family",
        );
    }
    missing.is_none()
}
