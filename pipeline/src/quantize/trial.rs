//! Compiles a small part, roughly quantized, so that a chip or an SDK refuses before the long work.

use ptero_problem::text;
use ptero_quantizer::{Override, Solver};

use super::general_config;
use crate::error::Error;
use crate::kind::{Context, Kind, size_options};
use crate::log::Stage;
use crate::recipe::Quantization;
use crate::twin::graphs;

pub(crate) fn compile_trial(
    kind: &dyn Kind,
    context: Context,
    recipe: &Quantization,
) -> Result<(), Error> {
    let Some(npu) = &context.plan.npu else {
        return Ok(());
    };
    let Some((mut network, inputs)) = kind.trial()? else {
        return Ok(());
    };
    context.log.run(Stage::Trial, || {
        let batches = [inputs];
        if recipe.equalize {
            let equalized = ptero_quantizer::equalize(network.graph(), &batches, None, &mut ())?;
            network = network.with_graph(equalized)?;
        }
        let rules = context.plan.rules();
        let mut config = general_config(&network, recipe, kind.overrides(&network, recipe));
        config.solver = Solver::Nearest;
        // Each format meets the compiler on one weight, if the weight can take it.
        let body = network.spans().into_iter().filter(|it| it.0.kind.is_body());
        let weights = body.flat_map(|(_, nodes)| network.weights(nodes));
        for (weight, format) in weights.zip(recipe.formats()) {
            config
                .overrides
                .push(Override::weights(&weight.user.name, format));
            if ptero_quantizer::prepare(network.graph(), &*rules, &config).is_err() {
                config.overrides.pop();
            }
        }
        let mut prepared = ptero_quantizer::prepare(network.graph(), &*rules, &config)?;
        prepared.calibrate(&batches, &mut ())?;
        let quantized = network.with_graph(prepared.convert()?)?;
        let methods = graphs(&quantized.shaped_as(&context.plan.methods.npu)?);
        let doing = format!("compiling one layer for {} as a trial", npu.options.soc);
        let folder = context.folder("trial")?;
        let compiled = npu.worker.compile(&doing, &methods, npu.options, &folder);
        compiled.map(drop).map_err(|error| with_advice(error, kind))
    })
}

/// The compiler gives this code, with no cause, for attention that it has no room for.
fn with_advice(mut error: Error, kind: &dyn Kind) -> Error {
    if let Error::Npu { reason, fix, .. } = &mut error
        && reason.contains("error 1002")
        && let Some(options) = size_options(kind)
    {
        *fix = Some(text![
            "give ",
            options,
            " a smaller value, as the attention of one call may be too large for this chip"
        ]);
    }
    error
}
