//! Idefics3's pictures: a grid of square tiles, and one more of the whole picture.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::{Bitmap, Error, Filter, Picture, Plan, Size};

/// `transformers` never scales a side to more, whatever the settings say.
const MAX_SCALED_SIDE: u32 = 4096;
const BORDER: &str = "<fake_token_around_image>";
const WHOLE_PICTURE: &str = "<global-img>";

/// The settings of Idefics3's processor. Each field names its key in `preprocessor_config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Idefics3 {
    /// The side of a tile: `max_image_size`.
    pub tile: u32,
    /// What the longer side is scaled to first: `size`, or none without `do_resize`.
    pub longest_edge: Option<u32>,
    /// Whether a picture is cut into tiles: `do_image_splitting`.
    pub split: bool,
    /// `resample`.
    pub filter: Filter,
    /// What an 8-bit level is multiplied by: `rescale_factor`.
    pub rescale: f64,
    /// What is then subtracted: `image_mean`.
    pub mean: [f32; 3],
    /// What that is divided by: `image_std`.
    pub std: [f32; 3],
    /// The encoder's rows for a tile: `image_seq_len` in `processor_config.json`.
    pub rows_per_tile: u32,
}

impl Idefics3 {
    pub(crate) const MARKER: &str = "<image>";

    /// The family's usual settings, with these sizes.
    pub fn new(tile: u32, longest_edge: u32, rows_per_tile: u32) -> Self {
        Self {
            tile,
            longest_edge: Some(longest_edge),
            split: true,
            filter: Filter::Lanczos,
            rescale: 1.0 / 255.0,
            mean: [0.5; 3],
            std: [0.5; 3],
            rows_per_tile,
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_side = |side| (1..=Picture::MAX_SIDE).contains(&side);
        let levels = self.normalized_levels();
        let name = if !(8..=MAX_SCALED_SIDE).contains(&self.tile) {
            "max_image_size"
        } else if !self.longest_edge.is_none_or(is_side) {
            "size"
        } else if !(1..=self.tile * self.tile / 4).contains(&self.rows_per_tile) {
            "image_seq_len"
        } else if !levels.as_flattened().iter().all(|it| it.is_finite()) {
            "image_std"
        } else {
            return Ok(());
        };
        Err(Error::Setting { name })
    }

    /// A smaller plan is what `transformers` gives with a `size` of fewer tiles, and the smallest
    /// what it gives without splitting.
    pub(crate) fn plan(&self, size: Size, max_tiles: usize) -> Plan {
        let own = self.plan_for(size, self.longest_edge, self.split);
        if own.tiles() <= max_tiles {
            return own;
        }
        let shorter_sides = (2..own.rows.max(own.columns)).rev();
        shorter_sides
            .map(|tiles| self.plan_for(size, Some(tiles * self.tile), true))
            .find(|plan| plan.tiles() <= max_tiles)
            .unwrap_or_else(|| self.plan_for(size, self.longest_edge, false))
    }

    fn plan_for(&self, size: Size, longest_edge: Option<u32>, split: bool) -> Plan {
        let scaled = longest_edge.map(|edge| scaled_size(size, edge));
        let grid = match split {
            true => self.grid(scaled.unwrap_or(size)),
            false => Size::new(1, 1),
        };
        Plan {
            scaled: scaled.unwrap_or(Size::new(grid.width * self.tile, grid.height * self.tile)),
            columns: grid.width,
            rows: grid.height,
        }
    }

    /// The tiles across and down.
    fn grid(&self, size: Size) -> Size {
        let longer = size.width.max(size.height).next_multiple_of(self.tile);
        let stretched = with_longer_side(size, longer, |shorter| shorter);
        let tiles = |side: u32| side.div_ceil(self.tile);
        Size::new(tiles(stretched.width), tiles(stretched.height))
    }

    pub(crate) fn text(&self, plan: &Plan) -> String {
        let slots = Self::MARKER.repeat(self.rows_per_tile as usize);
        let mut text = String::new();
        if plan.tiles() > 1 {
            for row in 1..=plan.rows {
                for column in 1..=plan.columns {
                    let tile = write!(text, "{BORDER}<row_{row}_col_{column}>{slots}");
                    tile.expect("writing to memory");
                }
                text.push('\n');
            }
            text.push('\n');
        }
        text + &format!("{BORDER}{WHOLE_PICTURE}{slots}{BORDER}")
    }

    pub(crate) fn tiles(&self, picture: &Picture, plan: &Plan) -> Result<Vec<Bitmap>, Error> {
        let tile_size = Size::new(self.tile, self.tile);
        let grid_size = Size::new(plan.columns * self.tile, plan.rows * self.tile);
        let scaled = picture.resized(plan.scaled, self.filter)?;
        let stretched = scaled.resized(grid_size, self.filter);
        let mut tiles = Vec::new();
        if plan.tiles() > 1 {
            for row in 0..plan.rows {
                for column in 0..plan.columns {
                    let lines: Vec<_> = stretched.square(row, column, self.tile).collect();
                    tiles.push(Bitmap {
                        size: tile_size,
                        rgb: lines.concat(),
                    });
                }
            }
        }
        tiles.push(stretched.resized(tile_size, self.filter));
        Ok(tiles)
    }

    /// What the encoder is given for each 8-bit level, in each channel.
    pub(crate) fn normalized_levels(&self) -> [[f32; 3]; 256] {
        std::array::from_fn(|level| {
            let rescaled = (level as f64 * self.rescale) as f32;
            [0, 1, 2].map(|channel| (rescaled - self.mean[channel]) / self.std[channel])
        })
    }
}

fn scaled_size(size: Size, longest_edge: u32) -> Size {
    let scaled = with_longer_side(size, longest_edge, |shorter| shorter.next_multiple_of(2));
    match scaled.width.max(scaled.height) > MAX_SCALED_SIDE {
        true => with_longer_side(scaled, MAX_SCALED_SIDE, |shorter| shorter),
        false => scaled,
    }
}

/// Keeps the aspect ratio. The divisions are in floats and in this order, as the shorter side is
/// truncated and would otherwise be a pixel off from that of `transformers`.
fn with_longer_side(size: Size, longer: u32, round: impl Fn(u32) -> u32) -> Size {
    let ratio = f64::from(size.width) / f64::from(size.height);
    let shorter = |exact: f64| round(exact as u32).max(1);
    match size.width >= size.height {
        true => Size::new(longer, shorter(f64::from(longer) / ratio)),
        false => Size::new(shorter(f64::from(longer) * ratio), longer),
    }
}
