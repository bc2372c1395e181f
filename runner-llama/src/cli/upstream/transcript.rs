//! Turns the prompts of ExecuTorch's runners into token ids.

use std::iter::repeat_n;

use ptero_tokenizer::{ChatConfig, ChatOptions, Message, SpecialTokens};

use super::UpstreamFlags;
use crate::cli::console::note;
use crate::cli::{Failure, prompt_file};
use crate::{Answer, Error, Model, Prompt};

/// One prompt.
pub(super) enum Turn {
    Text(String),
    Ids(Vec<u32>),
}

impl Turn {
    pub fn all(flags: &UpstreamFlags) -> Result<Vec<Self>, Failure> {
        if let Some(path) = &flags.tokenized_prompt {
            let bytes = prompt_file::read_bytes(path)?;
            let (words, rest) = bytes.as_chunks();
            let ids = words
                .iter()
                .map(|&it| u64::from_le_bytes(it).try_into().ok());
            let ids = ids.collect::<Option<_>>().filter(|_| rest.is_empty());
            let malformed = format!("{} is not a list of 64-bit token ids", path.display());
            return Ok(vec![Self::Ids(ids.ok_or(Failure::failed(malformed))?)]);
        }
        Ok(match &flags.prompt_file {
            Some(path) => vec![Self::Text(prompt_file::read_text(path)?)],
            None => flags.prompt.iter().cloned().map(Self::Text).collect(),
        })
    }
}

/// The prompts and answers so far.
#[derive(Clone)]
pub(super) struct Transcript {
    /// `None` if the prompts go to the model as they are.
    messages: Option<Vec<Message>>,
    ids: Vec<u32>,
    num_bos: Option<u8>,
    num_eos: u8,
}

impl Transcript {
    /// Decides whether the chat template applies, and says so where upstream would differ.
    pub fn new(flags: &UpstreamFlags, model: &Model, turns: &[Turn]) -> Result<Self, Failure> {
        let system = flags.system_prompt.as_ref().filter(|it| !it.is_empty());
        let mut templated = false;
        if let Some(Turn::Text(text)) = turns.first() {
            let tokenizer = model.tokenizer().ok_or(Failure::failed(
                "the file holds no tokenizer; name the model's with --tokenizer_path",
            ))?;
            let ids = (tokenizer.encode(text, SpecialTokens::Recognize)).map_err(Error::from)?;
            let formatted = ids.first().is_some_and(|&id| tokenizer.is_special(id));
            let version = flags.decoder_model_version.as_deref();
            let passes_through =
                version.is_some_and(|it| matches!(ChatConfig::builtin(it), Ok(None)));
            let own_template = model
                .manifest()
                .is_some_and(|it| it.chat_template.is_some());
            let has_template = model.chat_template().is_some() && (own_template || !passes_through);
            templated = has_template && !formatted;
            if has_template && formatted {
                note("the prompt starts with a special token, so no chat template is applied");
            } else if templated && (version.is_none() || own_template) {
                note("applying the model's chat template; `ptero-run run --raw` skips it");
            }
        }
        if system.is_some() && !templated {
            note("--system_prompt has no effect, as no chat template is applied");
        }
        Ok(Self {
            messages: templated.then(|| system.map(Message::system).into_iter().collect()),
            ids: Vec::new(),
            num_bos: flags.num_bos,
            num_eos: flags.num_eos.max((flags.eos == Some(true)).into()),
        })
    }

    /// Adds a prompt, and returns the ids of everything so far.
    pub fn ask(&mut self, model: &Model, turn: &Turn) -> Result<Vec<u32>, Error> {
        let text = match turn {
            Turn::Text(text) => text,
            Turn::Ids(ids) => {
                self.ids.extend(ids);
                return Ok(self.ids.clone());
            }
        };
        let tokenizer = model.tokenizer().ok_or(Error::NoTokenizer)?;
        let options = ChatOptions::default();
        match &mut self.messages {
            Some(messages) => {
                messages.push(Message::user(text));
                self.ids = model.encode(Prompt::Messages(messages), &options)?;
            }
            None if self.ids.is_empty() => self.ids = model.encode(Prompt::Raw(text), &options)?,
            None => (self.ids).extend(tokenizer.encode(text, SpecialTokens::Recognize)?),
        }
        let lacks = |flag| Error::Setting(format!("{flag} names a token that the tokenizer lacks"));
        match (self.num_bos, tokenizer.bos_id()) {
            (Some(count), Some(bos)) => {
                let present = self.ids.iter().take_while(|&&id| id == bos).count();
                self.ids.splice(..present, repeat_n(bos, count.into()));
            }
            (Some(1..), None) => return Err(lacks("--num_bos")),
            _ => {}
        }
        if self.num_eos > 0 {
            let eos = tokenizer.eos_id().ok_or_else(|| lacks("--num_eos"))?;
            self.ids.extend(repeat_n(eos, self.num_eos.into()));
        }
        Ok(self.ids.clone())
    }

    /// The prompt, if the answer will continue it.
    pub fn echo<'a>(&self, turn: &'a Turn) -> Option<&'a str> {
        match turn {
            Turn::Text(text) if self.messages.is_none() => Some(text),
            _ => None,
        }
    }

    pub fn record(&mut self, answer: &Answer) {
        self.ids.extend(&answer.token_ids);
        if let Some(messages) = &mut self.messages {
            messages.push(Message::assistant(&answer.text));
        }
    }

    /// Everything that the model read and wrote. A plain prompt loses the BOS that it was given.
    pub fn text(&self, model: &Model) -> String {
        let Some(tokenizer) = model.tokenizer() else {
            let ids: Vec<_> = self.ids.iter().map(u32::to_string).collect();
            return ids.join(",");
        };
        let added = self.messages.is_none() && self.ids.first().copied() == tokenizer.bos_id();
        tokenizer.decode(self.ids.get(usize::from(added)..).unwrap_or_default())
    }
}
