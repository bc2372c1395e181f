//! Tokenizers and chat templates for language models.
//!
//! [`Tokenizer`] loads a `tokenizer.json`, a tiktoken or SentencePiece `tokenizer.model`, or a
//! `tokenizer.bin`, and gives the ids of the library that wrote the file. The vocabulary is BPE or,
//! in a `tokenizer.json`, WordPiece or Unigram. What it cannot reproduce it refuses by name.
//! [`Pretrained`] adds what the rest of a model's folder declares, such as a
//! fine-tune's added tokens. [`ChatTemplate`] renders a model's Jinja template as `transformers` does,
//! within fixed [`limits`].
//!
//! ```
//! use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};
//!
//! // For a real model: `Pretrained::find(folder, None)` gives the tokenizer and the config.
//! let tokenizer = Tokenizer::from_bytes(br#"{
//!     "added_tokens": [{"id": 3, "content": "<end>", "special": true}],
//!     "pre_tokenizer": {"type": "ByteLevel"},
//!     "model": {"type": "BPE", "vocab": {"h": 0, "i": 1, "hi": 2}, "merges": ["h i"]}
//! }"#)?;
//! assert_eq!(tokenizer.encode("hih", SpecialTokens::AsText)?, [2, 0]);
//!
//! let config = ChatConfig::new("{% for m in messages %}{{ m.content }}<end>{% endfor %}");
//! let template = ChatTemplate::new(config)?;
//! let ids = tokenizer.encode_chat(&template, &[Message::user("hi")], &ChatOptions::default())?;
//! assert_eq!(ids, [2, 3]);
//!
//! let mut decoder = tokenizer.decoder();
//! assert_eq!(decoder.push(2), "hi");
//! assert_eq!(decoder.push(3), "");
//! # Ok::<(), ptero_tokenizer::Error>(())
//! ```

mod added;
mod bpe;
mod charsmap;
mod chat;
mod decode;
mod error;
mod file;
mod formats;
mod layout;
pub mod limits;
mod merge;
mod model;
mod normalize;
mod pattern;
mod pretrained;
mod split;
mod tokenizer;
mod unigram;
mod vocabulary;
mod wordpiece;

pub use chat::{Attachment, ChatConfig, ChatOptions, ChatTemplate, Message, MessageStyle};
pub use decode::StreamDecoder;
pub use error::{Error, Result};
pub use formats::Format;
pub use layout::Encoding;
pub use pretrained::{Pretrained, TokenizerSettings};
pub use tokenizer::{SpecialTokens, Tokenizer};
