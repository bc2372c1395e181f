//! A model's way from text to token ids.

use std::time::{Duration, SystemTime};

use ptero_checkpoint::ModelSource;
use ptero_datasets::{Chat, Sample};
use ptero_tokenizer::{
    ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer, TokenizerSettings,
};

use crate::error::Error;

/// Some templates print the date, and an export must give the same weights on any day.
const TEMPLATE_DATE: Duration = Duration::from_secs(1_750_000_000);

pub(crate) struct Language {
    pub tokenizer: Tokenizer,
    pub tokenizer_file: Vec<u8>,
    /// What the model's other files add to that one.
    pub tokenizer_settings: Option<TokenizerSettings>,
    pub template: Option<ChatTemplate>,
    /// The token before a plain text, if the model expects one.
    pub bos_id: Option<u32>,
    pub stop_ids: Vec<u32>,
    /// What the user should know about the tokenizer.
    pub notes: Vec<String>,
    pub sampling: Option<ptero_runner_llama::GenerationConfig>,
    /// Whether the template may drop a message's text unless that is a list of parts.
    takes_parts: bool,
}

impl Language {
    pub fn of(source: &ModelSource) -> Result<Self, Error> {
        let found = source.load_tokenizer()?;
        let (tokenizer, config) = (found.tokenizer, found.chat);

        let end_of_turn = config
            .as_ref()
            .and_then(|config| config.eos_token.as_deref());
        let mut stop_ids = source.stop_ids().to_vec();
        stop_ids.extend(end_of_turn.and_then(|text| tokenizer.token_to_id(text)));
        stop_ids.extend(found.stop_ids);
        let mut seen = std::collections::HashSet::new();
        stop_ids.retain(|&id| seen.insert(id));
        let mut notes = found.notes;
        let sampling = crate::sampling::stated_by(source, &mut notes);
        Ok(Self {
            tokenizer_file: found.file,
            tokenizer_settings: found.settings,
            template: config.map(ChatTemplate::new).transpose()?,
            bos_id: found.bos_id,
            notes,
            stop_ids,
            sampling,
            takes_parts: source.config().vision.is_some(),
            tokenizer,
        })
    }

    /// How the model writes tool calls and reasoning, if it has a chat template.
    pub fn dialect(&self) -> Option<ptero_dialect::Summary> {
        let template = self.template.as_ref()?;
        let dialect =
            ptero_dialect::Dialect::of_model(template, Some(&self.tokenizer), &self.stop_ids);
        Some(dialect.summary())
    }

    /// The ids of a whole sample.
    pub fn encode(&self, sample: &Sample) -> Result<Vec<u32>, Error> {
        self.encode_start(sample, usize::MAX, &mut |_| {})
    }

    /// The ids of a sample, of which plain text is cut after `max_bytes`. `note` hears where the
    /// chat template does not take all of it.
    pub fn encode_start(
        &self,
        sample: &Sample,
        max_bytes: usize,
        note: &mut dyn FnMut(String),
    ) -> Result<Vec<u32>, Error> {
        if let (Sample::Chat(chat), Some(template)) = (sample, &self.template) {
            match self.encode_chat(template, chat, note) {
                Ok(ids) => return Ok(ids),
                // A template may refuse a role or an order of turns; the words are still of use.
                Err(error) => note(format!("some samples are used as plain text ({error})")),
            }
        }
        let text = sample.plain_text();
        self.plain(&text[..text.floor_char_boundary(max_bytes)])
    }

    fn encode_chat(
        &self,
        template: &ChatTemplate,
        chat: &Chat,
        note: &mut dyn FnMut(String),
    ) -> ptero_tokenizer::Result<Vec<u32>> {
        let mut options = self.chat_options().with_generation_prompt(false);
        (options.tools, options.documents) = (chat.tools.clone(), chat.documents.clone());
        options.variables = chat.variables.clone();
        for name in template.ignored(&chat.messages, &options)? {
            note(format!(
                "the model's chat template leaves \"{name:.40}\" out of the prompt, as it does in \
                 transformers"
            ));
        }
        self.tokenizer
            .encode_chat(template, &chat.messages, &options)
    }

    /// What a prompt starts with: the BOS, or else the start of the chat template. A model rests
    /// its attention on the first token. If that is in a script that it hardly knows, even the
    /// float model falls apart.
    pub fn opening(&self) -> Result<Vec<u32>, Error> {
        const TEMPLATE_TOKENS: usize = 3;
        if self.bos_id.is_some() || self.template.is_none() {
            return Ok(Vec::from_iter(self.bos_id));
        }
        let prompt = self.ask("Hello")?;
        Ok(prompt.into_iter().take(TEMPLATE_TOKENS).collect())
    }

    /// The ids after which the model answers `question`.
    pub fn ask(&self, question: &str) -> Result<Vec<u32>, Error> {
        let Some(template) = &self.template else {
            return self.plain(question);
        };
        let options = self.chat_options().with_thinking(false);
        Ok(self
            .tokenizer
            .encode_chat(template, &[Message::user(question)], &options)?)
    }

    /// The same for a question after one picture, whose `marker` is replaced with `layout`.
    pub fn ask_about_picture(
        &self,
        question: &str,
        marker: &str,
        layout: &str,
    ) -> Result<Vec<u32>, Error> {
        let Some(template) = &self.template else {
            return self.plain(&[layout, question].concat());
        };
        let options = self.chat_options().with_thinking(false);
        let messages = [Message::user(question).with_picture(Vec::new())];
        let layouts = [layout.into()];
        Ok((self.tokenizer)
            .encode_chat_with_pictures(template, &messages, &options, marker, &layouts)?)
    }

    fn plain(&self, text: &str) -> Result<Vec<u32>, Error> {
        let mut ids = self.tokenizer.encode(text, SpecialTokens::Recognize)?;
        if let Some(bos) = self.bos_id.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    fn chat_options(&self) -> ChatOptions {
        let mut options = ChatOptions::default().with_time(SystemTime::UNIX_EPOCH + TEMPLATE_DATE);
        options.style.content_as_parts = self.takes_parts;
        options
    }
}
