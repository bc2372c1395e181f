//! WordPiece, as in BERT: the longest piece that fits comes first.

use crate::vocabulary::Vocabulary;

pub(crate) struct WordPiece {
    /// What a word becomes if it is too long, or if no pieces make it up.
    pub unknown: u32,
    /// What marks a piece that does not start a word, usually `##`.
    pub prefix: String,
    pub max_word_characters: usize,
    pub longest_piece: usize,
}

impl WordPiece {
    /// Appends the ids of `word` to `ids`. `piece` is scratch space.
    pub fn encode(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        piece: &mut Vec<u8>,
        ids: &mut Vec<u32>,
    ) {
        if word.chars().nth(self.max_word_characters).is_some() {
            return ids.push(self.unknown);
        }
        let first = ids.len();
        let mut rest = word;
        let mut prefix = "";
        while !rest.is_empty() {
            let head = &rest[..rest.floor_char_boundary(self.longest_piece)];
            piece.clear();
            piece.extend_from_slice(prefix.as_bytes());
            piece.extend_from_slice(head.as_bytes());
            let mut ends = head.char_indices().rev().map(|(at, it)| at + it.len_utf8());
            let with_id = |end| Some((end, vocabulary.ordinary_id(&piece[..prefix.len() + end])?));
            let Some((end, id)) = ends.find_map(with_id) else {
                ids.truncate(first);
                return ids.push(self.unknown);
            };
            ids.push(id);
            rest = &rest[end..];
            prefix = &self.prefix;
        }
    }
}
