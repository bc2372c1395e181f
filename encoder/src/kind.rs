//! A text encoder as a kind of network: all that the pipeline asks of it.

use ptero_exir::Tensor;
use ptero_pipeline::mask::{self, HIDDEN_IN_CODES};
use ptero_pipeline::{
    CalibrationSummary, Check, Context, Error, Kind, Measure, Methods, Needs, Network, Plan,
    Quantization, Report, Samples, Sizes, Stage, Twin,
};
use ptero_problem::text;
use ptero_quantizer::Override;
use ptero_quantizer::decoder::FirstToken;
use ptero_runner_llama::{EncoderInput, Manifest};
use ptero_runtime::schema::ProgramBuilder;

use crate::check;
use crate::inputs::{Call, Texts};
use crate::lengths::Lengths;
use crate::model::Model;

/// The tokens that are enough for rough statistics, and for the backward pass.
const FEW_TOKENS: usize = 2048;

/// An embedding model or a reranker, with its lengths and its texts.
pub struct TextEncoder {
    /// The model.
    pub model: Model,
    /// The lengths of its methods.
    pub lengths: Lengths,
    /// What it is calibrated and checked on.
    pub texts: Texts,
    /// About how many tokens of them it is calibrated on.
    pub calibration_tokens: usize,
}

fn count(samples: &[EncoderInput]) -> usize {
    samples.iter().map(|it| it.ids.len()).sum()
}

impl Kind for TextEncoder {
    fn network(&self) -> Result<Network, Error> {
        self.model.body.network(1)
    }

    fn methods(&self) -> Methods {
        self.lengths.methods(&*self.model.body)
    }

    fn measure(&self) -> Measure {
        Measure::Cosine
    }

    fn samples(&self, context: Context) -> Result<Samples, Error> {
        let tokens = self.calibration_tokens;
        let len = self.lengths.for_samples();
        // The built-in texts always get a share, as they bring the rare lengths and scripts.
        let mut samples = self
            .model
            .whole(&self.texts.supplied, tokens * 3 / 4, len)?;
        let supplied = count(&samples);
        if supplied > 0 {
            context.log.note(text!["calibration uses {supplied} tokens of the given texts, and built-in text up to {tokens}"]);
        }
        let rest = tokens.saturating_sub(supplied).max(tokens.div_ceil(4));
        samples.extend(self.model.varied(&self.texts.builtin, rest, len)?);

        let network = self.model.body.network(len)?;
        let calls = Call::packed(&samples, len, self.model.config.causal);
        // Packing sorts them by length, and the first few should have long and short texts.
        let from_both_ends = |at: usize| match at % 2 {
            0 => &calls[calls.len() - 1 - at / 2],
            _ => &calls[at / 2],
        };
        let batches =
            (0..calls.len()).map(|at| from_both_ends(at).inputs(&network, HIDDEN_IN_CODES));
        Ok(Samples {
            batches: batches.collect::<Result<_, _>>()?,
            network,
            for_statistics: FEW_TOKENS.div_ceil(len),
            for_gradients: FEW_TOKENS.div_ceil(len),
            summary: CalibrationSummary::new(count(&samples), supplied, 0),
        })
    }

    fn fingerprint(&self) -> Vec<u8> {
        let language = &self.model.language;
        let inputs = (&self.model.config, &language.settings, &self.texts);
        let mut bytes = serde_json::to_vec(&inputs).expect("plain data");
        bytes.extend(&language.file);
        bytes
    }

    fn held_out_sample(&self, float: &Network) -> Result<(Sizes, Vec<Tensor>), Error> {
        const TOKENS: usize = 128;
        let len = TOKENS.min(self.lengths.longest());
        let texts = vec![self.model.sample(&self.texts.held_out, 0, len, len)?];
        let call = Call {
            texts,
            len,
            causal: self.model.config.causal,
        };
        Ok((
            self.model.body.sizes(len),
            call.inputs(float, HIDDEN_IN_CODES)?,
        ))
    }

    fn check<'a>(
        &'a self,
        context: Context,
        twin: Option<&Twin>,
        report: &mut Report,
    ) -> Result<Check<'a>, Error> {
        context
            .log
            .run(Stage::Check, || check::check(self, context, twin, report))
    }

    fn overrides(&self, network: &Network, recipe: &Quantization) -> Vec<Override> {
        let mut overrides = mask::overrides(network);
        overrides.extend(self.model.body.overrides(recipe.cache_width()));
        overrides
    }

    fn first_token(&self, network: &Network) -> Option<FirstToken> {
        self.model.body.first_token(network)
    }

    fn needs(&self, _: &Plan) -> Needs {
        Needs {
            calibration_rows: self.calibration_tokens,
            gradient_rows: FEW_TOKENS,
            file_bytes: self.model.other_bytes() as f64,
            ..Needs::default()
        }
    }

    fn size_options(&self) -> &'static [&'static str] {
        &["context"]
    }

    fn describe(&self, manifest: &mut Manifest, program: &mut ProgramBuilder) {
        self.model.store(manifest, program);
    }
}
