//! The tokenizer that every file format is loaded into.
//!
//! The `tokenizers` crate reads only one of these formats, and through its Python package it
//! encodes many times more slowly than this engine: `docs/performance.md` has the figures.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;

use crate::added::{AddedToken, Matcher, Segment};
use crate::bpe::Bpe;
use crate::chat::Shield;
use crate::formats::{self, Definition};
use crate::normalize::{Normalize, normalize};
use crate::split::{Split, split};
use crate::vocabulary::METASPACE;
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
    bpe: Bpe,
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
            bpe,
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
                token.content = normalize(&normalizer, &token.content).into_owned();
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
            bpe,
            strips_leading_space,
            bos,
            eos,
        })))
    }

    /// The format that the tokenizer was loaded from.
    pub fn format(&self) -> Format {
        self.0.format
    }

    /// The ids of `text`. Nothing is added to them: see [`Self::bos_id`].
    pub fn encode(&self, text: &str, special: SpecialTokens) -> Result<Vec<u32>> {
        self.encode_shielded(text, special, &Shield::default())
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
        let (text, shield) = template.render_shielded(messages, options, &self.0.special)?;
        self.encode_shielded(&text, SpecialTokens::Recognize, &shield)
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
        let mut symbols = Vec::new();
        let mut emit = |segment: Segment, outer_at_start: bool| match segment {
            Segment::Token(id) => {
                ids.push(id);
                Ok(())
            }
            Segment::Text { text, at_start } => {
                let mut word = |word: &str| tables.bpe.encode(word, &mut symbols, &mut ids);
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
                    let text = normalize(&tables.normalizer, text);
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
        self.0.bpe.vocabulary.len()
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
            let piece = match self.0.bpe.is_byte_level() {
                true => Cow::Borrowed(text),
                false => Cow::Owned(text.replace(' ', METASPACE)),
            };
            self.0.bpe.vocabulary.id(piece.as_bytes())
        })
    }

    /// The bytes that a token decodes to, which need not be whole characters.
    pub fn token_bytes(&self, id: u32) -> Option<&[u8]> {
        self.0.bpe.vocabulary.text(id)
    }

    /// Whether `id` is a control token and not part of any text.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.bpe.vocabulary.is_special(id)
    }

    /// The token that belongs before a plain text. SmolLM2 and Qwen have none.
    ///
    /// Chat templates write it themselves, so do not add it to [`Self::encode_chat`]'s ids.
    pub fn bos_id(&self) -> Option<u32> {
        self.0.bos
    }

    /// The token that ends a document: the one that the file names, or else one of the usual ones.
    pub fn eos_id(&self) -> Option<u32> {
        self.0.eos.or_else(|| self.added_among(&END_OF_TEXT).next())
    }

    /// The tokens at which generation should stop, in increasing order: [`Self::eos_id`], and the
    /// usual ends of a turn that this vocabulary has, such as `<|eot_id|>` and `<|im_end|>`.
    pub fn stop_ids(&self) -> Vec<u32> {
        let mut ids: Vec<_> = self
            .added_among(&END_OF_TURN)
            .chain(self.eos_id())
            .collect();
        ids.sort_unstable();
        ids.dedup();
        ids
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
        ChatConfig::builtin(name).ok().flatten()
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
