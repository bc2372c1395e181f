//! A model's tokenizer as `AutoTokenizer.from_pretrained` makes it from the whole folder.

mod folder;
mod settings;

use std::path::Path;

pub(crate) use folder::Folder;
pub use settings::TokenizerSettings;

use crate::{ChatConfig, Error, Format, Result, Tokenizer, file, formats};

/// A tokenizer file together with all that the model's other files say about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pretrained {
    /// The tokenizer, with every added token.
    pub tokenizer: Tokenizer,
    /// The content of the tokenizer's own file.
    pub file: Vec<u8>,
    /// What must be stored with [`Self::file`] to load the same tokenizer again. `None` means that
    /// the file alone gives it, in every release of this crate.
    pub settings: Option<TokenizerSettings>,
    /// The chat format, if the model has one.
    pub chat: Option<ChatConfig>,
    /// The token that belongs before a plain text.
    pub bos_id: Option<u32>,
    /// What the user should know, such as a token that the model has no embedding for.
    pub notes: Vec<String>,
}

impl Pretrained {
    /// The files that are read from a model's folder, where they exist, beside its `config.json`.
    pub const COMPANIONS: [&str; 5] = [
        folder::CONFIG,
        folder::TEMPLATE,
        folder::TOOL_TEMPLATE,
        folder::SPECIAL_TOKENS,
        folder::ADDED_TOKENS,
    ];

    /// Loads the tokenizer file at `path`, with the [companions](Self::COMPANIONS) in `folder`.
    ///
    /// `model_vocab_size` is the number of the model's embeddings. Added tokens beyond them are
    /// left out with a note, unless the chat format needs them, and the rest must
    /// [fit](Tokenizer::check_fits).
    pub fn open(path: &Path, folder: &Path, model_vocab_size: Option<usize>) -> Result<Self> {
        Self::with(path, Folder::read(folder)?, model_vocab_size)
    }

    /// Like [`Self::open`], for a model's folder or a tokenizer file. The file's neighbours count
    /// only if it is called `tokenizer.json` or `tokenizer.model`.
    pub fn find(path: &Path, model_vocab_size: Option<usize>) -> Result<Self> {
        const NAMES: [&str; 2] = ["tokenizer.json", "tokenizer.model"];
        if path.is_dir() {
            let found = NAMES.into_iter().find(|name| path.join(name).exists());
            Self::open(
                &path.join(found.unwrap_or(NAMES[0])),
                path,
                model_vocab_size,
            )
        } else if path.is_file() && NAMES.iter().any(|name| path.ends_with(name)) {
            Self::open(path, &path.with_file_name("."), model_vocab_size)
        } else {
            Self::with(path, Folder::default(), model_vocab_size)
        }
    }

    fn with(path: &Path, mut folder: Folder, rows: Option<usize>) -> Result<Self> {
        let file = file::read(path)?;
        let (format, mut definition) = formats::parse(&file).map_err(|it| it.in_file(path))?;
        if format == Format::SentencePiece {
            folder.default_to_sentencepiece_tokens();
        }
        let mut notes = Vec::new();
        let mut settings = TokenizerSettings::of(&folder, format, &definition, &mut notes)?;
        let chat = folder.chat_config()?;
        if let Some(rows) = rows {
            // A fine-tune adds a few tokens. So many more are another model's.
            const MOST_WITHOUT_A_ROW: usize = 128;
            let (tokenizer, model) = (definition.bpe.vocabulary.len(), rows);
            if tokenizer > rows + MOST_WITHOUT_A_ROW {
                return Err(Error::VocabularyMismatch { tokenizer, model });
            }
            let left_out = settings.fit(&definition, rows);
            let is_needed = |text: &str| chat.as_ref().is_some_and(|chat| chat.writes(text));
            if let Some(token) = left_out.iter().find(|token| is_needed(&token.content)) {
                return Err(Error::NoEmbedding {
                    token: token.content.clone(),
                    id: token.id,
                    model: rows,
                });
            }
            if let [first, others @ ..] = &left_out[..] {
                let more = match others.len() {
                    0 => String::new(),
                    count => format!(", as are {count} more"),
                };
                notes.push(format!(
                    "the token {} ({}) has no row among the model's {rows} embeddings, so it is \
                     read as plain text{more}",
                    first.content, first.id
                ));
            }
        }
        let is_needed = settings != TokenizerSettings::default() || definition.has_later_steps();
        settings.apply(format, &mut definition)?;
        let tokenizer = Tokenizer::build(format, definition)?;
        rows.map_or(Ok(()), |rows| tokenizer.check_fits(rows))?;
        Ok(Self {
            bos_id: match format {
                Format::SentencePiece if folder.has_config() => {
                    folder.bos_to_add().and_then(|it| tokenizer.token_to_id(it))
                }
                _ => tokenizer.bos_id(),
            },
            // Meta's layout has no such files, and only its tokens show how it chats.
            chat: chat
                .or_else(|| (!folder.has_config()).then(|| tokenizer.implied_chat_config())?),
            settings: is_needed.then_some(settings),
            tokenizer,
            file,
            notes,
        })
    }
}
