//! `tokenizer.bin`: a SentencePiece model flattened to a score, a length and a text for each piece.
//!
//! llama2.c puts the longest piece's length in front. ExecuTorch puts the number of pieces, the BOS
//! and the EOS before that. Neither keeps the kinds or the settings, so those are Llama 2's.

use super::sentencepiece::proto::{Algorithm, Model, Normalizer, Piece, PieceKind, Training};
use super::{Definition, sentencepiece};
use crate::vocabulary::{METASPACE, fallback_byte};
use crate::{Error, Result, limits};

const WHAT: &str = "tokenizer.bin";
const SHORT_HEADER: usize = 4;
const LONG_HEADER: usize = 16;

/// The size of the header, found by where the first piece lies.
fn header_size(bytes: &[u8]) -> Option<usize> {
    [SHORT_HEADER, LONG_HEADER].into_iter().find(|&size| {
        let first = bytes.get(size..).and_then(|mut rest| take_piece(&mut rest));
        first.is_some_and(|(_, text)| text == "<unk>")
    })
}

fn take_piece<'a>(rest: &mut &'a [u8]) -> Option<(f32, &'a str)> {
    let (score, after) = rest.split_first_chunk()?;
    let (length, after) = after.split_first_chunk()?;
    let (text, after) = after.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    *rest = after;
    Some((f32::from_le_bytes(*score), str::from_utf8(text).ok()?))
}

pub(super) fn is_match(bytes: &[u8]) -> bool {
    header_size(bytes).is_some()
}

pub(super) fn parse(bytes: &[u8]) -> Result<Definition> {
    let (header, mut rest) = bytes.split_at(header_size(bytes).ok_or(Error::UnknownFormat)?);
    let (count, bos, eos) = match header.as_chunks().0 {
        &[count, bos, eos, _] => (
            Some(u32::from_le_bytes(count)),
            u32::from_le_bytes(bos),
            u32::from_le_bytes(eos),
        ),
        _ => (None, 1, 2),
    };
    let mut training = Training::default();
    training.set_algorithm(Algorithm::Bpe);
    let mut pieces = Vec::new();
    while !rest.is_empty() {
        limits::check("the number of tokens", pieces.len() + 1, limits::TOKENS)?;
        let id = pieces.len() as u32;
        let (score, text) = take_piece(&mut rest).ok_or_else(|| {
            Error::malformed(WHAT, format!("piece {id} is cut short or is not UTF-8"))
        })?;
        let (kind, text) = if id == 0 {
            (PieceKind::Unknown, text.to_owned())
        } else if id == bos || id == eos {
            // llama2.c pads these two with newlines.
            let name = if id == bos {
                &mut training.bos_piece
            } else {
                &mut training.eos_piece
            };
            (
                PieceKind::Control,
                name.insert(text.trim().to_owned()).clone(),
            )
        } else if fallback_byte(text).is_some() {
            training.byte_fallback = Some(true);
            (PieceKind::Byte, text.to_owned())
        } else {
            (PieceKind::Normal, text.replace(' ', METASPACE))
        };
        pieces.push(Piece {
            text: Some(text),
            score: Some(score),
            kind: Some(kind.into()),
        });
    }
    if let Some(count) = count.filter(|&count| count as usize != pieces.len()) {
        return Err(Error::malformed(
            WHAT,
            format!("it holds {} of {count} pieces", pieces.len()),
        ));
    }
    let normalizer = Normalizer {
        remove_extra_whitespaces: Some(false),
        ..Normalizer::default()
    };
    sentencepiece::define(Model {
        pieces,
        training: Some(training),
        normalizer: Some(normalizer),
        denormalizer: None,
    })
}
