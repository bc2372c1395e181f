//! Packs texts into the inputs of a float decoder.

use ptero_exir::{Error, Graph, NodeId, Tensor};
use ptero_runner_llama::Role;

use crate::decoder;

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
        inputs(
            graph,
            &self.texts.concat(),
            &self.places(),
            Vec::new(),
            hidden,
        )
    }

    pub fn places(&self) -> Vec<Place> {
        let texts = self.texts.iter().enumerate();
        let owners = texts.flat_map(|(index, text)| std::iter::repeat_n(index, text.len()));
        let places = owners.zip(self.first_position..);
        places
            .map(|(text, position)| Place { text, position })
            .collect()
    }
}

/// Where a token stands, among texts that share a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub text: usize,
    pub position: usize,
}

impl Place {
    /// A slot of the cache that no token sees.
    pub const NOWHERE: Self = Self {
        text: usize::MAX,
        position: 0,
    };

    pub fn of_text(text: usize, positions: std::ops::Range<usize>) -> Vec<Self> {
        positions.map(|position| Self { text, position }).collect()
    }
}

/// The elements that one token takes in each row of a cache of this `shape`.
pub(crate) fn cell_len(role: Role, shape: &[usize]) -> usize {
    match role {
        Role::Values { .. } => shape[3],
        _ => 1,
    }
}

/// The inputs of a float decoder. `places` are those of the cache's slots, then of `tokens`.
/// `caches` are in the order of the inputs, and may be left out if they have no slots.
pub(crate) fn inputs(
    graph: &Graph,
    tokens: &[u32],
    places: &[Place],
    caches: Vec<Tensor>,
    hidden: f32,
) -> Result<Vec<Tensor>, Error> {
    let (new, mut caches) = (&places[places.len() - tokens.len()..], caches.into_iter());
    let input = |&id: &NodeId| {
        let shape = graph[id].ty.shape.clone();
        match decoder::input_role(graph, id) {
            Role::Tokens => Tensor::from_i32(shape, tokens.iter().map(|&id| id as i32).collect()),
            Role::Positions => {
                Tensor::from_i32(shape, new.iter().map(|it| it.position as i32).collect())
            }
            Role::Mask { window } => {
                let sees = |query: &Place, key: &Place| {
                    let distance = query.position.checked_sub(key.position);
                    query.text == key.text
                        && distance.is_some_and(|it| it < window.unwrap_or(usize::MAX))
                };
                let row = |query| (places.iter()).map(move |key| sees(query, key));
                let cells = new.iter().flat_map(row);
                let added = cells.map(|is_seen| if is_seen { 0.0 } else { hidden });
                Tensor::from_f32(shape, added.collect())
            }
            _ => (caches.next()).map_or_else(|| Tensor::from_f32(shape, Vec::new()), Ok),
        }
    };
    graph.inputs().iter().map(input).collect()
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
