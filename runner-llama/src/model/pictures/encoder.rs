//! The image encoder's method, which takes a tile to its rows.

use ptero_picture::{Bitmap, Processor};
use ptero_runtime::{Backend, Method, MethodMeta, OwnedTensor, Program};

use crate::module::convert;
use crate::{Decoder, Error, ImageEncoder};

#[derive(Debug)]
pub(in crate::model) struct Encoder {
    stated: ImageEncoder,
    method: Method,
}

impl Encoder {
    /// Holds the method against the manifest and the decoder, and loads it.
    pub fn load(
        program: &Program,
        stated: &ImageEncoder,
        decoder: &Decoder,
        backends: &[&dyn Backend],
        options: &ptero_runtime::LoadOptions,
    ) -> Result<Self, Error> {
        let misfit = |problem: String| Error::Contract {
            method: stated.method.clone(),
            problem,
        };
        let processor = &stated.processor;
        processor.check().map_err(|it| misfit(it.to_string()))?;
        if !(1..=processor.tile_side()).contains(&stated.patch) {
            return Err(misfit("its patches do not fit its tiles".into()));
        }
        let patch = stated.patch as usize;
        let patches = (processor.tile_side() as usize / patch).pow(2);
        let takes = [1, patches, patch * patch * 3];
        let width = decoder.picture_row_len().unwrap_or(0);
        let gives = [1, processor.rows_per_tile(), width];
        let meta = MethodMeta::new(program, &stated.method)?;
        let fits = matches!(
            (&meta.inputs[..], &meta.outputs[..]),
            ([input], [output]) if input.shape[..] == takes && output.shape[..] == gives
        );
        if !fits {
            return Err(misfit(format!("it must take {takes:?} and give {gives:?}")));
        }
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
        let method = &mut self.method;
        let declared = &method.meta().inputs[0];
        let patches = self.stated.processor.patches(tile, self.stated.patch);
        let patches = OwnedTensor::new(&declared.shape[..], &patches)?;
        let scalar_type = method.input_type(0).unwrap_or(declared.scalar_type);
        let input = convert::input(&patches, scalar_type, method.input_quantization(0));
        let input = input.map_err(|why| Error::Contract {
            method: self.stated.method.clone(),
            problem: format!("its input {why}"),
        })?;
        let output = method.run(&[input])?.swap_remove(0);
        let rows = convert::output(output, method.output_quantization(0))?;
        Ok(rows.as_slice()?.to_vec())
    }
}
