//! tiktoken's rank files. They hold only the ranks; the rest is Llama 3's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::Definition;
use crate::added::AddedToken;
use crate::bpe::{Alphabet, Merges, byte_ids};
use crate::layout::Layout;
use crate::merge::NONE;
use crate::model::Model;
use crate::pattern::Pattern;
use crate::split::Split;
use crate::vocabulary::Vocabulary;
use crate::{Error, Result};

const WHAT: &str = "tiktoken file";

/// Llama 3.2's special tokens follow the ranks: these, then reserved ones.
const NAMED_TOKENS: [&str; 11] = [
    "<|begin_of_text|>",
    "<|end_of_text|>",
    "<|reserved_special_token_0|>",
    "<|reserved_special_token_1|>",
    "<|finetune_right_pad_id|>",
    "<|reserved_special_token_2|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
];
const SPECIAL_TOKENS: usize = 256;

/// Rank files, by their length, for which Llama 3's pattern and special tokens would be wrong.
const OTHER_ENCODINGS: [(usize, &str); 6] = [
    (50_256, "r50k_base"),
    (50_280, "p50k_base"),
    (100_256, "cl100k_base"),
    (151_643, "Qwen"),
    (199_998, "o200k_base"),
    (200_000, "Llama 4"),
];

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes
        .split(|&byte| byte == b'\n')
        .map(<[u8]>::trim_ascii)
        .filter(|line| !line.is_empty())
}

/// Leaves the line's token in `piece` and returns its rank.
fn parse_line(line: &[u8], piece: &mut Vec<u8>) -> Option<u32> {
    let (token, rank) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    piece.clear();
    STANDARD.decode_vec(token, piece).ok()?;
    str::from_utf8(&rank[1..]).ok()?.parse().ok()
}

pub(super) fn is_match(bytes: &[u8]) -> bool {
    lines(bytes)
        .next()
        .is_some_and(|line| parse_line(line, &mut Vec::new()).is_some())
}

pub(super) fn parse(bytes: &[u8]) -> Result<Definition> {
    let count = lines(bytes).count();
    if let Some((_, name)) = OTHER_ENCODINGS.iter().find(|(length, _)| *length == count) {
        let feature = format!("the tiktoken file of {name} (use the model's tokenizer.json)");
        return Err(Error::unsupported(feature));
    }
    let mut vocabulary = Vocabulary::with_capacity(count + SPECIAL_TOKENS)?;
    let mut piece = Vec::new();
    for (number, line) in (1..).zip(lines(bytes)) {
        let rank = parse_line(line, &mut piece)
            .filter(|&rank| (rank as usize) < count)
            .ok_or_else(|| {
                Error::malformed(
                    WHAT,
                    format!("entry {number} is not base64 and a rank below {count}"),
                )
            })?;
        vocabulary.add_piece(rank, &piece, &piece)?;
    }
    let alphabet = byte_ids(|byte| vocabulary.id(&[byte]));
    if let Some(byte) = alphabet.iter().position(|&id| id == NONE) {
        return Err(Error::malformed(
            WHAT,
            format!("byte {byte:#04x} has no token"),
        ));
    }

    let bos = count as u32;
    let reserved = (3..).map(|number| format!("<|reserved_special_token_{number}|>"));
    let names = NAMED_TOKENS
        .into_iter()
        .map(String::from)
        .chain(reserved)
        .take(SPECIAL_TOKENS);
    let added: Vec<_> = (bos..)
        .zip(names)
        .map(|(id, name)| AddedToken::special(id, name))
        .collect();
    for token in &added {
        vocabulary.set_text(token.id, token.content.as_bytes(), true)?;
    }
    Ok(Definition {
        added,
        normalizer: Vec::new(),
        splits: vec![Split::Pattern(Pattern::Llama3)],
        layout: Layout::after(Some(bos)),
        model: Model::bpe(vocabulary, Alphabet::Bytes(alphabet), Merges::ById, true),
        strips_leading_space: false,
        bos: Some(bos),
        eos: Some(bos + 1),
    })
}
