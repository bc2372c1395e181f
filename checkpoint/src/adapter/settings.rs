//! `adapter_config.json`, as `peft` and `mlx_lm.lora` write it.

use fancy_regex::Regex;
use ptero_problem::problem;
use serde_json::Value;

use super::tokens::{self, TrainableTokens};
use crate::Error;
use crate::json::JsonObject;

const MAX_RANK: usize = 1 << 14;
const MAX_PATTERNS: usize = 1 << 12;

const KEYS_READ: &[&str] = &[
    "alpha_pattern",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "lora_alpha",
    "r",
    "rank_pattern",
    "revision",
    tokens::KEY,
    "use_dora",
    "use_rslora",
];

/// Settings of training, and those that say only which tensors the adapter's file has.
const KEYS_WITHOUT_EFFECT: &[&str] = &[
    "auto_mapping",
    "bias",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "modules_to_tie",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "target_modules",
    "target_modules_to_tie",
];

/// The settings that the merged weights depend on.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    rank: usize,
    alpha: f32,
    rank_patterns: Vec<(Regex, usize)>,
    alpha_patterns: Vec<(Regex, f32)>,
    rank_stabilized: bool,
    pub(super) dora: bool,
    pub(super) ensure_weight_tying: bool,
    pub(super) tokens: TrainableTokens,
    pub(super) is_mlx: bool,
}

impl Settings {
    pub(super) fn read(json: &JsonObject) -> Result<Self, Error> {
        let has = |key| json.value(key).is_some();
        if !has("peft_type") && (has("lora_parameters") || has("fine_tune_type")) {
            return Self::read_mlx(json);
        }
        refuse_other_features(json)?;
        let alpha = |json: &JsonObject, key: &str| match json.require(key)? {
            alpha @ -1e6..=1e6 => Ok(alpha),
            other => Err(json.invalid(format!(
                "`{key}` is {other}, which is too large for an alpha"
            ))),
        };
        let json = &json.with_defaults(r#"{"r": 8, "lora_alpha": 8}"#);
        Ok(Self {
            rank: json.require_size("r", MAX_RANK)?,
            alpha: alpha(json, "lora_alpha")?,
            rank_patterns: patterns(json, "rank_pattern", |it, key| {
                it.require_size(key, MAX_RANK)
            })?,
            alpha_patterns: patterns(json, "alpha_pattern", alpha)?,
            rank_stabilized: json.flag("use_rslora")?,
            dora: json.flag("use_dora")?,
            ensure_weight_tying: json.flag("ensure_weight_tying")?,
            tokens: TrainableTokens::read(json)?,
            is_mlx: false,
        })
    }

    /// The file holds all the options of training, of which only these shape the weights.
    fn read_mlx(json: &JsonObject) -> Result<Self, Error> {
        let kind = match json.flag("use_dora")? {
            true => "dora".into(),
            false => json.get("fine_tune_type")?.unwrap_or(String::from("lora")),
        };
        if kind != "lora" {
            return Err(json.unsupported(problem!(
                "MLX's fine-tunes of the type `{kind}`";
                "merge this one with `mlx_lm.fuse`, and export the result"
            )));
        }
        let parameters = json.object("lora_parameters")?;
        let rank = parameters.require_size("rank", MAX_RANK)?;
        let scale = parameters.factor("scale")?;
        let scale = scale.ok_or_else(|| json.invalid("`lora_parameters` has no `scale`"))?;
        Ok(Self {
            rank,
            alpha: scale * rank as f32,
            rank_patterns: Vec::new(),
            alpha_patterns: Vec::new(),
            rank_stabilized: false,
            dora: false,
            ensure_weight_tying: false,
            tokens: TrainableTokens::default(),
            is_mlx: true,
        })
    }

    /// The rank of a module, which has its full name, and the factor on its product.
    pub(super) fn rank_and_scale(
        &self,
        module: &str,
    ) -> Result<(usize, f32), Box<fancy_regex::Error>> {
        let rank = first_match(&self.rank_patterns, module)?.unwrap_or(self.rank);
        let alpha = first_match(&self.alpha_patterns, module)?.unwrap_or(self.alpha);
        Ok(match self.rank_stabilized {
            true => (rank, alpha / (rank as f32).sqrt()),
            false => (rank, alpha / rank as f32),
        })
    }
}

/// Each key under `key` is a regular expression for the end of a module's name.
fn patterns<T>(
    json: &JsonObject,
    key: &str,
    value: impl Fn(&JsonObject, &str) -> Result<T, Error>,
) -> Result<Vec<(Regex, T)>, Error> {
    let object = json.object(key)?;
    if object.entries().count() > MAX_PATTERNS {
        return Err(json.invalid(format!("`{key}` has more than {MAX_PATTERNS} entries")));
    }
    let compile = |(pattern, _)| {
        let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
        let regex =
            regex.map_err(|error| json.invalid(format!("`{pattern}` in `{key}`: {error}")))?;
        Ok((regex, value(&object, pattern)?))
    };
    object.entries().map(compile).collect()
}

fn first_match<T: Copy>(
    patterns: &[(Regex, T)],
    module: &str,
) -> Result<Option<T>, Box<fancy_regex::Error>> {
    for (pattern, value) in patterns {
        if pattern.is_match(module)? {
            return Ok(Some(*value));
        }
    }
    Ok(None)
}

/// `peft` gains variants with every release, so any setting that we do not know must be off.
fn refuse_other_features(json: &JsonObject) -> Result<(), Error> {
    // The kind of adapter explains more than any of its settings.
    let kind: String = json.require("peft_type")?;
    if kind != "LORA" {
        return Err(json.unsupported(format!("adapters of the type {kind}, only LORA")));
    }
    for (key, value) in json.entries() {
        let is_fine = match (key, value) {
            ("peft_type", _) => true,
            ("task_type", task) => task == "CAUSAL_LM",
            // The other ways to start change the base model's weights too.
            ("init_lora_weights", Value::String(way)) => {
                ["gaussian", "eva", "orthogonal"].contains(&way.as_str())
            }
            ("init_lora_weights", _) => true,
            _ if KEYS_READ.contains(&key) || KEYS_WITHOUT_EFFECT.contains(&key) => true,
            (_, Value::Object(fields)) => fields.is_empty(),
            (_, Value::Array(items)) => items.is_empty(),
            _ => value == false,
        };
        if !is_fine {
            return Err(json.unsupported(problem!(
                "adapters with `{key}` set to {value}";
                "merge this one with peft's merge_and_unload() first"
            )));
        }
    }
    Ok(())
}
