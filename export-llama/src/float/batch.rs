//! Packs texts into the inputs of a float decoder.

use ptero_exir::{Error, Tensor};
use ptero_pipeline::Network;
use ptero_runner_llama::Role;

pub(crate) use ptero_pipeline::mask::{HIDDEN_EXACTLY, HIDDEN_IN_CODES};

/// Texts that lie side by side in one call and do not see each other.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Batch {
    pub texts: Vec<Vec<u32>>,
    /// The position of the first token. The rest follow on, from one text to the next.
    pub first_position: usize,
}

impl Batch {
    pub fn of(tokens: &[u32]) -> Self {
        Self {
            texts: vec![tokens.to_vec()],
            first_position: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.texts.iter().map(Vec::len).sum()
    }

    /// The inputs of `network`, which has this batch's length and no cache.
    pub fn inputs(&self, network: &Network, hidden: f32) -> Result<Vec<Tensor>, Error> {
        let tokens = self.texts.concat();
        inputs(network, &tokens, &self.places(), Vec::new(), hidden)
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
    /// A slot of the cache that no token sees, or a row of padding.
    pub const NOWHERE: Self = Self {
        text: usize::MAX,
        position: 0,
    };

    fn sees(&self, key: &Self, window: Option<usize>) -> bool {
        let distance = self.position.checked_sub(key.position);
        self.text == key.text && distance.is_some_and(|it| it < window.unwrap_or(usize::MAX))
    }

    pub fn of_text(text: usize, positions: std::ops::Range<usize>) -> Vec<Self> {
        positions.map(|position| Self { text, position }).collect()
    }
}

/// The inputs of a decoder. `places` are those of the cache's slots, then of `tokens`. `state` is
/// in the order of the inputs, and may be left out at the start of a text.
pub(crate) fn inputs(
    network: &Network,
    tokens: &[u32],
    places: &[Place],
    state: Vec<Tensor>,
    hidden: f32,
) -> Result<Vec<Tensor>, Error> {
    let new = &places[places.len() - tokens.len()..];
    let mut state = state.into_iter();
    let input = |(role, id)| {
        let shape = network.graph()[id].ty.shape.clone();
        let count = shape.iter().product();
        match role {
            Role::Tokens => Tensor::from_i32(shape, tokens.iter().map(|&id| id as i32).collect()),
            Role::Positions => {
                Tensor::from_i32(shape, new.iter().map(|it| it.position as i32).collect())
            }
            Role::Mask { window } => {
                let keys = in_columns(places, tokens.len(), shape[shape.len() - 1]);
                let row = |query| keys.iter().map(move |key| Place::sees(query, key, window));
                let cells = new.iter().flat_map(row);
                let added = cells.map(|is_seen| if is_seen { 0.0 } else { hidden });
                Tensor::from_f32(shape, added.collect())
            }
            Role::LastToken => {
                let last = new.iter().rposition(|it| it.text != Place::NOWHERE.text);
                Tensor::from_i32(shape, vec![last.unwrap_or(0) as i32])
            }
            Role::Valid => Tensor::from_i32(shape, vec![1; count]),
            Role::PictureRows => Tensor::from_f32(shape, vec![0.0; count]),
            Role::Keys { .. } | Role::Values { .. } | Role::State { .. } => {
                let zeros = || Tensor::from_f32(shape, vec![0.0; count]);
                state.next().map_or_else(zeros, Ok)
            }
            Role::TokenTypes | Role::Hidden => unreachable!("only an encoder has {role:?}"),
            Role::Logits | Role::Data | Role::Unknown => unreachable!("no decoder takes {role:?}"),
        }
    };
    network.inputs().map(input).collect()
}

/// `places`, of which the last are so many `tokens`, as the `columns` of a mask hold them. With fewer
/// columns, the cache is a ring.
fn in_columns(places: &[Place], tokens: usize, columns: usize) -> Vec<Place> {
    if columns == places.len() {
        return places.to_vec();
    }
    let (cached, new) = places.split_at(places.len() - tokens);
    let slots = columns - tokens;
    let mut ring = vec![Place::NOWHERE; slots];
    for place in cached.iter().filter(|it| it.text != Place::NOWHERE.text) {
        ring[place.position % slots] = *place;
    }
    ring.extend(new);
    ring
}

/// Replaces the positions among `inputs` with those of `texts`, one after the other. Each text takes
/// the rows of the tables that a runner would take for its last position.
pub(crate) fn set_positions(
    network: &Network,
    inputs: &mut [Tensor],
    texts: &[Vec<usize>],
) -> Result<(), Error> {
    let mut rows = Vec::new();
    for positions in texts {
        let length = positions.last().map_or(0, |last| last + 1);
        let short = network.short_rope().filter(|it| it.covers(length));
        let row = |&position: &usize| short.map_or(position as u32, |it| it.row(position as u32));
        rows.extend(positions.iter().map(|position| row(position) as i32));
    }
    for (input, (role, _)) in inputs.iter_mut().zip(network.inputs()) {
        if role == Role::Positions {
            *input = Tensor::from_i32(input.shape().to_vec(), rows.clone())?;
        }
    }
    Ok(())
}

/// `text` after `opening`, unless it starts with the same token already.
pub(crate) fn after(opening: &[u32], text: &[u32]) -> Vec<u32> {
    match text.first() == opening.first() {
        true => text.to_vec(),
        false => [opening, text].concat(),
    }
}

/// Fills up to `count` batches of `length` tokens, and leaves out a last one that is not full. A
/// text that crosses into the next batch starts anew there, after `opening`.
pub(crate) fn pack<'a>(
    texts: impl IntoIterator<Item = &'a [u32]>,
    length: usize,
    count: usize,
    opening: &[u32],
) -> Vec<Batch> {
    let mut batches = Vec::new();
    let mut open = Batch::default();
    let opening = &opening[..opening.len().min(length.saturating_sub(1))];
    for mut rest in texts {
        let mut start: &[u32] = &[];
        while !rest.is_empty() && batches.len() < count {
            let room = length - open.len() - start.len();
            let (taken, left) = rest.split_at(room.min(rest.len()));
            open.texts.push([start, taken].concat());
            (rest, start) = (left, opening);
            if open.len() == length {
                batches.push(std::mem::take(&mut open));
            }
        }
        if batches.len() == count {
            break;
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_that_crosses_batches_starts_anew() {
        let texts: [&[u32]; 3] = [&[9, 1], &[9, 2, 3, 4, 5], &[9, 6, 7]];
        let packed = |opening: &[u32]| -> Vec<_> {
            pack(texts, 4, 5, opening)
                .into_iter()
                .map(|it| it.texts)
                .collect()
        };
        assert_eq!(
            packed(&[]),
            [vec![vec![9, 1], vec![9, 2]], vec![vec![3, 4, 5], vec![9]]]
        );
        assert_eq!(
            packed(&[9]),
            [vec![vec![9, 1], vec![9, 2]], vec![vec![9, 3, 4, 5]]]
        );
        assert_eq!(pack(texts, 2, 1, &[]).len(), 1);
    }
}
