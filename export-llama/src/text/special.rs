//! Finds what may be some model's special tokens in a text.

use std::collections::HashSet;

const MAX_TOKEN_BYTES: usize = 64;
/// Qwen, Llama 3 and others use the first pair; DeepSeek uses the second.
const BRACKETS: [(&str, &str); 2] = [("<|", "|>"), ("<｜", "｜>")];
const WHOLE_TOKENS: &[&str] = &[
    "<s>",
    "</s>",
    "<unk>",
    "<pad>",
    "<bos>",
    "<eos>",
    "<<SYS>>",
    "<</SYS>>",
    "<start_of_turn>",
    "<end_of_turn>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CALLS]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    "[gMASK]",
];

/// The strings that look like special tokens, such as `<|eot_id|>`, `[INST]` and `<s>`, each once
/// and in order of appearance. Those that a model's tokenizer lacks are another model's.
pub fn special_token_lookalikes(text: &str) -> Vec<&str> {
    let mut seen = HashSet::new();
    text.match_indices(['<', '['])
        .filter_map(|(start, _)| leading_token(&text[start..]))
        .filter(|&token| seen.insert(token))
        .collect()
}

fn leading_token(text: &str) -> Option<&str> {
    let text = &text[..text.floor_char_boundary(MAX_TOKEN_BYTES)];
    let bracketed = BRACKETS.iter().find_map(|(open, close)| {
        let (name, _) = text.strip_prefix(open)?.split_once(close)?;
        let is_name = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "_-./:▁".contains(c));
        is_name.then(|| &text[..open.len() + name.len() + close.len()])
    });
    bracketed.or_else(|| {
        WHOLE_TOKENS
            .iter()
            .copied()
            .find(|token| text.starts_with(token))
    })
}
