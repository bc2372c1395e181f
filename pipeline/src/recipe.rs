//! Recipes: which parts of a network get how many bits.

use std::fmt;
use std::path::Path;

use ptero_backend_qnn::Soc;
use ptero_exir::{Lattice, WeightFormat};
use ptero_problem::problem;
use ptero_quantizer::{Config, Override, Solver, Width};
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// Clipping a rare value costs more than two thirds of a bit of all others.
const HEADROOM: f32 = 1.6;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// How a model is quantized. Its TOML form is the way to change one.
///
/// ```
/// use ptero_pipeline::Recipe;
///
/// let text = Recipe::named("16a4w")?.to_toml() + r#"
///     [[quantize.layers]]
///     name = "layers.0.mlp.down"
///     weights = "int8"
/// "#;
/// assert_eq!(Recipe::from_toml(&text)?.name(), "16a4w");
/// # Ok::<(), ptero_pipeline::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    name: String,
    /// Without it, the model runs in fp16.
    #[serde(skip_serializing_if = "Option::is_none")]
    quantize: Option<Quantization>,
    /// Whether nobody chose it.
    #[serde(skip)]
    is_default: bool,
}

/// The settings of a recipe other than fp16.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    activations: Bits,
    kv_cache: Bits,
    embedding: Bits,
    weights: Vec<Weights>,
    pub(crate) bits_per_weight: f64,
    /// With `head_bits`, the widest format.
    head: Weights,
    /// The bits that each weight of the head adds to the budget, in which it then competes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    head_bits: Option<f64>,
    pub(crate) rotate: bool,
    pub(crate) equalize: bool,
    pub(crate) solver: Solver,
    calibration_tokens: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    layers: Vec<Exception>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Exception {
    name: String,
    weights: Option<Weights>,
    activations: Option<Bits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
struct Bits(Width);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Weights {
    Int4,
    Lpbq128,
    Lpbq32,
    Lpbq16,
    Lattice8,
    Lattice4,
    Lattice2,
    Int8,
    Int16,
}

impl Recipe {
    /// The built-in recipes. The first is the default.
    pub const NAMES: [&str; 5] = ["16a4w", "16a8w", "16a16w", "8a8w", "fp16"];

    /// A built-in recipe.
    pub fn named(name: &str) -> Result<Self, Error> {
        let narrow = Bits(Width::U8);
        let wide = Bits(Width::U16);
        let eight_bits = Quantization {
            activations: wide,
            kv_cache: narrow,
            embedding: narrow,
            weights: vec![Weights::Int8],
            bits_per_weight: 8.5,
            head: Weights::Int8,
            head_bits: None,
            rotate: true,
            equalize: true,
            solver: Solver::Gptq,
            calibration_tokens: 6144,
            layers: Vec::new(),
        };
        let quantize = match name {
            "16a4w" => Some(Quantization {
                weights: vec![
                    Weights::Int4,
                    Weights::Lpbq32,
                    Weights::Lpbq16,
                    Weights::Lattice8,
                    Weights::Lattice4,
                    Weights::Lattice2,
                    Weights::Int8,
                ],
                bits_per_weight: 4.5,
                head_bits: Some(7.15),
                solver: Solver::Corrective,
                calibration_tokens: 10_240,
                ..eight_bits
            }),
            "16a8w" => Some(Quantization {
                solver: Solver::Corrective,
                ..eight_bits
            }),
            "16a16w" => Some(Quantization {
                kv_cache: wide,
                embedding: wide,
                weights: vec![Weights::Int16],
                bits_per_weight: 16.5,
                head: Weights::Int16,
                solver: Solver::Nearest,
                calibration_tokens: 3072,
                ..eight_bits
            }),
            "8a8w" => Some(Quantization {
                activations: narrow,
                ..eight_bits
            }),
            "fp16" => None,
            _ => {
                return Err(Error::Option(problem!(
                    "there is no recipe `{name}`";
                    "give one of ", Self::NAMES.join(", "), ", or a TOML file"
                )));
            }
        };
        Ok(Self {
            name: name.into(),
            quantize,
            is_default: false,
        })
    }

    /// Whether this is [`Recipe::default`], for which a kind of model may put its own.
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Reads a file that [`to_toml`](Self::to_toml) wrote and someone may have edited.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let text = ptero_files::read_text(path, MAX_FILE_BYTES).map_err(Error::io("read", path))?;
        Self::parse(&text).map_err(|reason| Error::Recipe {
            origin: path.display().to_string(),
            reason,
        })
    }

    /// Like [`from_file`](Self::from_file), on the text.
    pub fn from_toml(text: &str) -> Result<Self, Error> {
        Self::parse(text).map_err(|reason| Error::Recipe {
            origin: "the recipe".into(),
            reason,
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        let recipe: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        match &recipe.quantize {
            Some(quantize) => quantize.check()?,
            None if recipe.name != "fp16" => {
                return Err("it has no [quantize] table, which only `fp16` may lack".into());
            }
            None => {}
        }
        Ok(recipe)
    }

    /// The recipe as a file to edit.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("a recipe holds only tables, strings and numbers")
    }

    /// The name that files and reports show.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The recipe without what `soc` lacks, and a sentence for each change.
    pub fn fitted_to(&self, soc: Soc) -> (Self, Vec<String>) {
        let mut fitted = self.clone();
        let mut changes = Vec::new();
        if !soc.supports_lpbq() && fitted.drop_blocks() {
            changes.push(format!(
                "{soc} has no LPBQ, so 4-bit weights have one scale a channel"
            ));
        }
        if let Some(quantize) = fitted.quantize.as_mut().filter(|_| !soc.supports_16x16()) {
            if quantize.replace(|weights| weights == Weights::Int16, Weights::Int8) {
                changes.push(format!(
                    "{soc} has no 16 by 16 bit operators, so weights have 8 bits"
                ));
            }
            if std::mem::replace(&mut quantize.kv_cache.0, Width::U8) == Width::U16 {
                changes.push(format!(
                    "{soc} has no 16 by 16 bit operators, so the KV cache has 8 bits"
                ));
            }
        }
        (fitted, changes)
    }

    /// Takes out the entries for the nodes under `scope`, and gives the recipe for the encoder that
    /// has those nodes. An encoder reads its weights once for hundreds of rows, so fewer than 8 bits
    /// would gain it no speed, and 8 need no solver.
    pub fn split_off_encoder(&mut self, scope: &str) -> Self {
        let Some(own) = &mut self.quantize else {
            return self.clone();
        };
        let is_wide = own.weights == [Weights::Int16];
        let name = if is_wide { "16a16w" } else { "16a8w" };
        let mut encoder = Self::named(name).expect("a built-in name");
        let settings = encoder.quantize.as_mut().expect("it is not fp16");
        let prefix = format!("{scope}.");
        let entries = own.layers.extract_if(.., |it| it.name.starts_with(&prefix));
        settings.layers = entries.collect();
        settings.kv_cache = own.kv_cache;
        settings.solver = match settings.layers.iter().any(|it| it.weights.is_some()) {
            true => Solver::Gptq,
            false => Solver::Nearest,
        };
        encoder
    }

    /// Takes LPBQ out, and says whether the recipe had it.
    pub(crate) fn drop_blocks(&mut self) -> bool {
        self.quantize
            .as_mut()
            .is_some_and(|it| it.replace(Weights::has_blocks, Weights::Int4))
    }

    /// The settings, or `None` for fp16.
    pub fn quantization(&self) -> Option<&Quantization> {
        self.quantize.as_ref()
    }
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            is_default: true,
            ..Self::named(Self::NAMES[0]).expect("a built-in name")
        }
    }
}

impl Quantization {
    fn check(&self) -> Result<(), String> {
        let idle = |it: &&Exception| it.weights.is_none() && it.activations.is_none();
        if self.weights.is_empty() {
            Err("`weights` lists no format".into())
        } else if !(4.0..=32.0).contains(&self.bits_per_weight) {
            Err("`bits_per_weight` must be from 4 to 32".into())
        } else if self.head_bits.is_some_and(|it| !(4.0..=32.0).contains(&it)) {
            Err("`head_bits` must be from 4 to 32".into())
        } else if !(1..=1 << 20).contains(&self.calibration_tokens) {
            Err("`calibration_tokens` must be from 1 to 1048576".into())
        } else if let Some(exception) = self.layers.iter().find(idle) {
            Err(format!(
                "the entry `{}` sets neither `weights` nor `activations`",
                exception.name
            ))
        } else {
            Ok(())
        }
    }

    /// Replaces the formats that `unfit` picks, and says whether there were any.
    fn replace(&mut self, unfit: impl Fn(Weights) -> bool, with: Weights) -> bool {
        let single = self.layers.iter_mut().filter_map(|it| it.weights.as_mut());
        let all = self
            .weights
            .iter_mut()
            .chain([&mut self.head])
            .chain(single);
        let replaced = all.filter(|it| unfit(**it)).map(|it| *it = with).count();
        self.weights.dedup();
        replaced > 0
    }

    /// The most tokens to calibrate on.
    pub fn calibration_tokens(&self) -> usize {
        self.calibration_tokens
    }

    /// The format of the head, or its widest if it [competes](Self::head_competes).
    pub fn head_format(&self) -> WeightFormat {
        self.head.format()
    }

    /// Whether an entry names exactly the node `name`, and gives its weight a format.
    pub fn sets_weights_of(&self, name: &str) -> bool {
        let mut entries = self.layers.iter();
        entries.any(|it| it.name == name && it.weights.is_some())
    }

    /// Whether the head's bits go into the layers' budget.
    pub fn head_competes(&self) -> bool {
        self.head == Weights::Int8 && self.head_bits.is_some()
    }

    /// Whether an embedding table that equals the head is stored with it.
    pub fn shares_table(&self) -> bool {
        (self.embedding.0, self.activations.0) == (Width::U8, Width::U16)
    }

    /// The quantizer's settings, with no overrides.
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::new(self.activations.0, self.weights[0].format());
        config.weights = self.weights.iter().map(|it| it.format()).collect();
        config.solver = self.solver;
        config.headroom = HEADROOM;
        config
    }

    /// The entries for single layers.
    pub(crate) fn exceptions(&self) -> impl Iterator<Item = Override> {
        self.layers.iter().flat_map(|entry| {
            let weights = entry
                .weights
                .map(|it| Override::weights(&entry.name, it.format()));
            let width = entry
                .activations
                .map(|it| Override::width(&entry.name, it.0));
            weights.into_iter().chain(width)
        })
    }

    pub(crate) fn embedding_width(&self) -> Width {
        self.embedding.0
    }

    /// The width of keys and values.
    pub fn cache_width(&self) -> Width {
        self.kv_cache.0
    }

    /// Whether a weight has several formats to choose from.
    pub(crate) fn has_choice(&self) -> bool {
        self.weights.len() > 1
    }

    /// Every format that a projection may get.
    pub(crate) fn formats(&self) -> Vec<WeightFormat> {
        let single = self.layers.iter().filter_map(|it| it.weights);
        self.weights
            .iter()
            .copied()
            .chain(single)
            .map(Weights::format)
            .collect()
    }

    /// The mean bits of a projection's weight, of the head's and of the embedding table's.
    pub(crate) fn expected_bits(&self) -> [f64; 3] {
        let code_bits = self.weights.iter().map(|it| it.whole_bits());
        let (least, most) = code_bits.fold((16.0, 4.0), |(a, b), bits| (bits.min(a), bits.max(b)));
        let projections = self.bits_per_weight.clamp(least, most + 0.5);
        [
            projections,
            (self.head_bits).unwrap_or(self.head.whole_bits()),
            u8::from(self.embedding).into(),
        ]
    }
}

impl Weights {
    fn format(self) -> WeightFormat {
        match self {
            Self::Int4 => WeightFormat::PerChannel { bits: 4 },
            Self::Int8 => WeightFormat::PerChannel { bits: 8 },
            Self::Int16 => WeightFormat::PerChannel { bits: 16 },
            Self::Lpbq16 => WeightFormat::Block { size: 16 },
            Self::Lpbq32 => WeightFormat::Block { size: 32 },
            Self::Lpbq128 => WeightFormat::Block { size: 128 },
            Self::Lattice8 => WeightFormat::Lattice(Lattice::Eights),
            Self::Lattice4 => WeightFormat::Lattice(Lattice::Fours),
            Self::Lattice2 => WeightFormat::Lattice(Lattice::Pairs),
        }
    }

    /// The bits of a weight in a long row, rounded down.
    fn whole_bits(self) -> f64 {
        self.format().bits_per_weight(4096).floor()
    }

    fn has_blocks(self) -> bool {
        matches!(self.format(), WeightFormat::Block { .. })
    }
}

impl TryFrom<u8> for Bits {
    type Error = &'static str;

    fn try_from(bits: u8) -> Result<Self, Self::Error> {
        match bits {
            8 => Ok(Self(Width::U8)),
            16 => Ok(Self(Width::U16)),
            _ => Err("the width must be 8 or 16"),
        }
    }
}

impl From<Bits> for u8 {
    fn from(bits: Bits) -> Self {
        bits.0.max_code().count_ones() as u8
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_recipe_comes_back_from_its_text() {
        for name in Recipe::NAMES {
            let recipe = Recipe::named(name).unwrap();
            assert_eq!(Recipe::from_toml(&recipe.to_toml()).unwrap(), recipe);
        }
    }

    #[test]
    fn an_old_chip_loses_what_it_lacks_and_a_new_one_nothing() {
        let [old, new] = ["SA8295", "SM8650"].map(|it| Soc::named(it).unwrap());
        for name in Recipe::NAMES {
            let recipe = Recipe::named(name).unwrap();
            assert_eq!(recipe.fitted_to(new), (recipe.clone(), Vec::new()));
            let (fitted, changes) = recipe.fitted_to(old);
            let text = fitted.to_toml();
            assert!(
                !["lpbq", "int16", "kv_cache = 16"]
                    .iter()
                    .any(|it| text.contains(it)),
                "{text}"
            );
            assert_eq!(changes.is_empty(), fitted == recipe);
        }
    }

    #[test]
    fn mistakes_are_named() {
        let text = Recipe::default().to_toml();
        for (from, to, expected) in [
            ("lpbq32", "lpbq64", "lpbq64"),
            ("kv_cache = 8", "kv_cache = 4", "8 or 16"),
            ("rotate", "rotation", "rotation"),
            ("4.5", "nan", "bits_per_weight"),
        ] {
            let error = Recipe::from_toml(&text.replace(from, to)).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
