//! The image encoder's method, which takes a tile to its rows.

use ptero_picture::{Bitmap, Processor};
use ptero_runtime::{Backend, Method, OwnedTensor, Program};

use crate::module::convert;
use crate::{Error, ImageEncoder};

#[derive(Debug)]
pub(in crate::model) struct Encoder {
    stated: ImageEncoder,
    method: Method,
}

impl Encoder {
    /// Holds the method against its description, and loads it.
    pub fn load(
        program: &Program,
        stated: &ImageEncoder,
        row_len: usize,
        backends: &[&dyn Backend],
        options: &ptero_runtime::LoadOptions,
    ) -> Result<Self, Error> {
        stated.check(program, row_len)?;
        Ok(Self {
            method: Method::load_with(program, &stated.method, backends, options)?,
            stated: stated.clone(),
        })
    }

    pub fn processor(&self) -> &Processor {
        &self.stated.processor
    }

    pub fn token_id(&self) -> u32 {
        self.stated.token_id
    }

    /// The tile's rows, one after another.
    pub fn run(&mut self, tile: &Bitmap) -> Result<Vec<f32>, Error> {
        let values = match ImageEncoder::takes_planes(self.method.meta()) {
            true => self.processor().planes(tile),
            false => self.processor().patches(tile, self.stated.patch),
        };
        let input = OwnedTensor::new(&self.method.meta().inputs[0].shape[..], &values)?;
        convert::run_to_floats(&mut self.method, &input)
    }
}
