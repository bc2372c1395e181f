//! Counts the bytes that a model's methods move on the NPU, without a whole export.
//!
//! `traffic MODEL SOC CONTEXT` rounds the weights to the nearest 4-bit codes, takes the ranges of
//! its values from a few tokens, compiles, and prints the report as JSON. It checks and writes nothing.

use std::error::Error;

use ptero_export_llama::{Calibration, Export, ExportOptions, Recipe, Soc};

/// The formats of `16a4w`'s smallest file, with none of its search.
const RECIPE: &str = r#"
name = "counting"

[quantize]
activations = 16
kv_cache = 8
embedding = 8
weights = ["int4"]
bits_per_weight = 4.5
head = "int4"
rotate = false
equalize = true
solver = "nearest"
calibration_tokens = 64
"#;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, soc, context] = &arguments[..] else {
        return Err("usage: traffic MODEL SOC CONTEXT".into());
    };
    let folder = tempfile::tempdir()?;
    let mut options = ExportOptions::for_npu(Soc::named(soc)?);
    options.recipe = Recipe::from_toml(RECIPE)?;
    options.contexts = vec![context.parse()?];
    options.output = Some(folder.path().join("model.pte"));
    options.cache = None;
    let export = Export::plan(model, options, &|_| {})?;
    let quantized = export.quantize(&Calibration::from_tokens(vec![(0..64).collect()]))?;
    println!("{}", export.count_traffic(&quantized)?.to_json());
    Ok(())
}
