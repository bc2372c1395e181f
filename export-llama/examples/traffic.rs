//! Counts the bytes that a model's methods move on the NPU, without a whole export.
//!
//! `traffic MODEL SOC CONTEXT [FORMAT]` rounds the weights to the nearest codes of `int4` or another
//! format, takes the ranges of its values from a few tokens, compiles, and prints the report as JSON.
//! It checks and writes nothing.

use std::error::Error;

use ptero_export_llama::{Calibration, Export, ExportOptions, Recipe, Soc};

/// The formats of `16a4w`'s smallest file, with none of its search.
const RECIPE: &str = r#"
name = "counting"

[quantize]
activations = 16
kv_cache = 8
embedding = 8
weights = ["FORMAT"]
bits_per_weight = 4.5
head = "int4"
rotate = false
equalize = true
solver = "nearest"
calibration_tokens = 64
"#;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let (model, soc, context, format) = match &arguments[..] {
        [model, soc, context] => (model, soc, context, "int4"),
        [model, soc, context, format] => (model, soc, context, format.as_str()),
        _ => return Err("usage: traffic MODEL SOC CONTEXT [FORMAT]".into()),
    };
    let folder = tempfile::tempdir()?;
    let mut options = ExportOptions::for_npu(Soc::named(soc)?);
    options.recipe = Recipe::from_toml(&RECIPE.replace("FORMAT", format))?;
    options.contexts = vec![context.parse()?];
    options.output = Some(folder.path().join("model.pte"));
    options.cache = None;
    let export = Export::plan(model, options, &|_| {})?;
    let quantized = export.quantize(&Calibration::from_tokens(vec![(0..64).collect()]))?;
    println!("{}", export.count_traffic(&quantized)?.to_json());
    Ok(())
}
