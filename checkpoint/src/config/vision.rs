//! The image encoder of Idefics3, SmolVLM and SmolVLM2, and how pictures are prepared for it.

use std::path::Path;

use ptero_picture::{Filter, Idefics3, Processor};
use ptero_problem::problem;

use super::config_json::{self, activation};
use super::{Activation, MAX_DIM, MAX_HEADS, MAX_HIDDEN_DIM, MAX_LAYERS, ModelConfig};
use crate::Error;
use crate::json::JsonObject;

const MODEL_TYPES: [&str; 2] = ["idefics3", "smolvlm"];
const ENCODER_DEFAULTS: &str = r#"{
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 16, "image_size": 224, "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh"
}"#;
const PROCESSOR_DEFAULTS: &str = r#"{
    "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364}
}"#;
const MAX_PIXELS: usize = 1 << 14;
/// The most patches on one side of a tile. Attention's cost grows with the fourth power of it.
const MAX_SIDE: usize = 64;

/// A SigLIP encoder, and a connector that joins neighbouring patches into rows for the decoder.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct VisionConfig {
    /// The width of the encoder's residual stream.
    pub dim: usize,
    /// The number of its layers.
    pub layers: usize,
    /// The number of its heads, which divides `dim`.
    pub heads: usize,
    /// The inner width of its MLP.
    pub hidden_dim: usize,
    /// What its norms add to the variance.
    pub norm_epsilon: f32,
    /// What follows the MLP's first projection.
    pub activation: Activation,
    /// The pixels on each side of a patch.
    pub patch: usize,
    /// The patches on each side of the table of positions.
    pub positions_side: usize,
    /// The patches on each side of a square that becomes one row of the decoder.
    pub scale_factor: usize,
    /// The token that stands for each of those rows in a prompt.
    pub token_id: u32,
    /// How a picture becomes tiles.
    pub processor: Processor,
}

/// The decoder with its encoder, if `json` describes a model of this family.
pub(super) fn parse(json: &JsonObject) -> Result<Option<ModelConfig>, Error> {
    let model_type = json.get::<String>("model_type")?;
    if !model_type.is_some_and(|it| MODEL_TYPES.contains(&it.as_str())) {
        return Ok(None);
    }
    config_json::refuse_quantized(json)?;
    let tied = json.flag("tie_word_embeddings")?;
    // The class that it names is one of the training code, which `transformers` ignores.
    let settled = format!(r#"{{"architectures": null, "tie_word_embeddings": {tied}}}"#);
    let stated = json.object("text_config")?;
    let stated = stated.with_defaults(r#"{"model_type": "llama"}"#);
    let mut model = config_json::parse(&stated.with_overrides(&settled))?;
    model.vision = Some(VisionConfig::parse(json, model.vocab_size)?);
    Ok(Some(model))
}

impl VisionConfig {
    /// The names of the files that say how pictures are prepared. The first wins.
    pub(crate) const PROCESSOR_FILES: [&str; 2] =
        ["processor_config.json", "preprocessor_config.json"];

    /// The patches on each side of a tile.
    pub fn side(&self) -> usize {
        self.processor.tile_side() as usize / self.patch
    }

    /// Its processor has the family's usual settings, until [`Self::read_processor`] is called.
    fn parse(outer: &JsonObject, vocab_size: usize) -> Result<Self, Error> {
        let json = outer.object("vision_config")?;
        let json = json.with_defaults(ENCODER_DEFAULTS);
        let dim = json.require_size("hidden_size", MAX_DIM)?;
        let heads = json.require_size("num_attention_heads", MAX_HEADS)?;
        let tile = json.require_size("image_size", MAX_PIXELS)?;
        let patch = json.require_size("patch_size", tile)?;
        let norm_epsilon = json.get("layer_norm_eps")?.unwrap_or(1e-6);
        let token_id = outer.get("image_token_id")?.unwrap_or(128_257);
        if json.get::<u64>("num_channels")?.is_some_and(|it| it != 3) {
            return Err(json.unsupported("pictures that are not RGB (`num_channels`)"));
        } else if !dim.is_multiple_of(heads) {
            return Err(json.invalid(format!(
                "the image encoder's {heads} heads cannot share its width of {dim} evenly"
            )));
        } else if !(norm_epsilon > 0.0 && norm_epsilon < 1.0) {
            return Err(json.invalid("`layer_norm_eps` must lie between 0 and 1"));
        } else if token_id as usize >= vocab_size {
            return Err(json.invalid(format!(
                "`image_token_id` is {token_id}, but the model has only {vocab_size} tokens"
            )));
        }
        Ok(Self {
            dim,
            layers: json.require_size("num_hidden_layers", MAX_LAYERS)?,
            heads,
            hidden_dim: json.require_size("intermediate_size", MAX_HIDDEN_DIM)?,
            norm_epsilon,
            activation: activation(&json, "hidden_act")?,
            patch,
            positions_side: tile / patch,
            scale_factor: outer.size("scale_factor", MAX_SIDE)?.unwrap_or(2),
            token_id,
            processor: Processor::Idefics3(Idefics3::new(tile as u32, tile as u32, 1)),
        })
    }

    /// Takes the settings from those of [`Self::PROCESSOR_FILES`] that the model has, and says
    /// whether they held any. `transformers` 5 saves them inside the first, and 4 in the second.
    pub(crate) fn read_processor(&mut self, files: [Option<&Path>; 2]) -> Result<bool, Error> {
        let [outer, apart] = files.map(|path| path.map(JsonObject::read).transpose());
        let outer = outer?;
        let nested = outer
            .as_ref()
            .filter(|it| it.value("image_processor").is_some());
        let nested = nested.map(|it| it.object("image_processor")).transpose()?;
        let Some(json) = nested.or(apart?) else {
            return Ok(false);
        };
        let mut settings = settings(&json.with_defaults(PROCESSOR_DEFAULTS))?;
        let side = settings.tile as usize / self.patch;
        let factor = self.scale_factor;
        if !(1..=MAX_SIDE).contains(&side) || !side.is_multiple_of(factor) {
            return Err(json.invalid(format!(
                "`max_image_size` gives a tile {side} patches a side, but that must be a multiple \
                 of the model's `scale_factor`, {factor}, and at most {MAX_SIDE}"
            )));
        }
        let rows = (side / factor).pow(2);
        if let Some(outer) = &outer
            && let Some(stated) = outer.get::<usize>("image_seq_len")?
            && stated != rows
        {
            return Err(outer.invalid(problem!(
                "`image_seq_len` is {stated}, but the image encoder gives {rows} rows for a tile";
                "check that this file belongs to the model"
            )));
        }
        settings.rows_per_tile = rows as u32;
        self.processor = Processor::Idefics3(settings);
        let checked = self.processor.check();
        checked.map_err(|error| json.invalid(ptero_problem::Explain::problem(&error)))?;
        Ok(true)
    }
}

fn settings(json: &JsonObject) -> Result<Idefics3, Error> {
    let is_on = |key| Ok::<_, Error>(json.get(key)?.unwrap_or(true));
    let edge = |key| {
        let pixels = json.object(key)?.size("longest_edge", MAX_PIXELS)?;
        pixels.ok_or_else(|| json.unsupported(format!("a `{key}` without `longest_edge`")))
    };
    let mut settings = Idefics3::new(edge("max_image_size")? as u32, 1, 1);
    let longest_edge = is_on("do_resize")?.then(|| edge("size")).transpose()?;
    settings.longest_edge = longest_edge.map(|it| it as u32);
    settings.split = is_on("do_image_splitting")?;
    if let Some(number) = json.get("resample")? {
        let unknown = || json.unsupported(format!("the filter {number} (`resample`)"));
        settings.filter = Filter::from_pillow(number).ok_or_else(unknown)?;
    }
    settings.rescale = match is_on("do_rescale")? {
        true => json.get("rescale_factor")?.unwrap_or(settings.rescale),
        false => 1.0,
    };
    if is_on("do_normalize")? {
        settings.mean = by_channel(json, "image_mean")?.unwrap_or(settings.mean);
        settings.std = by_channel(json, "image_std")?.unwrap_or(settings.std);
    } else {
        settings.mean = [0.0; 3];
        settings.std = [1.0; 3];
    }
    Ok(settings)
}

/// Three numbers, or one for all channels.
fn by_channel(json: &JsonObject, key: &str) -> Result<Option<[f32; 3]>, Error> {
    match json.value(key).and_then(serde_json::Value::as_f64) {
        Some(all) => Ok(Some([all as f32; 3])),
        None => json.get(key),
    }
}
