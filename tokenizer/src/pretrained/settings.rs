//! How a model's folder changes the tokenizer that its file defines.

use std::collections::BTreeMap;
use std::path::Path;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::folder::{Class, Folder};
use crate::added::AddedToken;
use crate::formats::{self, Definition};
use crate::normalize::{Normalize, normalize};
use crate::split::{Prepend, Split};
use crate::vocabulary::METASPACE;
use crate::{Format, Result, Tokenizer, file};

/// The difference between a tokenizer file and the tokenizer of its model's folder, in a form that
/// can be stored. The default changes nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TokenizerSettings {
    /// Each is new, or takes the place of the file's token with the same id.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    added_tokens: Vec<AddedToken>,
    #[serde(skip_serializing_if = "Option::is_none")]
    steps: Option<Steps>,
    /// The file's added tokens from this id on are left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    vocab_size: Option<u32>,
}

/// What takes the place of the file's own handling of spaces.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Steps {
    /// `LlamaTokenizer` and `GemmaTokenizer` keep only the vocabulary and the merges.
    Metaspace(Prepend),
    /// With `legacy: false`, the other classes put no space after an added token.
    PrependFirst,
}

impl TokenizerSettings {
    /// Like [`Tokenizer::from_file`], with these settings.
    pub fn load_file(&self, path: impl AsRef<Path>) -> Result<Tokenizer> {
        file::load(path.as_ref(), |bytes| self.load_bytes(bytes))
    }

    /// Like [`Tokenizer::from_bytes`], with these settings.
    pub fn load_bytes(&self, bytes: &[u8]) -> Result<Tokenizer> {
        let (format, mut definition) = formats::parse(bytes)?;
        self.apply(format, &mut definition)?;
        Tokenizer::build(format, definition)
    }

    pub(super) fn of(
        folder: &Folder,
        format: Format,
        file: &Definition,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let is_json = format == Format::TokenizerJson;
        // Without a class of its own, `transformers` lets a folder rename a model's spare tokens.
        let renames = !is_json && (folder.class == Class::Generic || file.model.is_byte_level());
        let mut known: HashMap<String, AddedToken> = (file.added.iter())
            .map(|token| (token.content.clone(), token.clone()))
            .collect();
        let size = file.model.vocabulary.len() as u32;
        let (mut changed, mut next_id, mut moved) = (BTreeMap::new(), size, None);

        let numbered = folder.numbered_tokens()?.into_iter().map(|it| (it, true));
        let special = folder.special_tokens().into_iter().map(|it| (it, false));
        for (mut token, has_id) in numbered.chain(special) {
            let old = known.get(&token.content);
            let overrides = has_id && (folder.overrides_file() || !is_json);
            if token.content.is_empty() || (old.is_some() && !overrides) {
                continue;
            }
            let id = old.map(|old| old.id).or_else(|| file.id_of(&token.content));
            let id = id.or(Some(token.id).filter(|&id| has_id && renames && id < size));
            let id = id.unwrap_or(next_id);
            next_id = next_id.max(id + 1);
            if has_id && id != token.id {
                moved.get_or_insert((token.content.clone(), token.id, id));
            }
            token.id = id;
            token.special |= old.is_some_and(|old| old.special);
            token.normalized &= !renames;
            if old != Some(&token) {
                known.insert(token.content.clone(), token.clone());
                changed.insert(id, token);
            }
        }
        notes.extend(moved.map(|(text, listed, id)| {
            format!(
                "the model's files list the token {text} as {listed}, but it follows from the \
                 tokenizer's file that it is {id}, as in transformers"
            )
        }));
        Ok(Self {
            added_tokens: changed.into_values().collect(),
            steps: Steps::of(folder, format, file),
            vocab_size: None,
        })
    }

    /// Leaves out the added tokens that have no row among `rows` embeddings, and returns them.
    /// Other tokens beyond the rows show the tokenizer to be another model's, and nothing changes.
    pub(super) fn fit(&mut self, file: &Definition, rows: usize) -> Vec<AddedToken> {
        let has_row = |token: &AddedToken| (token.id as usize) < rows;
        let all = file.added.iter().chain(&self.added_tokens);
        let beyond = all.filter(|token| !has_row(token));
        let beyond: BTreeMap<_, _> = beyond.map(|it| (it.id as usize, it.clone())).collect();
        let size = file.model.vocabulary.len();
        let is_needed = |id: &u32| *id as usize >= rows;
        if !(rows..size).all(|id| beyond.contains_key(&id)) || file.bos.iter().any(is_needed) {
            return Vec::new();
        }
        self.added_tokens.retain(has_row);
        self.vocab_size = (size > rows).then_some(rows as u32);
        beyond.into_values().collect()
    }

    pub(super) fn apply(&self, format: Format, file: &mut Definition) -> Result<()> {
        let mut tokens: BTreeMap<u32, &AddedToken> = BTreeMap::new();
        let before = file.added.clone();
        if let Some(steps) = self.steps.filter(|_| !file.model.is_byte_level()) {
            steps.apply(format, file)?;
            // What a normalized token decodes to has changed with the normalizer.
            let is_stale = |it: &&AddedToken| it.normalized && format == Format::TokenizerJson;
            tokens.extend(before.iter().filter(is_stale).map(|it| (it.id, it)));
        }
        tokens.extend(self.added_tokens.iter().map(|token| (token.id, token)));
        file.added.retain(|token| !tokens.contains_key(&token.id));
        for token in tokens.into_values() {
            let steps = if token.normalized {
                &file.normalizer[..]
            } else {
                &[]
            };
            let text = file.model.text_of(&normalize(steps, &token.content)?);
            (file.model.vocabulary).set_text(token.id, text.as_bytes(), token.special)?;
            file.added.push(token.clone());
        }
        if let Some(size) = self.vocab_size {
            file.added.retain(|token| token.id < size);
            file.eos = file.eos.filter(|&id| id < size);
            file.model.truncate(size)?;
        }
        Ok(())
    }
}

impl Steps {
    /// `None` where the file's own steps give the same ids.
    fn of(folder: &Folder, format: Format, file: &Definition) -> Option<Self> {
        let legacy = folder.flag("legacy");
        let prepend = match (folder.class, format) {
            _ if file.model.is_byte_level() => return None,
            (Class::Llama, _) if folder.flag("add_prefix_space") == Some(false) => Prepend::Never,
            (Class::Llama, _) if legacy == Some(true) => Prepend::Always,
            (Class::Llama, _) => Prepend::First,
            (Class::Gemma, Format::SentencePiece) => Prepend::Never,
            (Class::Generic, Format::SentencePiece) => {
                let prepends = file
                    .normalizer
                    .iter()
                    .any(|it| matches!(it, Normalize::PrependMetaspace));
                return (prepends && legacy == Some(false)).then_some(Self::PrependFirst);
            }
            (Class::Gemma | Class::Generic, _) => return None,
        };
        let is_same = file.normalizer.is_empty()
            && matches!(
                file.splits[..],
                [Split::Metaspace(own)] | [Split::Metaspace(own), Split::BeforeMetaspaceRun]
                    if own == prepend
            );
        (!is_same).then_some(Self::Metaspace(prepend))
    }

    fn apply(self, format: Format, file: &mut Definition) -> Result<()> {
        let Self::Metaspace(prepend) = self else {
            (file.normalizer).retain(|step| !matches!(step, Normalize::PrependMetaspace));
            file.splits.insert(0, Split::Metaspace(Prepend::First));
            return Ok(());
        };
        if format != Format::TokenizerJson {
            // These classes find user-defined pieces in the raw text, and by merging as well.
            for token in file.added.iter_mut().filter(|token| token.normalized) {
                token.normalized = false;
                let text = token.content.replace(METASPACE, " ");
                let vocabulary = &mut file.model.vocabulary;
                vocabulary.set_text(token.id, b"", false)?;
                vocabulary.add_piece(token.id, token.content.as_bytes(), text.as_bytes())?;
            }
            file.model.rank_merges_by_id();
        }
        let may_cut = matches!(file.splits.last(), Some(Split::BeforeMetaspaceRun))
            && file.model.merges_stop_at_metaspace();
        file.normalizer.clear();
        file.splits = vec![Split::Metaspace(prepend)];
        (file.splits).extend(may_cut.then_some(Split::BeforeMetaspaceRun));
        file.strips_leading_space = prepend != Prepend::Never;
        Ok(())
    }
}
