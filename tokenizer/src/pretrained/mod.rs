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
    /// the file alone gives it.
    pub settings: Option<TokenizerSettings>,
    /// The chat format, if the model has one.
    pub chat: Option<ChatConfig>,
    /// The token that belongs before a plain text.
    pub bos_id: Option<u32>,
    /// The tokens at which the tokenizer's files say that an answer ends, in increasing order.
    pub stop_ids: Vec<u32>,
    /// What the user should know, such as a token that the model has no embedding for.
    pub notes: Vec<String>,
}

impl Pretrained {
    /// The files that are read from a model's folder, where they exist, beside its `config.json`.
    pub const COMPANIONS: [&str; 6] = [
        folder::CONFIG,
        folder::TEMPLATE,
        folder::PROCESSOR_TEMPLATE,
        folder::TOOL_TEMPLATE,
        folder::SPECIAL_TOKENS,
        folder::ADDED_TOKENS,
    ];

    /// Loads the tokenizer file at `path`, with the [companions](Self::COMPANIONS) in `folders`.
    /// A fine-tune's folder comes first, and its base's adds the settings and the template that it lacks.
    ///
    /// `model_vocab_size` is the number of the model's embeddings. Added tokens beyond them are
    /// left out with a note, unless the chat format needs them, and the rest must
    /// [fit](Tokenizer::check_fits).
    pub fn open(
        path: &Path,
        folders: &[impl AsRef<Path>],
        model_vocab_size: Option<usize>,
    ) -> Result<Self> {
        Self::with(path, Folder::read_layers(folders)?, model_vocab_size)
    }

    /// Like [`Self::open`], for a model's folder or a tokenizer file. The file's neighbours count
    /// only if it is called `tokenizer.json` or `tokenizer.model`.
    pub fn find(path: &Path, model_vocab_size: Option<usize>) -> Result<Self> {
        use folder::TOKENIZER_NAMES as NAMES;
        if path.is_dir() {
            let found = NAMES.into_iter().find(|name| path.join(name).exists());
            Self::open(
                &path.join(found.unwrap_or(NAMES[0])),
                &[path],
                model_vocab_size,
            )
        } else if path.is_file() && NAMES.iter().any(|name| path.ends_with(name)) {
            Self::open(path, &[path.with_file_name(".")], model_vocab_size)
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
        let mut chat = folder.chat_config()?;
        if let Some(rows) = rows {
            // A fine-tune adds a few tokens. So many more are another model's.
            const MOST_WITHOUT_A_ROW: usize = 128;
            let tokenizer = definition.model.vocabulary.len();
            if tokenizer > rows + MOST_WITHOUT_A_ROW {
                return Err(Error::VocabularyMismatch {
                    tokenizer,
                    model: rows,
                });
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
        settings.apply(format, &mut definition)?;
        let tokenizer = Tokenizer::build(format, definition)?;
        rows.map_or(Ok(()), |rows| tokenizer.check_fits(rows))?;
        notes.append(&mut folder.notes);
        if chat.is_none()
            && !folder.has_config()
            && let Some(name) = tokenizer.implied_chat_name()
        {
            chat = ChatConfig::builtin(name)?;
            // Meta's layout never has such files, and its tokenizer has one format.
            notes.extend((format != Format::Tiktoken).then(|| guessed_format(name)));
        }
        let mut stop_ids = tokenizer.chat_stop_ids(chat.as_ref());
        stop_ids.extend(folder.eos().and_then(|it| tokenizer.token_to_id(it)));
        stop_ids.sort_unstable();
        stop_ids.dedup();
        Ok(Self {
            bos_id: match format {
                Format::SentencePiece if folder.has_config() => {
                    folder.bos_to_add().and_then(|it| tokenizer.token_to_id(it))
                }
                _ => tokenizer.bos_id(),
            },
            chat,
            stop_ids,
            settings: (settings != TokenizerSettings::default()).then_some(settings),
            tokenizer,
            file,
            notes,
        })
    }
}

fn guessed_format(name: &str) -> String {
    let kind = if name == "llama3" {
        "Llama 3's"
    } else {
        "ChatML"
    };
    format!(
        "the model has no tokenizer_config.json, so its special tokens suggest the chat format: \
         {kind} (the built-in template `{name}`); if it has another, put its \
         tokenizer_config.json or chat_template.jinja beside the tokenizer"
    )
}
