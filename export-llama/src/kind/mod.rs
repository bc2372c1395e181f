//! The decoder as a kind of network: all that the pipeline asks of it.

mod chip;
mod head;
mod metadata;
mod needs;
mod speed;

use ptero_exir::{Constant, Tensor, WeightFormat};
use ptero_pipeline::{
    Check, Context, Error, Kind, Measure, Method, Methods, Needs, Network, Plan, Quantization,
    Report, Samples, Sizes, Stage, Tailored, Tally, Traffic, Twin,
};
use ptero_quantizer::decoder::FirstToken;
use ptero_quantizer::{Monitor, Override, Width};
use ptero_runner_llama::{Manifest, Probe, Role};
use ptero_runtime::schema::ProgramBuilder;
use ptero_vision::Vision;

use crate::calibration::{self, Calibration};
use crate::check::{self, held_out};
use crate::decoder::{self, Shape, names};
use crate::float::{Batch, HIDDEN_IN_CODES};
use crate::lengths::Lengths;
use crate::model::Model;
use crate::options::ExportOptions;
pub(crate) use chip::check_chip;

pub(crate) struct LanguageModel<'a> {
    pub model: &'a Model,
    pub options: &'a ExportOptions,
    /// Only the stage that quantizes has it.
    pub calibration: Option<&'a Calibration>,
    /// The image encoder that shares the file, with its plan.
    pub vision: Option<(&'a Vision, &'a Plan)>,
    /// The part of the user's calibration text that was held out.
    pub supplied: &'a [Vec<u32>],
}

pub(crate) fn methods(lengths: Lengths, options: &ExportOptions) -> Methods {
    Methods {
        npu: lengths.methods(),
        twin: lengths.for_twin(options).methods(),
        checked: lengths.for_cpu().methods(),
    }
}

impl LanguageModel<'_> {
    /// The runners' contract has 16-bit logits and masks.
    fn widths(&self, network: &Network) -> Vec<Override> {
        let mut overrides = vec![Override::width(names::HEAD_VALUES, Width::U16)];
        overrides.extend(ptero_pipeline::mask::overrides(network));
        if network.input(Role::PictureRows).is_some() {
            let format = WeightFormat::PerChannel { bits: 8 };
            overrides.push(Override::weights(names::PICTURE_BASIS, format));
        }
        overrides.extend(self.model.checkpoint.overrides());
        overrides
    }
}

impl Kind for LanguageModel<'_> {
    fn network(&self) -> Result<Network, Error> {
        self.model.network(1)
    }

    fn methods(&self) -> Methods {
        methods(self.model.lengths, self.options)
    }

    fn measure(&self) -> Measure {
        Measure::Kl
    }

    fn samples(&self, context: Context) -> Result<Samples, Error> {
        let calibration = self
            .calibration
            .expect("an export quantizes with a calibration");
        let mut samples = calibration.samples(self.model, context)?;
        if let Some((vision, _)) = self.vision {
            calibration::pictures::mix_in(self.model, vision, context, &mut samples)?;
        }
        Ok(samples)
    }

    fn fingerprint(&self) -> Vec<u8> {
        let Model {
            language, lengths, ..
        } = self.model;
        let inputs = (
            self.calibration,
            language.bos_id,
            &language.stop_ids,
            lengths.context,
        );
        let mut bytes = serde_json::to_vec(&inputs).expect("plain data");
        bytes.extend(self.vision.iter().flat_map(|it| it.0.rows_fingerprint()));
        bytes
    }

    fn held_out_sample(&self, float: &Network) -> Result<(Sizes, Vec<Tensor>), Error> {
        const TOKENS: usize = 128;
        let length = TOKENS.min(self.model.lengths.context);
        let batch = held_out::batches(&self.model.language, length, 1)?.remove(0);
        let sizes = Shape::whole(batch.len()).sizes();
        let inputs = batch.inputs(&float.resized("sample", &sizes)?, HIDDEN_IN_CODES)?;
        Ok((sizes, inputs))
    }

    fn check<'a>(
        &'a self,
        context: Context,
        twin: Option<&Twin>,
        report: &mut Report,
    ) -> Result<Check<'a>, Error> {
        let lengths = self.model.lengths;
        report.dialect = self.model.language.dialect();
        report.mode = self.options.mode;
        report.context = lengths.context;
        report.contexts = lengths.contexts();
        report.prefill = match context.plan.npu() {
            Some(_) => lengths.prefill,
            None => lengths.for_twin(self.options).prefill,
        };
        let log = context.log;
        let mut check = match twin {
            Some(twin) => check::with_twin(self.model, context, twin, self.supplied, report)?,
            None => log.run(Stage::Check, || check::without_twin(self.model, context))?,
        };
        if !report.kl_by_text.contains_key(check::SUPPLIED) {
            let gap = "Your own prompts: the check uses a built-in mix of text";
            report.not_checked.push(gap.into());
        }
        if let Some((vision, _)) = self.vision {
            let add =
                || check::pictures::add(self.model, vision, context, twin, &mut check, report);
            log.run(Stage::Samples, add)?;
        }
        Ok(check)
    }

    fn quick_check(&self, context: Context, twin: &Twin) -> Result<Tally, Error> {
        let compare = || check::first_range(self.model, context, twin);
        context.log.run(Stage::Check, compare)
    }

    fn overrides(&self, network: &Network, recipe: &Quantization) -> Vec<Override> {
        let mut overrides = self.widths(network);
        overrides.push(Override::weights(names::HEAD, recipe.head_format()));
        overrides
    }

    fn tailor(
        &self,
        context: Context,
        network: Network,
        recipe: &Quantization,
        monitor: &mut dyn Monitor,
    ) -> Result<Tailored, Error> {
        let Some(cuts) = head::cuts(recipe, &self.model.checkpoint.config) else {
            let overrides = self.overrides(&network, recipe);
            return Ok(Tailored::new(network, overrides));
        };
        let mut tailored = head::split(context, &network, &cuts, recipe, monitor)?;
        tailored.overrides.extend(self.widths(&network));
        Ok(tailored)
    }

    fn first_token(&self, network: &Network) -> Option<FirstToken> {
        Some(FirstToken {
            positions: network.input(Role::Positions)?,
            context: self.model.positions().rows(),
        })
    }

    fn trial(&self) -> Result<Option<(Network, Vec<Tensor>)>, Error> {
        const VOCABULARY: usize = 64;
        let table = |width| {
            let values = (0..VOCABULARY * width).map(|index| (index as f32).sin());
            let table = Tensor::from_f32([VOCABULARY, width], values.collect());
            Constant::new(table.expect("a value for each element"))
        };
        let excerpt = self.model.checkpoint.excerpt(table);
        let batch = Batch::of(&[0, 1, 2, 3]);
        let float = decoder::build(&excerpt, self.model.positions(), Shape::whole(batch.len()))?;
        let inputs = batch.inputs(&float.network, HIDDEN_IN_CODES)?;
        Ok(Some((float.network, inputs)))
    }

    fn needs(&self, plan: &Plan) -> Needs {
        let mut needs = needs::of(self.model, plan, self.options.effort);
        needs.file_bytes += self.vision.map_or(0.0, |(it, plan)| it.file_bytes(plan));
        needs
    }

    fn size_options(&self) -> &'static [&'static str] {
        &["prefill", "context"]
    }

    fn add_metadata(&self, method: &Network, program: &mut ProgramBuilder) {
        metadata::add_contract(self.model, method, program);
    }

    fn describe(&self, manifest: &mut Manifest, program: &mut ProgramBuilder) {
        metadata::describe(self.model, manifest, program);
    }

    fn probe(&self, twin: &Twin, methods: &[Method], limit: f64) -> Result<Option<Probe>, Error> {
        let Model {
            language, lengths, ..
        } = self.model;
        let text = held_out::whole_contexts(language, lengths.context)?.remove(0);
        let calls = Vec::from_iter(methods.iter().map(|method| {
            let shape = Shape::of(&method.sizes);
            (&method.name[..], shape.tokens, shape.context())
        }));
        Ok(Some(Probe::record(
            &mut check::load(twin)?,
            &text,
            &calls,
            limit,
        )?))
    }

    fn estimate_speed(&self, context: Context, traffic: &[Traffic], report: &mut Report) {
        let estimate = |soc| speed::from_traffic(traffic, soc, self.model.lengths);
        report.estimated_speed = context.plan.npu().map(estimate);
    }
}
