//! From the checkpoint to one quantized graph, whose encodings every method shares.

use std::path::{Path, PathBuf};

use ptero_exir::{Constant, Graph, Tensor, passes, store};
use ptero_quantizer::{GenericRules, Monitor, Override, Rules};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::journal::{Journal, Stage};
use super::{Export, cache};
use crate::calibration::{Continuations, continue_texts};
use crate::decoder::{self, Shape, names};
use crate::recipe::Quantize;
use crate::scratch::Scratch;
use crate::window::{HIDDEN_IN_CODES, Window};
use crate::{Calibration, CalibrationSummary, Error};

/// Part of every cache key. Raise it with any change to what the quantizer gives.
const REVISION: u32 = 2;

/// A model that is ready to be judged and compiled.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// The decoder, in the shape that was calibrated. With fp16 it is the float graph.
    pub graph: Graph,
    pub(super) summary: Summary,
    pub(super) cached: bool,
}

/// What quantizing found out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub calibration: CalibrationSummary,
    /// The relative error that the embedding, each layer and the head add by themselves.
    pub errors: Vec<Option<f64>>,
}

impl Export<'_> {
    /// The user's calibration text and the built-in one, as tokens.
    pub fn calibration(&self) -> Result<Calibration, Error> {
        let Some(recipe) = self.recipe.quantize() else {
            return Ok(Calibration::from_tokens(Vec::new()));
        };
        Calibration::gather(
            &self.language,
            &self.options.calibration,
            self.calibration_tokens(recipe),
            |text| self.journal.note(text),
            |text| self.journal.warn(text),
        )
    }

    /// Quantizes the model, or takes the result of an earlier export from the cache.
    pub fn quantize(&self, calibration: &Calibration) -> Result<Quantized, Error> {
        let Some(recipe) = self.recipe.quantize() else {
            return Ok(Quantized {
                graph: self.float_graph(1)?,
                summary: Summary::default(),
                cached: false,
            });
        };
        calibration.check(self.checkpoint.config.vocab_size)?;
        let entry = self.cache.join(self.cache_key(calibration));
        // The passes leave no dumps unless they run.
        let may_reuse = self.options.dump_ir.is_none();
        if let Some(found) = may_reuse.then(|| cache::find(&entry)).flatten() {
            self.journal.note(format!(
                "the quantized weights come from the cache at {}",
                entry.display()
            ));
            return Ok(Quantized {
                cached: true,
                ..found
            });
        }
        cache::prune(&self.cache);
        self.check_cache_room()?;
        if let Some(npu) = &self.npu {
            self.journal.run(Stage::Trial, || self.trial(npu, recipe))?;
        }
        let aside = Scratch::inside(&self.cache, self.journal.listener)?;
        let quantized = self.run_quantizer(recipe, calibration, aside.path())?;
        cache::keep(&quantized, aside.path(), &entry)
    }

    /// Large models get fewer tokens than a built-in recipe names, and a recipe file's own number
    /// is taken at its word.
    pub(super) fn calibration_tokens(&self, recipe: &Quantize) -> usize {
        let (asked, built_in) = (
            recipe.calibration_tokens,
            crate::Recipe::named(self.recipe.name()),
        );
        match built_in
            .ok()
            .and_then(|it| Some(it.quantize()?.calibration_tokens))
        {
            Some(usual) if usual == asked => self.size.affordable(1.3e13, 6144, asked).min(asked),
            _ => asked,
        }
    }

    pub(super) fn rules(&self) -> Box<dyn Rules> {
        match self.options.soc {
            Some(soc) => Box::new(ptero_backend_qnn::export::rules(soc)),
            None => Box::new(GenericRules),
        }
    }

    pub(super) fn float_graph(&self, tokens: usize) -> Result<Graph, Error> {
        let graph = decoder::build(
            &self.checkpoint,
            self.lengths.context,
            Shape::window(tokens),
        )?;
        self.dump("float", &graph)?;
        Ok(graph)
    }

    fn cache_key(&self, calibration: &Calibration) -> String {
        let chip = self
            .options
            .soc
            .map(|soc| (soc.supports_lpbq(), soc.supports_16x16()));
        let inputs = (
            (
                env!("CARGO_PKG_VERSION"),
                REVISION,
                &self.checkpoint.fingerprint,
            ),
            (
                self.recipe.quantize(),
                chip,
                self.lengths.context,
                self.options.seed,
            ),
            (calibration, self.language.bos_id, &self.language.stop_ids),
        );
        let json = serde_json::to_vec(&inputs).expect("plain data");
        format!("{:.32x}", Sha256::digest(json))
    }

    fn run_quantizer(
        &self,
        recipe: &Quantize,
        calibration: &Calibration,
        folder: &Path,
    ) -> Result<Quantized, Error> {
        let (journal, rules) = (&self.journal, self.rules());
        let generated = journal.run(Stage::Continue, || self.continuations(recipe, calibration))?;
        let (windows, summary) =
            calibration.windows(&generated, self.lengths.context, self.language.bos_id);
        let mut graph = self.float_graph(windows[0].len())?;
        let batches = windows
            .iter()
            .map(|window| window.inputs(&graph, HIDDEN_IN_CODES));
        let batches = batches.collect::<Result<Vec<_>, _>>()?;
        let few = self.statistics_batches(&windows, &batches);

        journal.run(Stage::Equalize, || {
            for (name, pass) in passes::SIMPLIFY
                .iter()
                .filter(|(name, _)| *name != "remove_no_ops")
            {
                graph = pass(&graph)?;
                self.dump(name, &graph)?;
            }
            if recipe.rotate {
                graph = ptero_quantizer::rotate(&graph, self.options.seed)?;
                self.dump("rotate", &graph)?;
            }
            if recipe.equalize {
                graph = ptero_quantizer::equalize(&graph, &few, &mut &self.journal)?;
                self.dump("equalize", &graph)?;
            }
            Ok(())
        })?;

        let mut config = recipe.config();
        if config.weights.len() > 1 {
            let choices = journal.run(Stage::Sensitivity, || {
                let (bits, monitor) = (recipe.bits_per_weight, &mut &self.journal);
                Ok(ptero_quantizer::choose_formats(
                    &graph, &*rules, &config, bits, &few, monitor,
                )?)
            })?;
            config.overrides.extend(choices.iter().map(Override::from));
        }

        let quantized = journal.run(Stage::Solve, || {
            let mut prepared = ptero_quantizer::prepare(&graph, &*rules, &config)?;
            let folder = folder.to_owned();
            prepared.calibrate(&batches, &mut Spill { journal, folder })?;
            Ok(prepared.convert()?)
        })?;
        self.dump("quantize", &quantized)?;

        let errors = journal.run(Stage::Locate, || self.errors_by_layer(&graph, &quantized))?;
        Ok(Quantized {
            graph: quantized,
            summary: Summary {
                calibration: summary,
                errors,
            },
            cached: false,
        })
    }

    /// The model's own text, as much as its size and the recipe allow.
    fn continuations(
        &self,
        recipe: &Quantize,
        calibration: &Calibration,
    ) -> Result<Continuations, Error> {
        const CACHE_BYTES: f64 = 3e8;
        let tokens =
            (self.calibration_tokens(recipe) / 8).min(self.size.cached_tokens_in(CACHE_BYTES));
        let steps = self.size.affordable(5e9, 8, 16).min(tokens / 48);
        let beginnings = calibration.beginnings(tokens, steps);
        if beginnings.is_empty() || steps == 0 {
            return Ok(Continuations::default());
        }
        let graph = decoder::build(&self.checkpoint, tokens, Shape::window(1))?;
        let (stop_ids, seed) = (&self.language.stop_ids, self.options.seed);
        Ok(continue_texts(
            &graph,
            beginnings,
            steps,
            stop_ids,
            seed,
            |done| self.journal.progress(done),
        )?)
    }

    /// About a thousand tokens for the passes that need only rough statistics, from windows that
    /// lie at different positions.
    fn statistics_batches(&self, windows: &[Window], batches: &[Vec<Tensor>]) -> Vec<Vec<Tensor>> {
        const TOKENS: usize = 1024;
        let count = TOKENS.div_ceil(windows[0].len()).min(windows.len());
        let mut order: Vec<usize> = (0..windows.len()).collect();
        order.sort_by_key(|&index| windows[index].first_position);
        let spread = (0..count).map(|step| step * (order.len() - 1) / (count - 1).max(1));
        spread.map(|rank| batches[order[rank]].clone()).collect()
    }

    fn errors_by_layer(&self, float: &Graph, quantized: &Graph) -> Result<Vec<Option<f64>>, Error> {
        let window = self.held_out_windows(128, 128)?.remove(0);
        let [float, quantized] =
            [float, quantized].map(|it| decoder::reshape(it, "probe", Shape::window(window.len())));
        let (float, quantized) = (float?, quantized?);
        let ends_of_layers = names::residuals(self.checkpoint.config.layers)
            .into_iter()
            .step_by(2);
        let probes: Vec<String> = ends_of_layers.chain([names::HEAD.into()]).collect();
        let inputs = window.inputs(&float, HIDDEN_IN_CODES)?;
        let errors = ptero_quantizer::error_by_part(&float, &quantized, &inputs, &probes)?;
        Ok(errors
            .into_iter()
            .map(|error| error.filter(|it| it.is_finite()))
            .collect())
    }
}

/// Sends each solved weight to disk, so that the model is never in memory.
struct Spill<'a, 'b> {
    journal: &'a Journal<'b>,
    folder: PathBuf,
}

impl Monitor for Spill<'_, '_> {
    fn progress(&mut self, done: f64) {
        self.journal.progress(done);
    }

    fn keep(&mut self, name: &str, weight: Tensor) -> Result<Constant, ptero_exir::Error> {
        store::write_tensor(&self.folder.join(format!("{name}.tensor")), &weight)
    }
}
