//! Compiles one roughly quantized layer, so that a chip or an SDK refuses before the long work.

use std::path::Path;

use ptero_exir::{Constant, Tensor};
use ptero_problem::{option, text};
use ptero_quantizer::{Override, Solver};

use super::npu::Npu;
use super::{Model, Target, program};
use crate::Error;
use crate::decoder::{self, Shape, names};
use crate::recipe::Quantize;
use crate::window::{HIDDEN_IN_CODES, Window};

const VOCABULARY: usize = 64;

pub(super) fn compile(
    model: &Model,
    target: &Target,
    npu: &Npu,
    recipe: &Quantize,
    folder: &Path,
) -> Result<(), Error> {
    let mut model = model.checkpoint.clone();
    model.layers.truncate(1);
    model.config.layers.truncate(1);
    model.config.vocab_size = VOCABULARY;
    let table = (0..VOCABULARY * model.config.dim).map(|index| (index as f32).sin());
    model.embedding = Constant::new(Tensor::from_f32(
        [VOCABULARY, model.config.dim],
        table.collect(),
    )?);
    model.head = model.embedding.clone();

    let window = Window::of(&[0, 1, 2, 3]);
    let mut graph = decoder::build(&model, target.lengths.context, Shape::window(window.len()))?;
    let batches = [window.inputs(&graph, HIDDEN_IN_CODES)?];
    if recipe.equalize {
        graph = ptero_quantizer::equalize(&graph, &batches, None, &mut ())?;
    }
    let (rules, mut config) = (target.rules(), recipe.general_config());
    config.solver = Solver::Nearest;
    // Each format meets the compiler on one projection, if the projection can take it.
    for (name, format) in names::PROJECTIONS.iter().zip(recipe.formats()) {
        config
            .overrides
            .push(Override::weights(&format!("layers.0.{name}"), format));
        if ptero_quantizer::prepare(&graph, &*rules, &config).is_err() {
            config.overrides.pop();
        }
    }
    let mut prepared = ptero_quantizer::prepare(&graph, &*rules, &config)?;
    prepared.calibrate(&batches, &mut ())?;
    let methods = program::methods(&prepared.convert()?, target.lengths)?;
    let doing = format!("compiling one layer for {} as a trial", npu.options.soc);
    let compiled = npu.worker.compile(&doing, &methods, npu.options, folder);
    compiled.map(drop).map_err(with_advice_on_size)
}

/// The compiler gives this code, with no cause, for attention that it has no room for.
fn with_advice_on_size(mut error: Error) -> Error {
    if let Error::Npu { reason, fix, .. } = &mut error
        && reason.contains("error 1002")
    {
        *fix = Some(text![
            "give ",
            option("prefill"),
            " or ",
            option("context"),
            " a smaller value, as the attention of one call may be too large for this chip"
        ]);
    }
    error
}
