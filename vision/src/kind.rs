//! The image encoder as a kind of network: all that the pipeline asks of it.

use std::sync::OnceLock;

use ptero_encoder::layers::SelfAttention;
use ptero_exir::{Constant, Tensor};
use ptero_pipeline::{
    CalibrationSummary, Calls, Case, Check, Context, Emulator, Error, Kind, Measure, Method,
    Methods, Needs, Network, Plan, Quantization, Report, Rows, Samples, Sizes, Stage, Tally, Twin,
};
use ptero_quantizer::Override;
use ptero_runner_llama::{ImageEncoder, Manifest};
use ptero_runtime::schema::ProgramBuilder;
use sha2::{Digest, Sha256};

use crate::pictures::{Pictures, Set};
use crate::siglip::Siglip;

/// Enough for the passes that need only rough statistics.
const STATISTICS_TILES: usize = 3;

/// An image encoder with the pictures for its export.
pub struct Vision {
    encoder: Siglip,
    pictures: Pictures,
    /// The rows of each held-out tile, which the decoder's check needs too.
    float_rows: OnceLock<Vec<Vec<f32>>>,
    twin_rows: OnceLock<Vec<Vec<f32>>>,
}

/// A picture as the decoder gets it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Encoded {
    /// What replaces the processor's marker in a prompt.
    pub text: String,
    /// The rows of all its tiles.
    pub rows: Vec<f32>,
}

impl Vision {
    /// No tile is encoded yet.
    pub fn new(encoder: Siglip, pictures: Pictures) -> Self {
        Self {
            encoder,
            pictures,
            float_rows: OnceLock::new(),
            twin_rows: OnceLock::new(),
        }
    }

    /// The pictures for calibration, through the float encoder.
    pub fn calibration(&self) -> Result<Vec<Encoded>, Error> {
        let set = &self.pictures.calibration;
        Ok(by_picture(set, &self.encoder.encode(&set.tiles)?))
    }

    /// The held-out pictures, through the float encoder.
    pub fn held_out(&self) -> Result<Vec<Encoded>, Error> {
        Ok(by_picture(&self.pictures.held_out, self.float_rows()?))
    }

    /// The same pictures through the twin, once the pipeline has checked that.
    pub fn held_out_on_twin(&self) -> Option<Vec<Encoded>> {
        Some(by_picture(&self.pictures.held_out, self.twin_rows.get()?))
    }

    /// Bytes that change whenever [`Self::calibration`] does, for the key of the decoder's cache.
    pub fn rows_fingerprint(&self) -> Vec<u8> {
        let mut hasher = Sha256::new_with_prefix(self.fingerprint());
        // A weight that cannot be read is reported when the encoder needs it.
        for network in self.network().iter() {
            let constants = network.graph().nodes().filter_map(|it| it.1.constant());
            for values in constants.flat_map(Constant::load_real) {
                hasher.update(bytemuck::cast_slice::<f32, u8>(&values));
            }
        }
        hasher.finalize().to_vec()
    }

    /// About what the encoder adds to a file: its weights, and in 16 bits the table of positions
    /// and the tile for `selftest`.
    pub fn file_bytes(&self, plan: &Plan) -> f64 {
        /// For biases, scales and the compiled graph.
        const MARGIN: f64 = 1.15;
        let config = self.encoder.config();
        let values = config.side().pow(2) * (config.dim + 3 * config.patch.pow(2));
        MARGIN * (plan.size().program_bytes() as f64 + 2.0 * values as f64)
    }

    fn float_rows(&self) -> Result<&[Vec<f32>], Error> {
        if let Some(known) = self.float_rows.get() {
            return Ok(known);
        }
        let rows = self.encoder.encode(&self.pictures.held_out.tiles)?;
        Ok(self.float_rows.get_or_init(|| rows))
    }

    /// The inputs of a call for each of the first `count` held-out tiles.
    fn held_out_calls(&self, count: usize) -> Result<Vec<Vec<Tensor>>, Error> {
        let tiles = &self.pictures.held_out.tiles;
        self.encoder.inputs(&tiles[..count.min(tiles.len())])
    }

    /// Each row is compared by itself, as each is one token of the decoder.
    fn split(&self, tiles: &[Vec<f32>]) -> Rows {
        let rows = tiles.iter().flat_map(|it| it.chunks(self.encoder.width()));
        rows.map(<[f32]>::to_vec).collect()
    }

    fn emulate(&self, emulator: &Emulator, tiles: usize) -> Result<Rows, Error> {
        let outputs = emulator.call(&self.held_out_calls(tiles)?)?;
        Ok(self.split(&real(outputs)))
    }
}

fn by_picture(set: &Set, mut tiles: &[Vec<f32>]) -> Vec<Encoded> {
    let encoded = |(text, count): &(String, usize)| Encoded {
        text: text.clone(),
        rows: tiles.split_off(..*count).expect("rows a tile").concat(),
    };
    set.layouts.iter().map(encoded).collect()
}

fn real(calls: Vec<Vec<Tensor>>) -> Vec<Vec<f32>> {
    calls.into_iter().flatten().map(Tensor::into_real).collect()
}

impl Kind for Vision {
    fn network(&self) -> Result<Network, Error> {
        self.encoder.network()
    }

    fn methods(&self) -> Methods {
        Methods::everywhere(vec![Method::new(Siglip::METHOD, Sizes::new(), 1)])
    }

    fn measure(&self) -> Measure {
        Measure::Cosine
    }

    fn samples(&self, _: Context) -> Result<Samples, Error> {
        let set = &self.pictures.calibration;
        Ok(Samples {
            network: self.network()?,
            batches: self.encoder.inputs(&set.tiles)?,
            for_statistics: STATISTICS_TILES,
            for_gradients: 1,
            summary: CalibrationSummary::new(set.tiles.len(), set.supplied, 0),
        })
    }

    fn fingerprint(&self) -> Vec<u8> {
        let set = &self.pictures.calibration;
        let settings = (self.encoder.config(), &set.layouts);
        let mut hasher = Sha256::new_with_prefix(format!("{settings:?}"));
        set.tiles.iter().for_each(|tile| hasher.update(tile.rgb()));
        hasher.finalize().to_vec()
    }

    fn held_out_sample(&self, _: &Network) -> Result<(Sizes, Vec<Tensor>), Error> {
        Ok((Sizes::new(), self.held_out_calls(1)?.remove(0)))
    }

    fn check<'a>(
        &'a self,
        context: Context,
        twin: Option<&Twin>,
        report: &mut Report,
    ) -> Result<Check<'a>, Error> {
        let log = context.log;
        let float = self.split(log.run(Stage::Check, || self.float_rows())?);
        let mut quantized = Rows::new();
        if let Some(twin) = twin {
            let calls = self.held_out_calls(usize::MAX)?;
            let tiles = real(log.run(Stage::Check, || twin.call(Siglip::METHOD, &calls))?);
            quantized = self.split(self.twin_rows.get_or_init(|| tiles));
            report.checked.push(format!(
                "The image encoder's twin against the original, on {} held-out pictures",
                self.pictures.held_out.layouts.len()
            ));
        }
        let mut tally = Tally::new(self.measure());
        for (expected, actual) in float.iter().zip(&quantized) {
            tally.add(expected, actual, None);
        }
        let case = Case {
            method: Siglip::METHOD.into(),
            position: None,
            float,
            twin: quantized,
            labels: Vec::new(),
            calls: Box::new(HeldOutTiles(self)),
        };
        Ok(Check {
            ranges: vec![(0, tally)],
            cases: vec![case],
        })
    }

    /// Values lose little in the width of the decoder's cache. Keys in 8 bits would lose twice as
    /// much as all the weights do.
    fn overrides(&self, _: &Network, recipe: &Quantization) -> Vec<Override> {
        let [_, values] = SelfAttention::KEYS_AND_VALUES;
        vec![Override::width(
            &format!("*.{values}"),
            recipe.cache_width(),
        )]
    }

    fn trial(&self) -> Result<Option<(Network, Vec<Tensor>)>, Error> {
        let inputs = self.held_out_calls(1)?.remove(0);
        Ok(Some((self.encoder.excerpt().network()?, inputs)))
    }

    fn needs(&self, plan: &Plan) -> Needs {
        /// An estimate, for a billion weights and one patch.
        const FLOAT_SECONDS: f64 = 0.03;
        const EMULATOR_SECONDS: f64 = 2.5;
        let patches = self.encoder.config().side().pow(2) as f64;
        let seconds = |tiles: usize| FLOAT_SECONDS * patches * tiles as f64;
        let tiles = self.pictures.calibration.tiles.len();
        let emulating = plan.npu().map_or(0.0, |_| EMULATOR_SECONDS * patches);
        Needs {
            part: Some("the image encoder"),
            calibration_rows: tiles,
            seconds: vec![
                (Stage::Continue, seconds(tiles)),
                (Stage::Equalize, seconds(STATISTICS_TILES)),
                (Stage::Solve, seconds(tiles)),
                (Stage::Locate, seconds(3)),
                (Stage::Emulate, emulating),
                (
                    Stage::Check,
                    seconds(2 * self.pictures.held_out.tiles.len()),
                ),
            ],
            ..Needs::default()
        }
    }

    fn describe(&self, manifest: &mut Manifest, _: &mut ProgramBuilder) {
        let config = self.encoder.config();
        manifest.set_image_encoder(ImageEncoder::new(
            Siglip::METHOD,
            config.patch as u32,
            config.token_id,
            config.processor.clone(),
        ));
    }
}

/// The emulator encodes the first held-out tile, and all of them if that seems to fail.
struct HeldOutTiles<'a>(&'a Vision);

impl Calls for HeldOutTiles<'_> {
    fn run(&self, emulator: &Emulator) -> Result<Rows, Error> {
        self.0.emulate(emulator, 1)
    }

    fn run_all(&self, emulator: &Emulator) -> Result<Option<Rows>, Error> {
        self.0.emulate(emulator, usize::MAX).map(Some)
    }

    fn first_inputs(&self, _: &Network) -> Result<Vec<Tensor>, Error> {
        Ok(self.0.held_out_calls(1)?.remove(0))
    }
}
