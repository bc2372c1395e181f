//! Several texts in one call of an encoder. The exporter calibrates on the same layout.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use super::EncoderInput;
use crate::Role;

/// The inputs of one call: texts one after another, and then padding. No token sees another text.
#[derive(Clone, Copy, Debug)]
pub struct EncoderBatch<'a> {
    /// The texts, which together have at most `len` tokens.
    pub texts: &'a [&'a EncoderInput],
    /// The tokens that the method takes.
    pub len: usize,
    /// Whether a token sees only itself and those before it.
    pub causal: bool,
}

impl EncoderBatch<'_> {
    /// Groups texts of these `lengths` into few calls of at most `capacity` tokens, and gives the
    /// indices in each. The longest text goes first, and each to the fullest call that holds it.
    pub fn pack(lengths: &[usize], capacity: usize) -> Vec<Vec<usize>> {
        let mut longest_first = Vec::from_iter(0..lengths.len());
        longest_first.sort_by_key(|&index| Reverse(lengths[index]));
        let mut calls: Vec<Vec<usize>> = Vec::new();
        let mut by_room = BTreeSet::new();
        for index in longest_first {
            let fullest = by_room.range((lengths[index], 0)..).next().copied();
            let (room, call) = fullest.unwrap_or((capacity, calls.len()));
            by_room.remove(&(room, call));
            by_room.insert((room.saturating_sub(lengths[index]), call));
            calls.resize_with(calls.len().max(call + 1), Vec::new);
            calls[call].push(index);
        }
        calls
    }

    /// The rows of each text.
    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.texts.iter().scan(0, |end, text| {
            let start = *end;
            *end += text.ids.len();
            Some(start..*end)
        })
    }

    /// The values of an input of one integer for each token, or `None` for another `role`.
    pub fn indices(&self, role: Role) -> Option<Vec<i32>> {
        let value: fn(&EncoderInput, usize) -> u32 = match role {
            Role::Tokens => |text, at| text.ids[at],
            Role::TokenTypes => |text, at| text.token_types.get(at).copied().unwrap_or(0),
            Role::Positions => |_, at| at as u32,
            Role::Valid => |_, _| 1,
            _ => return None,
        };
        let mut values = Vec::with_capacity(self.len);
        for text in self.texts {
            values.extend((0..text.ids.len()).map(|at| value(text, at) as i32));
        }
        values.resize(self.len, 0);
        Some(values)
    }

    /// The `len` by `len` cells of [`Role::Mask`]. Under a `window`, a token sees those that are
    /// less than `window` positions away. Padding sees only itself.
    pub fn mask<T: Copy>(&self, window: Option<usize>, attend: T, hide: T) -> Vec<T> {
        let len = self.len;
        let reach = window.unwrap_or(len).min(len);
        let mut mask = vec![hide; len * len];
        for text in self.rows() {
            for row in text.clone() {
                let start = (row + 1).saturating_sub(reach).max(text.start);
                let end = if self.causal { row + 1 } else { row + reach };
                let end = end.min(text.end).max(start);
                mask[row * len..][start..end].fill(attend);
            }
        }
        for row in 0..len {
            mask[row * len + row] = attend;
        }
        mask
    }
}
