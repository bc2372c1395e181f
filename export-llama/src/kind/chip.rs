//! What a decoder needs of a chip.

use ptero_checkpoint::{MixerConfig, ModelConfig};
use ptero_problem::{option, option_set, problem};

use crate::error::Error;
use crate::options::ExportOptions;

/// Refuses a chip that cannot run the model's mixers with the recipe.
pub(crate) fn check_chip(config: &ModelConfig, options: &ExportOptions) -> Result<(), Error> {
    let mut mixers = config.layers.iter().map(|layer| layer.mixer);
    let has_delta_rule = mixers.any(|it| matches!(it, MixerConfig::DeltaRule(_)));
    let is_quantized = options.recipe.quantization().is_some();
    let Some(soc) = options.soc.filter(|soc| !soc.supports_16x16()) else {
        return Ok(());
    };
    if !has_delta_rule || !is_quantized {
        return Ok(());
    }
    Err(Error::Mismatch(problem!(
        "this model's delta rule multiplies two 16-bit values, which needs a v73 NPU or later, and \
         {soc} has ", soc.arch.to_string();
        "choose a later chip, or use ", option_set("backend", "cpu"), " with no ", option("soc")
    )))
}
