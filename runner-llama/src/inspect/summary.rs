//! An inspection as text for people.

use std::fmt::{self, Display, Formatter};

use serde_json::json;

use super::{Inspection, LanguageModelInfo, MethodInfo};
use crate::{EncoderConfig, EncoderTask, Manifest};

/// A number of bytes, rounded to a readable unit.
pub(crate) struct Size(pub u64);

impl Display for Size {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes @ ..1_000 => write!(f, "{bytes} B"),
            bytes @ ..1_000_000 => write!(f, "{:.1} kB", bytes as f64 / 1e3),
            bytes @ ..1_000_000_000 => write!(f, "{:.1} MB", bytes as f64 / 1e6),
            bytes => write!(f, "{:.2} GB", bytes as f64 / 1e9),
        }
    }
}

fn exact(bytes: u64) -> String {
    format!("{bytes} bytes ({})", Size(bytes))
}

/// The values come from the file, so they must not be able to drive the terminal.
fn row(f: &mut Formatter<'_>, label: &str, value: impl Display) -> fmt::Result {
    let value = value.to_string().replace(char::is_control, "\u{FFFD}");
    writeln!(f, "{label:<13}{value}")
}

fn optional_row(f: &mut Formatter<'_>, label: &str, value: Option<impl Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| row(f, label, value))
}

impl Display for Inspection {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        optional_row(f, "Model", self.manifest.as_ref().map(|it| &it.model))?;
        row(f, "Size", exact(self.file_bytes))?;
        match &self.backends[..] {
            [] => row(f, "Backends", "none")?,
            backends => row(f, "Backends", backends.join(", "))?,
        }
        let arch = self.arch.as_ref().map(|arch| format!(" (Hexagon {arch})"));
        let soc = self.soc.clone().map(|soc| soc + &arch.unwrap_or_default());
        optional_row(f, "SoC", soc)?;
        optional_row(f, "QNN SDK", self.sdk_version.as_ref())?;
        let layout = (self.executorch_releases).map(|releases| format!("ExecuTorch {releases}"));
        optional_row(f, "Layout", layout)?;
        if let Some(model) = &self.language_model {
            write_language_model(f, model)?;
            let tokenizer = self.named_data.get(Manifest::TOKENIZER_KEY);
            let tokenizer = tokenizer.map_or("not in the file", |_| "in the file");
            row(f, "Tokenizer", tokenizer)?;
        }
        if let Some(manifest) = &self.manifest {
            write_manifest(f, manifest)?;
        }
        if let Some(xnnpack) = &self.xnnpack {
            for (format, count) in &xnnpack.weights {
                row(f, "Weights", format!("{count} as {format}"))?;
            }
            for name in &xnnpack.missing_operators {
                row(f, "Missing", name)?;
            }
        }
        optional_row(
            f,
            "Data",
            self.needs_data_file.then_some("in a separate .ptd file"),
        )?;
        if let Some(dialect) = &self.dialect {
            row(f, "Tool calls", dialect)?;
            optional_row(f, "Reasoning", dialect.reasoning.as_ref())?;
        }
        for problem in &self.problems {
            row(f, "Problem", problem)?;
        }
        self.methods.iter().try_for_each(|it| write_method(f, it))
    }
}

fn write_language_model(f: &mut Formatter<'_>, model: &LanguageModelInfo) -> fmt::Result {
    let LanguageModelInfo {
        mode,
        context,
        vocab_size,
        ..
    } = model;
    let prefill = model.prefill.map(|width| format!(", prefill {width}"));
    let prefill = prefill.unwrap_or_default();
    let summary = format!("{mode}, context {context}{prefill}, vocabulary {vocab_size}");
    row(f, "Mode", summary)?;
    let split = if model.cache_per_head {
        "head"
    } else {
        "layer"
    };
    let size = Size(model.cache_bytes);
    let cache = (model.cache_bits).map(|bits| format!("{bits} bits, per {split}, {size}"));
    optional_row(f, "KV cache", cache)?;
    let types = "masks, caches and logits are integers, though declared as f32";
    optional_row(f, "Types", model.integers_declared_as_f32.then_some(types))
}

fn write_encoder(f: &mut Formatter<'_>, encoder: &EncoderConfig) -> fmt::Result {
    let dimensions = encoder.dimensions();
    let scaled = if encoder.normalizes() { "" } else { "not " };
    let task = match encoder.task {
        EncoderTask::Embed => format!("embeds texts: {dimensions} dimensions, {scaled}normalized"),
        EncoderTask::Rerank => "reranks documents for a query".into(),
    };
    row(f, "Task", task)?;
    row(f, "Longest", format!("{} tokens", encoder.max_tokens))?;
    let pooling = encoder.pooling.iter().map(|how| json!(how));
    let pooling = Vec::from_iter(pooling.filter_map(|name| Some(name.as_str()?.to_owned())));
    row(f, "Pooling", pooling.join(", "))?;
    for (name, prompt) in &encoder.prompts {
        let is_default = encoder.default_prompt_name.as_ref() == Some(name);
        let mark = if is_default { " (the default)" } else { "" };
        row(f, "Prompt", format!("{name}{mark}: {prompt:?}"))?;
    }
    Ok(())
}

fn write_manifest(f: &mut Formatter<'_>, manifest: &Manifest) -> fmt::Result {
    if let Some(encoder) = manifest.image_encoder() {
        let side = encoder.processor.tile_side();
        let rows = encoder.processor.rows_per_tile();
        let tiles = format!("tiles of {side} by {side} pixels, with {rows} tokens each");
        row(f, "Pictures", tiles)?;
    }
    match (&manifest.encoder, &manifest.chat_template) {
        (Some(encoder), _) => write_encoder(f, encoder)?,
        (None, Some(_)) => row(f, "Template", "in the file")?,
        (None, None) => row(f, "Template", "none")?,
    }
    let bits = (manifest.bits_per_weight).map(|bits| format!(", {bits:.2} bits a weight"));
    let recipe = (manifest.recipe.clone()).map(|name| name + &bits.unwrap_or_default());
    optional_row(f, "Recipe", recipe)?;
    let agreement = |kl: Option<f64>, top1: Option<f64>, between: &str| {
        let kl = kl.map(|kl| format!("KL {kl:.4}"));
        let top1 = top1.map(|share| format!("top-1 {:.1}%", share * 100.0));
        let figures: Vec<_> = kl.into_iter().chain(top1).collect();
        (!figures.is_empty()).then(|| format!("{} {between}", figures.join(", ")))
    };
    let quality = manifest.quality;
    let against_float = agreement(quality.kl, quality.top1, "against the float model");
    optional_row(f, "Quality", against_float)?;
    let emulated = agreement(
        quality.emulator_kl,
        quality.emulator_top1,
        "against the twin",
    );
    optional_row(f, "Emulator", emulated)?;
    let cosine =
        |cosine: Option<f64>, other: &str| Some(format!("cosine {:.5} to {other}", cosine?));
    optional_row(f, "Quality", cosine(quality.cosine, "the float model"))?;
    optional_row(f, "Emulator", cosine(quality.emulator_cosine, "the twin"))?;
    optional_row(f, "Built for", manifest.emulator.then_some("the emulator"))?;
    optional_row(f, "CPU twin", manifest.twin.as_ref())
}

fn write_method(f: &mut Formatter<'_>, method: &MethodInfo) -> fmt::Result {
    writeln!(f)?;
    row(f, "Method", &method.name)?;
    row(f, "  inputs", runs(&method.inputs))?;
    row(f, "  outputs", runs(&method.outputs))?;
    let (xnnpack, others): (Vec<_>, Vec<_>) =
        (method.delegates.iter()).partition(|it| it.backend == ptero_backend_xnnpack::BACKEND_ID);
    if let Some(first) = xnnpack.first() {
        let bytes = xnnpack
            .iter()
            .map(|it| it.bytes)
            .fold(0, u64::saturating_add);
        row(
            f,
            "  delegates",
            format!("{} x {}, {}", xnnpack.len(), first.backend, exact(bytes)),
        )?;
    }
    for delegate in others {
        let mut text = format!("{}, {}", delegate.backend, exact(delegate.bytes));
        if let Some(qnn) = &delegate.qnn {
            text += &format!(", {}, {} MB of VTCM", qnn.wrapper, qnn.vtcm_mb);
            if qnn.prepared_on_device {
                text += ", a DLC that is prepared on the device";
            }
            if qnn.weight_sharing {
                text += ", shared weights";
            }
            if qnn.spill_fill_bytes > 0 {
                text += &format!(", {} of spill-fill", Size(qnn.spill_fill_bytes));
            }
        }
        row(f, "  delegate", text)?;
    }
    let operators = (!method.operators.is_empty()).then(|| method.operators.join(", "));
    optional_row(f, "  operators", operators)
}

/// A list in which equal neighbours are counted.
fn runs(shapes: &[String]) -> String {
    let runs = shapes.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => run[0].clone(),
        count => format!("{count} x {}", run[0]),
    });
    runs.collect::<Vec<_>>().join(", ")
}
