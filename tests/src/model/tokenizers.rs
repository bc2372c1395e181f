//! Each family's tokenizer: a token for each byte, 64 words of two letters, and special tokens.

use std::ops::Range;

use base64::Engine;
use serde_json::{Map, Value, json};

use super::Family;

pub(super) const WORD_COUNT: usize = 64;
const WORDS: &str = "th he in er an re on at en nd ti es or te of ed is it al ar st to nt ng se ha \
                     as ou io le ve co me de hi ri ro ic ne ea ra ce li ch ll be ma si om ur ca el \
                     ta la ns di fo ho pe ec pr no ct us";

#[derive(Clone, Debug)]
pub(super) enum Token {
    Byte(u8),
    /// SentencePiece merges characters, and has bytes only to fall back on.
    Letter(char),
    Word(&'static str),
    Special(String),
}

impl Token {
    pub fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Byte(byte) => vec![*byte],
            Self::Letter(letter) => letter.to_string().replace('▁', " ").into(),
            Self::Word(word) => (*word).into(),
            Self::Special(name) => name.as_str().into(),
        }
    }
}

/// In the order of their ids.
pub(super) fn tokens(family: Family) -> Vec<Token> {
    let specials = |names: &str| {
        names
            .split(' ')
            .map(|it| Token::Special(it.into()))
            .collect()
    };
    let bytes = (0..=255).map(Token::Byte);
    let plain = bytes.chain(WORDS.split(' ').map(Token::Word)).collect();
    let chat = "<|endoftext|> <|im_start|> <|im_end|>";
    let parts: Vec<Vec<_>> = match family {
        Family::Llama2 => {
            let letters = ('a'..='z').chain(['▁']).map(Token::Letter);
            vec![specials("<unk> <s> </s>"), plain, letters.collect()]
        }
        Family::Llama32 => {
            let named = "<|begin_of_text|> <|end_of_text|> <|reserved_special_token_0|> \
                         <|reserved_special_token_1|> <|finetune_right_pad_id|> \
                         <|reserved_special_token_2|> <|start_header_id|> <|end_header_id|> \
                         <|eom_id|> <|eot_id|> <|python_tag|>";
            let rest =
                (3..248).map(|it| Token::Special(format!("<|reserved_special_token_{it}|>")));
            vec![plain, specials(named), rest.collect()]
        }
        Family::Qwen3 => vec![plain, specials(chat), specials("<think> </think>")],
        Family::Qwen25 => vec![plain, specials(chat)],
        Family::SmolLm2 => vec![specials(chat), plain],
    };
    parts.concat()
}

pub(super) fn word_ids(family: Family) -> Range<usize> {
    let first = match family {
        Family::Llama2 | Family::SmolLm2 => 259,
        _ => 256,
    };
    first..first + WORD_COUNT
}

/// `tokenizer.json`, for every family but Llama 2.
pub(super) fn json(family: Family) -> Value {
    let mut stand_ins = '\u{100}'..;
    let (mut vocab, mut merges, mut added) = (Map::new(), Vec::new(), Vec::new());
    for (id, token) in tokens(family).into_iter().enumerate() {
        let text = match token {
            Token::Byte(byte @ (b'!'..=b'~' | 0xA1..=0xAC | 0xAE..)) => char::from(byte).into(),
            Token::Byte(_) => stand_ins.next().unwrap().into(),
            Token::Letter(letter) => letter.into(),
            Token::Word(word) => {
                merges.push(format!("{} {}", &word[..1], &word[1..]));
                word.into()
            }
            Token::Special(name) => {
                added.push(json!({
                    "id": id, "content": name, "special": name.starts_with("<|"),
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                }));
                if family != Family::SmolLm2 {
                    continue;
                }
                name
            }
        };
        vocab.insert(text, id.into());
    }
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    let post_processor = (family == Family::Llama32).then(|| {
        let (bos, id) = ("<|begin_of_text|>", vocab.len());
        let single = json!([
            {"SpecialToken": {"id": bos, "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]);
        json!({
            "type": "TemplateProcessing", "single": single, "pair": single,
            "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
        })
    });
    json!({
        "version": "1.0", "added_tokens": added, "normalizer": null,
        "pre_tokenizer": byte_level, "post_processor": post_processor, "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    })
}

/// Llama 3's `tokenizer.model`, which leaves the special tokens out.
pub(super) fn tiktoken() -> String {
    let ranked = tokens(Family::Llama32).into_iter().enumerate();
    ranked
        .filter(|(_, token)| !matches!(token, Token::Special(_)))
        .map(|(rank, token)| {
            let text = base64::prelude::BASE64_STANDARD.encode(token.bytes());
            format!("{text} {rank}\n")
        })
        .collect()
}

/// Llama 2's `tokenizer.model`, a protobuf.
pub(super) fn sentencepiece() -> Vec<u8> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let mut model = Vec::new();
    for (id, token) in tokens(Family::Llama2).into_iter().enumerate() {
        let (text, kind) = match token {
            Token::Byte(byte) => (format!("<0x{byte:02X}>"), 6),
            Token::Letter(letter) => (letter.into(), 1),
            Token::Word(word) => (word.into(), 1),
            Token::Special(name) => (name, if id == 0 { 2 } else { 3 }),
        };
        let score = [&[0x15][..], &(-(id as f32)).to_le_bytes()].concat();
        let piece = [field(1, text.as_bytes()), score, vec![0x18, kind]];
        model.extend(field(1, &piece.concat()));
    }
    let (bpe, byte_fallback, keep_spaces) = (vec![0x18, 2], vec![0x98, 0x02, 1], vec![0x20, 0]);
    model.extend(field(2, &[bpe, byte_fallback].concat()));
    model.extend(field(3, &[field(1, b"identity"), keep_spaces].concat()));
    model
}
