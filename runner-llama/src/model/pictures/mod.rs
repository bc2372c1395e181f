//! Takes a prompt's pictures to the decoder.
//!
//! A prompt is first laid out from its pictures' headers alone. Once it is known to fit, each
//! picture gets ids for its rows. Only the tiles whose ids must be fed are then decoded and encoded.

mod cache;
mod encoder;
mod layout;

use std::ops::Range;
use std::time::Instant;

use super::{Generation, Model, Stats};
use crate::decoder::is_picture_row;
use crate::{Cancel, Error};
use cache::Key;
pub(super) use cache::{PictureCache, SavedPicture};
pub(super) use encoder::Encoder;
pub(super) use layout::LaidOut;
use layout::Planned;

/// A prompt that fits the context, as the decoder is fed it.
pub(super) struct Admitted {
    /// The tokenizer's ids, in which all rows of pictures are the same token.
    pub tokens: Vec<u32>,
    /// The same with an id of its own for each of those rows.
    pub ids: Vec<u32>,
    pictures: Vec<(Planned, Range<u32>)>,
}

impl Model {
    /// Whether the file has an image encoder, so that messages may hold pictures.
    pub fn takes_pictures(&self) -> bool {
        self.encoder.is_some()
    }

    /// Checks that the prompt fits, and gives ids to its pictures' rows. A picture gets the ids
    /// that it had in the same owner's earlier prompts.
    pub(super) fn admit(
        &mut self,
        prompt: LaidOut,
        generation: &Generation,
    ) -> Result<Admitted, Error> {
        generation.check()?;
        self.check_fit(&prompt, generation)?;
        // A caller's own ids must not reach the rows of another's picture.
        if let Some(&id) = prompt.ids.iter().find(|&&id| is_picture_row(id)) {
            let vocab = self.decoder.vocab_size();
            return Err(Error::UnknownToken { id, vocab });
        }
        let mut admitted = Admitted {
            ids: prompt.ids.clone(),
            tokens: prompt.ids,
            pictures: Vec::new(),
        };
        let Some(encoder) = self
            .encoder
            .as_ref()
            .filter(|_| !prompt.pictures.is_empty())
        else {
            return Ok(admitted);
        };
        let wanted = prompt.pictures.iter().map(|it| {
            let key = Key::of(&generation.cache_owner, &it.picture, &it.plan);
            (key, it.plan.tiles() * encoder.processor().rows_per_tile())
        });
        let ranges = self.picture_cache.ids(wanted, &mut self.decoder)?;
        let places = admitted.ids.iter_mut();
        let places = places.filter(|id| **id == encoder.token_id());
        for (place, id) in places.zip(ranges.iter().cloned().flatten()) {
            *place = id;
        }
        admitted.pictures = prompt.pictures.into_iter().zip(ranges).collect();
        Ok(admitted)
    }

    /// Encodes the tiles that the decoder needs to go from the beginning of `prompt` that it holds
    /// to its end. A cancellation stops it between two tiles, and those so far are kept.
    pub(super) fn encode_pictures(
        &mut self,
        prompt: &Admitted,
        cancel: &Cancel,
        stats: &mut Stats,
    ) -> Result<(), Error> {
        let Some(encoder) = &mut self.encoder else {
            return Ok(());
        };
        let rows = encoder.processor().rows_per_tile();
        let unfed = prompt.ids.get(self.decoder.settled_len()..);
        let mut needed = unfed.unwrap_or_default().to_vec();
        needed.sort_unstable();
        for (index, (planned, ids)) in prompt.pictures.iter().enumerate() {
            // A tile is needed if its last row is.
            let lacks = |&(_, first_id): &(usize, u32)| {
                let last_id = first_id + rows as u32 - 1;
                needed.binary_search(&last_id).is_ok() && !self.decoder.has_picture_row(first_id)
            };
            let missing: Vec<_> = ids
                .clone()
                .step_by(rows)
                .enumerate()
                .filter(lacks)
                .collect();
            if missing.is_empty() || cancel.is_cancelled() {
                continue;
            }
            let started = Instant::now();
            let tiles = encoder.processor().tiles(&planned.picture, &planned.plan);
            let tiles = tiles.map_err(|cause| Error::in_picture(index, cause))?;
            for (tile, first_id) in missing.into_iter().take_while(|_| !cancel.is_cancelled()) {
                let values = encoder.run(&tiles[tile])?;
                self.decoder.set_picture_rows(first_id, values);
                stats.encoded_tiles += 1;
            }
            stats.image_encoding += started.elapsed();
        }
        Ok(())
    }
}
