//! Packs texts into the inputs of a decoder that has no cache.

use ptero_exir::{Error, Graph, Tensor};

/// What the runner's mask adds to a hidden score in a quantized graph.
pub(crate) const HIDDEN_IN_CODES: f32 = -255.0;
/// Hides a score of any size, for the float reference.
pub(crate) const HIDDEN_EXACTLY: f32 = -1e30;

/// Texts that lie side by side in one call and do not see each other.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Window {
    pub texts: Vec<Vec<u32>>,
    /// The position of the first token. The rest follow on, from one text to the next.
    pub first_position: usize,
}

impl Window {
    pub fn of(tokens: &[u32]) -> Self {
        Self {
            texts: vec![tokens.to_vec()],
            first_position: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    /// The inputs of `graph`, which has this window's length and no cache.
    pub fn inputs(&self, graph: &Graph, hidden: f32) -> Result<Vec<Tensor>, Error> {
        let length = self.len();
        let mut mask = vec![hidden; length * length];
        let mut start = 0;
        for text in &self.texts {
            for row in start..start + text.len() {
                mask[row * length..][start..=row].fill(0.0);
            }
            start += text.len();
        }
        let tokens = self.texts.iter().flatten().map(|&id| id as i32);
        let positions = (self.first_position..).take(length).map(|at| at as i32);
        let mut inputs = vec![
            Tensor::from_i32([1, length], tokens.collect())?,
            Tensor::from_f32([1, 1, length, length], mask)?,
            Tensor::from_i32([1, length], positions.collect())?,
        ];
        for &cache in &graph.inputs()[inputs.len()..] {
            inputs.push(Tensor::from_f32(graph[cache].ty.shape.clone(), Vec::new())?);
        }
        Ok(inputs)
    }
}

/// Fills up to `count` windows of `length` tokens, and leaves out a last one that is not full. A
/// text that crosses into the next window starts anew there, after `bos` if the model has one.
pub(crate) fn pack<'a>(
    texts: impl IntoIterator<Item = &'a [u32]>,
    length: usize,
    count: usize,
    bos: Option<u32>,
) -> Vec<Window> {
    let mut windows = Vec::new();
    let mut open = Window::default();
    for mut rest in texts {
        let mut start = None;
        while !rest.is_empty() && windows.len() < count {
            let room = length - open.len() - usize::from(start.is_some());
            let (taken, left) = rest.split_at(room.min(rest.len()));
            open.texts
                .push(start.iter().chain(taken).copied().collect());
            (rest, start) = (left, bos.filter(|_| length > 1));
            if open.len() == length {
                windows.push(std::mem::take(&mut open));
            }
        }
        if windows.len() == count {
            break;
        }
    }
    windows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_crosses_windows_starts_anew() {
        let texts: [&[u32]; 3] = [&[9, 1], &[9, 2, 3, 4, 5], &[9, 6, 7]];
        let packed = |bos| -> Vec<_> {
            pack(texts, 4, 5, bos)
                .into_iter()
                .map(|it| it.texts)
                .collect()
        };
        assert_eq!(
            packed(None),
            [vec![vec![9, 1], vec![9, 2]], vec![vec![3, 4, 5], vec![9]]]
        );
        assert_eq!(
            packed(Some(9)),
            [vec![vec![9, 1], vec![9, 2]], vec![vec![9, 3, 4, 5]]]
        );
        assert_eq!(pack(texts, 2, 1, None).len(), 1);
    }
}
