//! Remembers which ids each recent picture has, so that a prompt with the same picture is the same
//! to the decoder's caches, and one with another picture never is.

use std::ops::Range;

use ptero_picture::{Picture, Plan};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::decoder::is_picture_row;
use crate::{Decoder, Error};

/// A picture that is forgotten gets new ids, and is computed again.
const MAX_PICTURES: usize = 1024;
/// The most that is kept of the rows of pictures that are not in the latest prompt.
const ROW_BYTES: usize = 64 << 20;
/// More ids than one prompt can take.
const SPARE_IDS: usize = 1 << 23;

/// Stands for one owner's picture, cut in one way. Nobody can make two pictures with one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub fn of(owner: &str, picture: &Picture, plan: &Plan) -> Self {
        let scaled = plan.scaled_size();
        let numbers = [
            owner.len() as u64,
            scaled.width.into(),
            scaled.height.into(),
            plan.tiles() as u64,
        ];
        let mut hasher = Sha256::new();
        hasher.update(numbers.map(u64::to_le_bytes).as_flattened());
        hasher.update(owner);
        hasher.update(picture.bytes());
        Self(hasher.finalize().into())
    }
}

/// A picture and the ids of its rows. A saved state has one for each picture among its tokens.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::model) struct SavedPicture {
    key: Key,
    ids: Range<u32>,
}

#[derive(Debug, Default)]
pub(in crate::model) struct PictureCache {
    /// The one that was used last comes last.
    pictures: Vec<SavedPicture>,
}

impl PictureCache {
    /// The ids for the pictures of one prompt, given each one's key and number of rows.
    pub(super) fn ids(
        &mut self,
        wanted: impl Iterator<Item = (Key, usize)>,
        decoder: &mut Decoder,
    ) -> Result<Vec<Range<u32>>, Error> {
        if decoder.free_picture_ids() < SPARE_IDS {
            decoder.reset_picture_ids();
            self.pictures.clear();
        }
        let mut ranges = Vec::new();
        for (key, rows) in wanted {
            let is_same = |it: &SavedPicture| it.key == key && it.ids.len() == rows;
            let ids = match self.pictures.iter().position(is_same) {
                Some(index) => self.pictures.remove(index).ids,
                None => decoder.reserve_picture_ids(rows)?,
            };
            ranges.push(ids.clone());
            self.pictures.push(SavedPicture { key, ids });
        }
        self.trim(ranges.len(), decoder);
        Ok(ranges)
    }

    /// Keeps to the limits, but leaves the last `in_use` pictures alone.
    fn trim(&mut self, in_use: usize, decoder: &mut Decoder) {
        let row_bytes = decoder.picture_row_len().unwrap_or(0) * size_of::<f32>();
        let kept = MAX_PICTURES.max(in_use);
        let mut bytes = 0;
        for (age, picture) in self.pictures.iter().rev().enumerate().skip(in_use) {
            bytes += picture.ids.len() * row_bytes;
            if bytes > ROW_BYTES || age >= kept {
                decoder.forget_picture_rows(picture.ids.clone());
            }
        }
        self.pictures
            .drain(..self.pictures.len().saturating_sub(kept));
    }

    /// The pictures whose rows are among `tokens`.
    pub fn among(&self, tokens: &[u32]) -> Vec<SavedPicture> {
        let mut sorted = tokens.to_vec();
        sorted.sort_unstable();
        let is_there = |it: &&SavedPicture| sorted.binary_search(&it.ids.start).is_ok();
        self.pictures.iter().filter(is_there).cloned().collect()
    }

    /// A saved state's tokens, with the ids that its pictures have here. Gives `None` if the
    /// pictures do not go with the tokens.
    pub fn adopt(
        &mut self,
        tokens: &[u32],
        saved: &[SavedPicture],
        decoder: &mut Decoder,
    ) -> Option<Vec<u32>> {
        let rows: usize = saved.iter().map(|it| it.ids.len()).sum();
        if saved.len() > tokens.len() || tokens.len() > decoder.context_len() || rows > SPARE_IDS {
            return None;
        }
        let wanted = saved.iter().map(|it| (it.key, it.ids.len()));
        let ranges = self.ids(wanted, decoder).ok()?;
        let renamed = |&id: &u32| {
            if !is_picture_row(id) {
                return Some(id);
            }
            let index = saved.iter().position(|it| it.ids.contains(&id))?;
            Some(ranges[index].start + (id - saved[index].ids.start))
        };
        tokens.iter().map(renamed).collect()
    }
}
