//! The pictures that an export is calibrated and checked on.
//!
//! One tile costs as much as a thousand tokens of a small decoder, so there are few.

use std::path::{Path, PathBuf};

use ptero_picture::{Bitmap, Picture, Processor};
use ptero_pipeline::{Effort, Error, Log};
use ptero_problem::Explain;

use crate::drawn::drawn_picture;

const CALIBRATION_TILES: f64 = 12.0;
const LEAST_TILES: usize = 6;
const HELD_OUT_PICTURES: usize = 4;
/// One of so many of the user's pictures is held out, up to half of those that are checked.
const HELD_OUT_EVERY: usize = 4;
/// The drawn pictures from this number on are never calibrated on.
const FIRST_HELD_OUT: usize = 1000;
/// One of so many pictures is cut into tiles, as the decoder must see the tokens between those. A
/// part of a picture is also emptier than the whole.
const SPLIT_EVERY: usize = 10;
const SPLIT_TILES: usize = 3;

/// The tiles of some pictures.
#[derive(Clone, Debug, Default)]
pub(crate) struct Set {
    /// What stands for each picture in a prompt, and how many of the tiles are its own.
    pub layouts: Vec<(String, usize)>,
    pub tiles: Vec<Bitmap>,
    /// How many of the tiles come from the user.
    pub supplied: usize,
}

/// The pictures for calibration, and others for the quality check.
#[derive(Clone, Debug, Default)]
pub struct Pictures {
    pub(crate) calibration: Set,
    /// The first is always a drawn one, as the file stores it for `selftest`.
    pub(crate) held_out: Set,
}

impl Pictures {
    /// Takes the user's `files`, and tops them up with drawn pictures. No picture gets more than
    /// `most_tiles`.
    pub fn gather(
        processor: &Processor,
        files: &[PathBuf],
        effort: Effort,
        most_tiles: usize,
        log: &Log,
    ) -> Result<Self, Error> {
        let limit = LEAST_TILES.max((CALIBRATION_TILES * effort.factor()) as usize);
        let own_held_out = (files.len() / HELD_OUT_EVERY).min(HELD_OUT_PICTURES / 2);
        // Neighbouring files of a folder are often alike.
        let taken = files.len().min(limit + own_held_out);
        let mut chosen = Vec::from_iter((0..taken).map(|it| &files[it * files.len() / taken]));
        let kept_back = chosen.split_off(taken - own_held_out);

        let side = processor.tile_side();
        let mut held_out = Set::default();
        for number in 0..HELD_OUT_PICTURES - own_held_out {
            let picture = drawn_picture(FIRST_HELD_OUT + number, side, side).map_err(unusable)?;
            held_out.add(processor, &picture, 1).map_err(unusable)?;
        }
        for file in kept_back {
            held_out.add_file(processor, file, 1)?;
        }

        let mut calibration = Set::default();
        let mut used = 0;
        while calibration.tiles.len() < limit {
            let number = calibration.layouts.len();
            let room = most_tiles.min(limit - calibration.tiles.len());
            let is_split = number % SPLIT_EVERY == 1 && room >= SPLIT_TILES;
            let tiles = if is_split { SPLIT_TILES } else { 1 };
            if let Some(file) = chosen.get(number) {
                calibration.add_file(processor, file, tiles)?;
                used += 1;
            } else {
                let width = if is_split { 2 * side } else { side };
                let picture = drawn_picture(number, width, side).map_err(unusable)?;
                calibration
                    .add(processor, &picture, tiles)
                    .map_err(unusable)?;
            }
        }
        if !files.is_empty() {
            let given = files.len();
            let drawn = calibration.layouts.len() - used;
            log.note(format!(
                "of the {given} pictures given, {used} are calibrated on and {own_held_out} check \
                 the result; {drawn} built-in ones are added"
            ));
        }
        Ok(Self {
            calibration,
            held_out,
        })
    }
}

fn unusable(error: ptero_picture::Error) -> Error {
    Error::Mismatch(error.problem())
}

impl Set {
    fn add(
        &mut self,
        processor: &Processor,
        picture: &Picture,
        most_tiles: usize,
    ) -> Result<(), ptero_picture::Error> {
        let plan = processor.plan(picture.size(), Some(most_tiles));
        self.tiles.extend(processor.tiles(picture, &plan)?);
        self.layouts.push((processor.text(&plan), plan.tiles()));
        Ok(())
    }

    fn add_file(
        &mut self,
        processor: &Processor,
        file: &Path,
        most_tiles: usize,
    ) -> Result<(), Error> {
        let before = self.tiles.len();
        let picture = Picture::open(file).map_err(unusable)?;
        let added = self.add(processor, &picture, most_tiles);
        added.map_err(|error| Error::Mismatch(error.problem().within(file.display())))?;
        self.supplied += self.tiles.len() - before;
        Ok(())
    }
}
