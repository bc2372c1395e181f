//! Puts a model's special tokens around a text, or around a pair of texts.

use crate::{Error, Result};

/// A model's input for one text or a pair. Made by [`Tokenizer::encode_input`](crate::Tokenizer::encode_input).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoding {
    /// The tokens, with the special ones that the model expects.
    pub ids: Vec<u32>,
    /// For each token, its segment: BERT's `token_type_ids`.
    pub type_ids: Vec<u32>,
    /// How many tokens of the texts were cut off.
    pub truncated: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Part {
    Token(u32),
    First,
    Second,
}

/// The parts of an input in their order, each with its type id.
pub(crate) type Template = Vec<(Part, u32)>;

pub(crate) struct Layout {
    pub single: Template,
    /// `None` if the file has none that can be followed.
    pub pair: Option<Template>,
}

impl Layout {
    /// The layout of a file that states none: each text follows the BOS, if there is one.
    pub fn after(bos: Option<u32>) -> Self {
        let text = |part, type_id| {
            let parts = bos.map(Part::Token).into_iter().chain([part]);
            parts.map(move |part| (part, type_id))
        };
        Self {
            single: text(Part::First, 0).collect(),
            pair: Some(text(Part::First, 0).chain(text(Part::Second, 1)).collect()),
        }
    }

    /// The special tokens at the start and at the end of a single text.
    pub fn ends(&self) -> [Option<u32>; 2] {
        [self.single.first(), self.single.last()].map(|end| match end {
            Some(&(Part::Token(id), _)) => Some(id),
            _ => None,
        })
    }

    pub fn arrange(
        &self,
        first: &[u32],
        second: Option<&[u32]>,
        max_len: Option<usize>,
    ) -> Result<Encoding> {
        let template = match second {
            None => Some(&self.single),
            Some(_) => self.pair.as_ref(),
        };
        let template =
            template.ok_or_else(|| Error::unsupported("a pair of texts with this tokenizer"))?;
        let second = second.unwrap_or_default();
        let special = template
            .iter()
            .filter(|it| matches!(it.0, Part::Token(_)))
            .count();
        let limit = max_len.unwrap_or(usize::MAX);
        let what = "the number of special tokens in an input";
        let room = limit
            .checked_sub(special)
            .ok_or(Error::Limit { what, limit })?;
        let kept = share(room, [first.len(), second.len()]);

        let mut encoding = Encoding {
            truncated: first.len() + second.len() - kept[0] - kept[1],
            ..Encoding::default()
        };
        for &(part, type_id) in template {
            match part {
                Part::Token(id) => encoding.ids.push(id),
                Part::First => encoding.ids.extend(&first[..kept[0]]),
                Part::Second => encoding.ids.extend(&second[..kept[1]]),
            }
            encoding.type_ids.resize(encoding.ids.len(), type_id);
        }
        Ok(encoding)
    }
}

/// How many tokens each text keeps. The longer loses first, and then both alike.
fn share(room: usize, [first, second]: [usize; 2]) -> [usize; 2] {
    if first + second <= room {
        return [first, second];
    }
    let shorter = first.min(second).min(room / 2);
    match first > second {
        true => [room - shorter, shorter],
        false => [shorter, room - shorter],
    }
}
