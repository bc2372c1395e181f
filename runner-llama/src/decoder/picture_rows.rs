//! The rows that an image encoder gives in place of tokens' embeddings.
//!
//! Each row gets an id of its own, far above any vocabulary, and is fed like a token. So all that
//! compares, caches or rewinds tokens tells two pictures apart without knowing of them.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::f16;
use ptero_runtime::{Quantization, ScalarType};

use super::contract::Contract;
use super::{Decoder, TokenTable};
use crate::{Error, ImageEncoder};

const FIRST_ID: u32 = 1 << 31;

/// Whether `id` stands for a picture's row, and not for a token.
pub(crate) fn is_picture_row(id: u32) -> bool {
    id >= FIRST_ID
}

#[derive(Debug)]
pub(super) struct PictureRows {
    /// The values in a row, or 0 if the model takes no pictures.
    width: usize,
    token_id: u32,
    /// Whether the decoder takes the embeddings of its tokens as rows too, and where they come from.
    needs_table: bool,
    table: Option<TokenTable>,
    next_id: u32,
    /// Runs of rows, by the id of the first.
    runs: BTreeMap<u32, Vec<f32>>,
}

impl PictureRows {
    pub fn new(contract: &Contract, encoder: Option<&ImageEncoder>) -> Result<Self, Error> {
        let width = contract.picture_row_len();
        let knows_token = encoder.is_none_or(|it| (it.token_id as usize) < contract.vocab);
        let mut signatures = contract.signatures();
        if let Some(misfit) = signatures.find(|it| it.picture_row_len() != width || !knows_token) {
            return Err(Error::Contract {
                method: misfit.name.clone(),
                problem: "it does not take the rows of the file's image encoder".into(),
            });
        }
        Ok(Self {
            width,
            token_id: encoder.map_or(0, |it| it.token_id),
            needs_table: contract.needs_token_table(),
            table: None,
            next_id: FIRST_ID,
            runs: BTreeMap::new(),
        })
    }

    /// Whether `id` was given to a row.
    pub fn knows(&self, id: u32) -> bool {
        (FIRST_ID..self.next_id).contains(&id)
    }

    /// The token that the model is given for `id`.
    pub fn token(&self, id: u32) -> u32 {
        if is_picture_row(id) {
            self.token_id
        } else {
            id
        }
    }

    fn row(&self, id: u32) -> Option<&[f32]> {
        let (first, values) = self.runs.range(..=id).next_back()?;
        values.chunks_exact(self.width).nth((id - first) as usize)
    }

    /// Fills a method's input for `tokens`, with real zeros for padding, and for text if the
    /// method also takes the ids.
    pub fn write(
        &mut self,
        bytes: &mut [u8],
        scalar: ScalarType,
        encoding: Option<Quantization>,
        tokens: &[u32],
    ) -> Result<(), Error> {
        let code = |it: Quantization, real: f32| {
            (real * (1.0 / it.scale)).round_ties_even() + it.zero_point as f32
        };
        match (scalar, encoding) {
            (ScalarType::F32, _) => self.fill(cast_slice_mut(bytes), tokens, |real| real),
            (ScalarType::F16, _) => self.fill(cast_slice_mut(bytes), tokens, f16::from_f32),
            (ScalarType::U16, Some(it)) => {
                self.fill(cast_slice_mut(bytes), tokens, |real| code(it, real) as u16)
            }
            (ScalarType::U8, Some(it)) => self.fill(bytes, tokens, |real| code(it, real) as u8),
            _ => Err(Error::Setting(
                "no delegate says what the codes of the pictures' rows stand for".into(),
            )),
        }
    }

    fn fill<T: Copy>(
        &mut self,
        cells: &mut [T],
        tokens: &[u32],
        convert: impl Fn(f32) -> T,
    ) -> Result<(), Error> {
        cells.fill(convert(0.0));
        if self.needs_table && !tokens.iter().all(|&id| is_picture_row(id)) {
            let ids: Vec<_> = tokens.iter().map(|&id| self.token(id)).collect();
            let no_table = "the decoder takes embeddings and no ids; load it as a `Model`";
            let table = self
                .table
                .as_mut()
                .ok_or_else(|| Error::Setting(no_table.into()))?;
            for (cell, real) in cells.iter_mut().zip(table.rows(&ids)?) {
                *cell = convert(real);
            }
        }
        let rows = cells.chunks_exact_mut(self.width).zip(tokens);
        for (cells, &id) in rows.filter(|&(_, &id)| is_picture_row(id)) {
            let forgotten = || Error::Setting(format!("the picture's row {id} is no longer held"));
            for (cell, &real) in cells.iter_mut().zip(self.row(id).ok_or_else(forgotten)?) {
                *cell = convert(real);
            }
        }
        Ok(())
    }
}

impl Decoder {
    /// The values in one row of a picture, if the model takes pictures.
    pub fn picture_row_len(&self) -> Option<usize> {
        Some(self.pictures.width).filter(|&width| width > 0)
    }

    /// Keeps rows that the image encoder gave, and returns an id for each. Feed those in place of
    /// the prompt's [image tokens](ImageEncoder::token_id).
    pub fn add_picture_rows(&mut self, values: &[f32]) -> Result<Range<u32>, Error> {
        let width = self.picture_row_len().ok_or(Error::NoImageEncoder)?;
        if values.is_empty() || !values.len().is_multiple_of(width) {
            let problem = format!("{} values are no rows of {width}", values.len());
            return Err(Error::Setting(problem));
        }
        let ids = self.reserve_picture_ids(values.len() / width)?;
        self.set_picture_rows(ids.start, values.to_vec());
        Ok(ids)
    }

    /// Frees the rows that were added with these ids. A cache that holds them stays valid.
    pub fn forget_picture_rows(&mut self, ids: Range<u32>) {
        self.pictures.runs.retain(|first, _| !ids.contains(first));
    }

    pub(crate) fn set_token_table(&mut self, table: TokenTable) {
        self.pictures.table = Some(table);
    }

    /// Ids for rows that need not be computed until they are fed.
    pub(crate) fn reserve_picture_ids(&mut self, count: usize) -> Result<Range<u32>, Error> {
        if count > self.free_picture_ids() {
            let problem = "the decoder has no ids left for pictures; load it again";
            return Err(Error::Setting(problem.into()));
        }
        let first = self.pictures.next_id;
        self.pictures.next_id += count as u32;
        Ok(first..self.pictures.next_id)
    }

    pub(crate) fn free_picture_ids(&self) -> usize {
        (u32::MAX - self.pictures.next_id) as usize
    }

    /// Forgets every token and picture, so that their ids can be given out again.
    pub(crate) fn reset_picture_ids(&mut self) {
        self.reset();
        self.pictures.runs.clear();
        self.pictures.next_id = FIRST_ID;
    }

    pub(crate) fn set_picture_rows(&mut self, first_id: u32, values: Vec<f32>) {
        self.pictures.runs.insert(first_id, values);
    }

    pub(crate) fn has_picture_row(&self, id: u32) -> bool {
        self.pictures.row(id).is_some()
    }

    /// The number of tokens that will not run again, whatever is fed after them.
    pub(crate) fn settled_len(&self) -> usize {
        match self.short_rope {
            Some(_) => 0,
            None => self.state.len(),
        }
    }
}
