//! How a family of models turns a picture into tiles, and into a part of the prompt.

use serde::{Deserialize, Serialize};

use crate::{Bitmap, Error, Idefics3, Picture, Size};

/// The settings of a family's image processor in `transformers`.
///
/// Its other methods expect that it has passed [`Self::check`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "family", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Processor {
    /// Idefics3, SmolVLM and SmolVLM2.
    Idefics3(Idefics3),
}

/// How one picture is resized and cut.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    /// The size that the picture is decoded to.
    pub(crate) scaled: Size,
    /// The tiles across and down. With more than one, a tile of the whole picture follows them.
    pub(crate) columns: u32,
    pub(crate) rows: u32,
}

impl Plan {
    /// The number of tiles, each of which is one call of the encoder.
    pub fn tiles(&self) -> usize {
        match self.rows as usize * self.columns as usize {
            1 => 1,
            grid => grid + 1,
        }
    }

    /// The size that the picture is decoded to. Plans for one picture differ in this or in
    /// [`Self::tiles`].
    pub fn scaled_size(&self) -> Size {
        self.scaled
    }
}

impl Processor {
    /// Refuses settings that no model has, as a file may claim any.
    pub fn check(&self) -> Result<(), Error> {
        let Self::Idefics3(own) = self;
        own.check()
    }

    /// The special token that a chat template writes for a picture.
    pub fn marker(&self) -> &'static str {
        let Self::Idefics3(_) = self;
        Idefics3::MARKER
    }

    /// The pixels on each side of a tile.
    pub fn tile_side(&self) -> u32 {
        let Self::Idefics3(own) = self;
        own.tile
    }

    /// The rows that the encoder gives for a tile. Each takes one token of the context.
    pub fn rows_per_tile(&self) -> usize {
        let Self::Idefics3(own) = self;
        own.rows_per_tile as usize
    }

    /// The model's own plan for a picture of this size, or the most detailed one with at most
    /// `max_tiles`. No plan has less than one tile.
    pub fn plan(&self, size: Size, max_tiles: Option<usize>) -> Plan {
        let Self::Idefics3(own) = self;
        own.plan(size, max_tiles.unwrap_or(usize::MAX))
    }

    /// What replaces the [marker](Self::marker) in the prompt, before that is tokenized.
    pub fn text(&self, plan: &Plan) -> String {
        let Self::Idefics3(own) = self;
        own.text(plan)
    }

    /// Decodes the picture, and gives its tiles in the order of the prompt.
    pub fn tiles(&self, picture: &Picture, plan: &Plan) -> Result<Vec<Bitmap>, Error> {
        let Self::Idefics3(own) = self;
        own.tiles(picture, plan)
    }

    /// A tile's normalized values as square patches of `patch` pixels a side, row by row. Within a
    /// patch the order is row, column, channel. Pixels past the last whole patch are left out.
    pub fn patches(&self, tile: &Bitmap, patch: u32) -> Vec<f32> {
        let Self::Idefics3(own) = self;
        let levels = own.normalized_levels();
        let mut values = Vec::with_capacity(tile.rgb.len());
        for row in 0..tile.size.height / patch {
            for column in 0..tile.size.width / patch {
                let lines = tile.square(row, column, patch);
                for pixel in lines.flat_map(|line| line.as_chunks::<3>().0) {
                    values
                        .extend([0, 1, 2].map(|channel| levels[pixel[channel] as usize][channel]));
                }
            }
        }
        values
    }

    /// A tile's normalized values as three planes: red, green and blue.
    pub fn planes(&self, tile: &Bitmap) -> Vec<f32> {
        let values = self.patches(tile, tile.size.width);
        let plane = |channel| values.iter().copied().skip(channel).step_by(3);
        (0..3).flat_map(plane).collect()
    }
}
