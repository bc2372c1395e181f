//! A model's way from text to token ids.

use std::path::Path;
use std::time::{Duration, SystemTime};

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};

use crate::Error;
use crate::checkpoint::ModelSource;
use crate::text::Sample;

/// Some templates print the date, and an export must give the same weights on any day.
const TEMPLATE_DATE: Duration = Duration::from_secs(1_750_000_000);

pub(crate) struct Language {
    pub tokenizer: Tokenizer,
    pub tokenizer_file: Vec<u8>,
    pub template: Option<ChatTemplate>,
    /// The token before a plain text, if the model expects one.
    pub bos_id: Option<u32>,
    pub stop_ids: Vec<u32>,
}

impl Language {
    pub fn of(source: &ModelSource) -> Result<Self, Error> {
        let path = source.tokenizer()?;
        let tokenizer = Tokenizer::from_file(path)?;
        tokenizer.check_fits(source.config().vocab_size)?;
        let read = |path: &Path| std::fs::read(path).map_err(Error::io("read", path));
        let settings = source.tokenizer_config().map(read).transpose()?;
        let template = source.chat_template().map(read).transpose()?;
        let config = match (&settings, &template) {
            // Meta's layout has no such files, and only its tokens show how it chats.
            (None, None) => tokenizer.implied_chat_config(),
            _ => ChatConfig::from_bytes(settings.as_deref().unwrap_or(b"{}"), template.as_deref())?,
        };

        let end_of_turn = config
            .as_ref()
            .and_then(|config| config.eos_token.as_deref());
        let mut stop_ids = source.stop_ids().to_vec();
        stop_ids.extend(end_of_turn.and_then(|text| tokenizer.token_to_id(text)));
        stop_ids.extend(tokenizer.stop_ids());
        let mut seen = std::collections::HashSet::new();
        stop_ids.retain(|&id| seen.insert(id));
        Ok(Self {
            tokenizer_file: read(path)?,
            template: config.map(ChatTemplate::new).transpose()?,
            bos_id: tokenizer.bos_id(),
            stop_ids,
            tokenizer,
        })
    }

    /// The ids of a whole sample.
    pub fn encode(&self, sample: &Sample) -> Result<Vec<u32>, Error> {
        let (Sample::Conversation(turns), Some(template)) = (sample, &self.template) else {
            return self.plain(&sample.texts().collect::<Vec<_>>().join("\n\n"));
        };
        let messages: Vec<Message> = turns
            .iter()
            .map(|(role, text)| Message::new(role, text))
            .collect();
        let options = Self::chat_options().with_generation_prompt(false);
        // A template may refuse a role or an order of turns; the words are still of use.
        let chat = self.tokenizer.encode_chat(template, &messages, &options);
        chat.or_else(|_| self.plain(&sample.texts().collect::<Vec<_>>().join("\n\n")))
    }

    /// The ids after which the model answers `question`.
    pub fn ask(&self, question: &str) -> Result<Vec<u32>, Error> {
        let Some(template) = &self.template else {
            return self.plain(question);
        };
        let options = Self::chat_options().with_thinking(false);
        Ok(self
            .tokenizer
            .encode_chat(template, &[Message::user(question)], &options)?)
    }

    fn plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = self.tokenizer.encode(text, SpecialTokens::Recognize)?;
        if let Some(bos) = self.bos_id.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    fn chat_options() -> ChatOptions {
        ChatOptions::default().with_time(SystemTime::UNIX_EPOCH + TEMPLATE_DATE)
    }
}
