//! The tokenizer that every file format is loaded into.
//!
//! The `tokenizers` crate reads only one of these formats, and through its Python package it
//! encodes many times more slowly than this engine: `docs/performance.md` has the figures.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use crate::added::{AddedToken, Matcher, Segment};
use crate::chat::Shield;
use crate::formats::{self, Definition};
use crate::layout::{Encoding, Layout};
use crate::model::{Model, Scratch};
use crate::normalize::{Normalize, normalize};
use crate::split::{Split, split};
use crate::{
    ChatConfig, ChatOptions, ChatTemplate, Error, Format, Message, Result, StreamDecoder, file,
    limits,
};

/// Tokens that end a document.
const END_OF_TEXT: [&str; 4] = ["<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>"];
/// Tokens that end a turn of a conversation.
const END_OF_TURN: [&str; 6] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
];

/// What to do with text that spells a special token, such as `<|im_end|>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpecialTokens {
    /// It becomes that token. For prompts that are already formatted.
    Recognize,
    /// It is encoded like any other text. For what a user typed.
    AsText,
}

/// Converts between text and token ids. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<Tables>);

struct Tables {
    format: Format,
    added_ids: HashMap<String, u32>,
    special: Matcher,
    before_normalizing: Matcher,
    normalizer: Vec<Normalize>,
    after_normalizing: Matcher,
    splits: Vec<Split>,
    model: Model,
    layout: Layout,
    strips_leading_space: bool,
    bos: Option<u32>,
    eos: Option<u32>,
}

impl Tokenizer {
    /// Loads a tokenizer file of any [`Format`], whatever its name. It is taken alone:
    /// [`Pretrained`](crate::Pretrained) also reads the files around it.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        file::load(path.as_ref(), Self::from_bytes)
    }

    /// Loads the content of a tokenizer file of any [`Format`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (format, definition) = formats::parse(bytes)?;
        Self::build(format, definition)
    }

    pub(crate) fn build(format: Format, definition: Definition) -> Result<Self> {
        let Definition {
            added,
            normalizer,
            splits,
            model,
            layout,
            strips_leading_space,
            bos,
            eos,
        } = definition;
        let matcher = |wanted: fn(&AddedToken) -> bool| {
            Matcher::new(
                added
                    .iter()
                    .filter(|token| wanted(token))
                    .cloned()
                    .collect(),
            )
        };
        let mut normalized: Vec<_> = added
            .iter()
            .filter(|token| token.normalized)
            .cloned()
            .collect();
        // SentencePiece stores its user-defined pieces already normalized.
        if format == Format::TokenizerJson {
            for token in &mut normalized {
                token.content = normalize(&normalizer, &token.content)?.into_owned();
            }
        }
        Ok(Self(Arc::new(Tables {
            format,
            special: matcher(|token| token.special)?,
            before_normalizing: matcher(|token| !token.normalized)?,
            after_normalizing: Matcher::new(normalized)?,
            added_ids: added
                .into_iter()
                .map(|token| (token.content, token.id))
                .collect(),
            normalizer,
            splits,
            model,
            layout,
            strips_leading_space,
            bos,
            eos,
        })))
    }

    /// The format that the tokenizer was loaded from.
    pub fn format(&self) -> Format {
        self.0.format
    }

    /// The ids of `text`. Nothing is added to them: see [`Self::bos_id`] and [`Self::encode_input`].
    pub fn encode(&self, text: &str, special: SpecialTokens) -> Result<Vec<u32>> {
        self.encode_shielded(text, special, &Shield::default())
    }

    /// An encoder's input for a text, or for a pair such as a query and a passage, with the special
    /// tokens that the file puts around them. Special-token text in them stays text. A text whose
    /// only such token is the unknown one keeps it, as data sets write that for a rare word.
    ///
    /// An input of more than `max_len` tokens loses the end of the longer text first, and
    /// [`Encoding::truncated`] says so. The file's own `truncation` and `padding` have no effect.
    pub fn encode_input(
        &self,
        first: &str,
        second: Option<&str>,
        max_len: Option<usize>,
    ) -> Result<Encoding> {
        let is_markup = |&id: &u32| self.is_special(id) && Some(id) != self.0.model.unknown();
        let encode = |text| match self.encode(text, SpecialTokens::Recognize)? {
            ids if ids.iter().any(is_markup) => self.encode(text, SpecialTokens::AsText),
            ids => Ok(ids),
        };
        let second = second.map(encode).transpose()?;
        let encoding = (self.0.layout).arrange(&encode(first)?, second.as_deref(), max_len)?;
        match encoding
            .ids
            .iter()
            .find(|&&id| id as usize >= self.vocab_size())
        {
            Some(id) => Err(Error::malformed(
                "post-processor",
                format!("it adds the unknown id {id}"),
            )),
            None => Ok(encoding),
        }
    }

    /// The ids of a conversation as `template` lays it out.
    ///
    /// The template's own special tokens are recognised, while special-token text in the messages
    /// and tools stays text. Other conversations get the ids of `apply_chat_template` in
    /// `transformers`.
    pub fn encode_chat(
        &self,
        template: &ChatTemplate,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<Vec<u32>> {
        let pictures = messages.iter().flat_map(Message::pictures).count();
        if pictures > 0 {
            let places = 0;
            return Err(Error::PicturePlaces { pictures, places });
        }
        let (text, shield) = template.render_shielded(messages, options, &self.0.special)?;
        self.encode_shielded(&text, SpecialTokens::Recognize, &shield)
    }

    /// Like [`Self::encode_chat`], for messages with pictures. The template writes the special
    /// token `marker` for each picture, and the next of `pictures` replaces it before encoding.
    pub fn encode_chat_with_pictures(
        &self,
        template: &ChatTemplate,
        messages: &[Message],
        options: &ChatOptions,
        marker: &str,
        pictures: &[String],
    ) -> Result<Vec<u32>> {
        let (text, shield) = template.render_shielded(messages, options, &self.0.special)?;
        let places = text.matches(marker).count();
        if places != pictures.len() {
            let pictures = pictures.len();
            return Err(Error::PicturePlaces { pictures, places });
        }
        let mut expanded = String::new();
        for (index, between) in text.split(marker).enumerate() {
            expanded += between;
            expanded.extend(pictures.get(index).map(String::as_str));
        }
        self.encode_shielded(&expanded, SpecialTokens::Recognize, &shield)
    }

    fn encode_shielded(
        &self,
        text: &str,
        special: SpecialTokens,
        shield: &Shield,
    ) -> Result<Vec<u32>> {
        limits::check("the text's size in bytes", text.len(), limits::TEXT_BYTES)?;
        let tables = &*self.0;
        let mut ids = Vec::with_capacity(text.len() / 4);
        let mut scratch = Scratch::default();
        let mut emit = |segment: Segment, outer_at_start: bool| match segment {
            Segment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Segment::Text { text, at_start } => {
                let mut word = |word: &str| tables.model.encode(word, &mut scratch, &mut ids);
                split(
                    &tables.splits,
                    &shield.lift(text),
                    outer_at_start && at_start,
                    &mut word,
                )
            }
        };
        tables
            .before_normalizing
            .segments(text, special, |segment| match segment {
                Segment::Token(_) => emit(segment, false),
                Segment::Text { text, at_start } => {
                    let text = normalize(&tables.normalizer, text)?;
                    tables
                        .after_normalizing
                        .segments(&text, special, |inner| emit(inner, at_start))
                }
            })?;
        Ok(ids)
    }

    /// The text of a whole sequence, special tokens included.
    ///
    /// Where encoding puts a space before the text, as Llama 2's tokenizer does, it is taken off.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = self.decoder().show_special(true);
        let mut text = String::new();
        for &id in ids {
            text.push_str(decoder.push(id));
        }
        text.push_str(decoder.finish());
        if self.0.strips_leading_space && text.starts_with(' ') {
            text.remove(0);
        }
        text
    }

    /// A decoder for tokens that continue a text, so it keeps a leading space.
    pub fn decoder(&self) -> StreamDecoder {
        StreamDecoder::new(self.clone())
    }

    /// One more than the highest id, added tokens included.
    pub fn vocab_size(&self) -> usize {
        self.0.model.vocabulary.len()
    }

    /// Checks that this can be the tokenizer of a model with `model_vocab_size` embeddings.
    ///
    /// Models pad their vocabulary, so the model may be larger by a sixteenth, or by 128.
    pub fn check_fits(&self, model_vocab_size: usize) -> Result<()> {
        let size = self.vocab_size();
        if (size..=size + (size / 16).max(128)).contains(&model_vocab_size) {
            return Ok(());
        }
        Err(Error::VocabularyMismatch {
            tokenizer: size,
            model: model_vocab_size,
        })
    }

    /// The token whose text is exactly `text`, such as `"<|im_end|>"` or `" the"`.
    pub fn token_to_id(&self, text: &str) -> Option<u32> {
        self.0.added_ids.get(text).copied().or_else(|| {
            let piece = self.0.model.piece_of(text);
            self.0.model.vocabulary.id(piece.as_bytes())
        })
    }

    /// The bytes that a token decodes to, which need not be whole characters.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.model.vocabulary.text(id)
    }

    /// Whether `id` is a control token and not part of any text.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.model.vocabulary.is_special(id)
    }

    /// The token that belongs before a plain text. SmolLM2 and Qwen have none.
    ///
    /// Chat templates write it themselves, so do not add it to [`Self::encode_chat`]'s ids.
    pub fn bos_id(&self) -> Option<u32> {
        self.0.bos
    }

    /// The token that ends a document: the one that the file names, or else a special one of the
    /// usual names.
    pub fn eos_id(&self) -> Option<u32> {
        self.0
            .eos
            .or_else(|| self.special_among(&END_OF_TEXT).next())
    }

    /// The tokens at which generation should stop, in increasing order: [`Self::eos_id`], and the
    /// usual ends of a turn that are special here, such as `<|eot_id|>` and `<|im_end|>`.
    pub fn stop_ids(&self) -> Vec<u32> {
        self.chat_stop_ids(None)
    }

    /// Like [`Self::stop_ids`], with the ends of a turn that `chat` names or writes, even if the
    /// vocabulary has them as ordinary tokens.
    pub fn chat_stop_ids(&self, chat: Option<&ChatConfig>) -> Vec<u32> {
        let mut ids: BTreeSet<_> = self
            .special_among(&END_OF_TURN)
            .chain(self.eos_id())
            .collect();
        if let Some(chat) = chat {
            let written: Vec<_> = END_OF_TURN
                .into_iter()
                .filter(|it| chat.writes(it))
                .collect();
            ids.extend(self.added_among(&written));
            ids.extend(
                chat.eos_token
                    .as_deref()
                    .and_then(|it| self.token_to_id(it)),
            );
        }
        ids.into_iter().collect()
    }

    /// An ordinary token of such a name is text: Gemma has `</s>` among its HTML tags.
    fn special_among(&self, names: &[&str]) -> impl Iterator<Item = u32> {
        self.added_among(names).filter(|&id| self.is_special(id))
    }

    fn added_among(&self, names: &[&str]) -> impl Iterator<Item = u32> {
        names
            .iter()
            .filter_map(|&name| self.0.added_ids.get(name).copied())
    }

    /// The built-in chat format that the special tokens point to, for a tokenizer that came with
    /// no `tokenizer_config.json`: Llama 3's, Qwen3's, SmolLM2's, or else plain ChatML.
    ///
    /// Base models have the same tokens as their chat variants, so this does not prove that the
    /// model was trained to chat.
    pub fn implied_chat_config(&self) -> Option<ChatConfig> {
        ChatConfig::builtin(self.implied_chat_name()?)
            .ok()
            .flatten()
    }

    pub(crate) fn implied_chat_name(&self) -> Option<&'static str> {
        let has = |names: &[&str]| self.added_among(names).count() == names.len();
        let name = if has(&["<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>"]) {
            "llama3"
        } else if !has(&["<|im_start|>", "<|im_end|>"]) {
            return None;
        } else if has(&["<think>", "</think>"]) {
            "qwen3"
        } else if has(&["<repo_name>", "<jupyter_script>"]) {
            "smollm2_135m"
        } else {
            "chatml"
        };
        Some(name)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Tokenizer")
            .field("format", &self.format())
            .field("vocab_size", &self.vocab_size())
            .finish_non_exhaustive()
    }
}
