//! The LoRA adapters of PEFT and MLX, which are merged into each weight as it is read.

mod base;
mod settings;
mod tokens;

use std::path::{Path, PathBuf};

use ndarray::{Array2, ArrayViewMut2};
use ptero_exir::{Constant, linalg};
use ptero_hub::Progress;
use ptero_problem::problem;
use ptero_weights::Tensors;

use self::settings::Settings;
use crate::json::JsonObject;
use crate::names::{EMBEDDING, HEAD};
use crate::place::Place;
use crate::tensor_index::TensorIndex;
use crate::{Error, names};

pub(crate) const CONFIG_NAME: &str = "adapter_config.json";
const MLX_WEIGHTS: &str = "adapters.safetensors";
const PEFT_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What `peft` puts before the names that the base model gives its modules.
const PEFT_PREFIX: &str = "base_model.model.";

/// Whether `path` has the name of an adapter's weights.
pub(crate) fn is_weights(path: &Path) -> bool {
    // MLX puts a number before the name of each checkpoint.
    let is_of_mlx = path.to_string_lossy().ends_with(MLX_WEIGHTS);
    is_of_mlx || PEFT_WEIGHTS.iter().any(|name| path.ends_with(name))
}

/// An adapter whose settings have been accepted.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub place: Place,
    pub config: PathBuf,
    pub settings: Settings,
    /// The model that it was trained on, and the revision of that.
    pub base: Option<String>,
    pub base_revision: Option<String>,
    path: PathBuf,
    pub tensors: Tensors,
}

impl Adapter {
    /// The adapter in `place`, if there is one. `named` is a file there that the user gave.
    pub fn find(
        place: &Place,
        named: Option<PathBuf>,
        progress: Progress,
    ) -> Result<Option<Self>, Error> {
        let Some(config) = place.find(&[CONFIG_NAME], progress)? else {
            return Ok(None);
        };
        let json = JsonObject::read(&config)?;
        let settings = Settings::read(&json)?;
        let (usual, base_key) = match settings.is_mlx {
            true => (&[MLX_WEIGHTS][..], "model"),
            false => (&PEFT_WEIGHTS[..], "base_model_name_or_path"),
        };
        let path = match named.filter(|it| !it.ends_with(CONFIG_NAME)) {
            None => place.find(usual, progress)?,
            named => named,
        };
        let missing = || place.lacks(format!("{}, which its {CONFIG_NAME} needs", usual[0]));
        let path = path.ok_or_else(missing)?;
        let listed = ptero_weights::open(&path)?;
        place.verify(&path)?;
        // With a resized table, `peft` also saves a module's untrained form and a second copy.
        let is_spare = |name: &str| {
            name.contains(".original_module.")
                || name.contains(".modules_to_save.")
                    && listed.contains_key(&name.replace(".modules_to_save", ""))
        };
        let mut tensors = listed.clone();
        tensors.retain(|name, _| !is_spare(name));
        if tensors.is_empty() {
            let found =
                problem!("an adapter with no tensors"; "save it again from the trained model");
            return Err(ptero_weights::Error::WrongKindOfFile {
                path,
                found: found.into(),
            }
            .into());
        }
        Ok(Some(Self {
            place: place.clone(),
            base: json.get(base_key)?,
            base_revision: json.get("revision")?,
            config,
            settings,
            path,
            tensors,
        }))
    }

    /// A fine-tune that adds tokens brings a larger table or head, or the rows of the new tokens.
    pub fn vocab_size(&self, of_base: usize) -> usize {
        let rows = |wanted| {
            let mut tensors = self.tensors.iter();
            let (_, tensor) = tensors.find(|(name, _)| names::bare(name) == names::bare(wanted))?;
            tensor.shape().first().copied()
        };
        let saved = rows(EMBEDDING).or_else(|| rows(HEAD));
        saved.unwrap_or_else(|| of_base.max(self.settings.tokens.end()))
    }

    /// `shares_weight` says that the base's head is its embedding table.
    pub fn merger(&self, shares_weight: bool) -> Result<Merger, Error> {
        Ok(Merger {
            settings: self.settings.clone(),
            shares_weight,
            tensors: TensorIndex::new(&self.path, &self.config, &self.tensors)?,
        })
    }
}

/// Applies an adapter to the tensors of one checkpoint.
pub(crate) struct Merger {
    pub settings: Settings,
    pub tensors: TensorIndex,
    shares_weight: bool,
}

impl Merger {
    /// The names of the weights in the layers that have low-rank factors.
    pub fn adapted_projections(&self) -> impl Iterator<Item = String> {
        let in_layers = self
            .tensors
            .names()
            .filter(|name| name.starts_with("layers."));
        let modules = in_layers.filter_map(|name| {
            (name.strip_suffix(".lora_A.weight")).or_else(|| name.strip_suffix(".lora_a"))
        });
        modules.map(|module| format!("model.{module}.weight"))
    }

    /// Whether a head that equals the embedding table still does afterwards.
    pub fn keeps_tie(&self) -> bool {
        let changes = |name: &str| self.tensors.has_module(name.trim_end_matches(".weight"));
        let settings = &self.settings;
        let head_follows = settings.ensure_weight_tying
            || settings.is_mlx
            || settings.tokens.of(EMBEDDING).is_some();
        !changes(HEAD) && (!changes(EMBEDDING) || self.shares_weight && head_follows)
    }

    /// The tensor `name` of the adapted model. The adapter's own copy, if any, replaces the base's.
    ///
    /// `base` gives that in a shape, and `base_rows` says how many rows it has.
    pub fn merge(
        &self,
        name: &str,
        shape: &[usize],
        base_rows: Option<usize>,
        base: impl FnOnce(&[usize]) -> Result<Constant, Error>,
    ) -> Result<Constant, Error> {
        let tensors = &self.tensors;
        let trained = self.trained_rows(name, shape)?;
        let weight = match (tensors.peek(name), &trained, base_rows) {
            (Some(_), ..) => tensors.take_float(name, shape)?,
            (None, Some(trained), Some(rows)) => {
                self.resize(name, &base(&[rows, shape[1]])?, shape[0], trained)?
            }
            (None, ..) => base(shape)?,
        };
        let weight = match trained {
            Some(trained) => trained.write_into(&weight),
            None => weight,
        };
        let (Some(module), &[rows, columns]) = (name.strip_suffix(".weight"), shape) else {
            return Ok(weight);
        };
        let is_table = name == EMBEDDING;
        if self.settings.is_mlx {
            return self.merge_mlx(module, is_table, weight);
        }
        let [a, b] = ["A", "B"].map(|factor| match is_table {
            true => format!("{module}.lora_embedding_{factor}"),
            false => format!("{module}.lora_{factor}.weight"),
        });
        let Some(stored) = tensors.peek(&a) else {
            return Ok(weight);
        };
        let full_name = stored
            .name()
            .strip_prefix(PEFT_PREFIX)
            .unwrap_or(stored.name());
        let full_name = full_name.rsplit_once(".lora_").map_or(module, |it| it.0);
        let (rank, scale) = self.settings.rank_and_scale(full_name).map_err(|error| {
            tensors.mismatch(format!(
                "has `{full_name}`, on which a pattern fails ({error})"
            ))
        })?;
        if is_table {
            if self.settings.dora {
                return Err(Error::unsupported(
                    &tensors.path,
                    "DoRA on the embedding table",
                ));
            }
            let a = Factor::Transposed(tensors.take_float(&a, &[rank, rows])?);
            let b = Factor::Transposed(tensors.take_float(&b, &[columns, rank])?);
            return Ok(add_product(&weight, scale, a, b));
        }
        let a = Factor::Plain(tensors.take_float(&a, &[rank, columns])?);
        let b = Factor::Plain(tensors.take_float(&b, &[rows, rank])?);
        let merged = add_product(&weight, scale, b, a);
        if !self.settings.dora {
            return Ok(merged);
        }
        let mut magnitudes = format!("{module}.lora_magnitude_vector");
        if tensors.peek(&magnitudes).is_none() && tensors.has_module(&magnitudes) {
            magnitudes += ".weight";
        }
        Ok(with_row_norms(
            &merged,
            tensors.take_float(&magnitudes, &[rows])?,
        ))
    }

    /// MLX stores each factor with its input first, and so the other way round from a weight.
    fn merge_mlx(&self, module: &str, is_table: bool, weight: Constant) -> Result<Constant, Error> {
        let [a, b] = ["a", "b"].map(|factor| format!("{module}.lora_{factor}"));
        if self.tensors.peek(&a).is_none() {
            return Ok(weight);
        }
        let (rank, scale) = self
            .settings
            .rank_and_scale(module)
            .expect("MLX has no patterns");
        let shape = &weight.ty().shape;
        let inputs = shape[usize::from(!is_table)];
        let outputs = shape[usize::from(is_table)];
        let a = self.tensors.take_float(&a, &[inputs, rank])?;
        let b = self.tensors.take_float(&b, &[rank, outputs])?;
        Ok(match is_table {
            true => add_product(&weight, scale, Factor::Plain(a), Factor::Plain(b)),
            false => add_product(&weight, scale, Factor::Transposed(b), Factor::Transposed(a)),
        })
    }
}

/// One matrix of a low-rank product.
pub(crate) enum Factor {
    Plain(Constant),
    Transposed(Constant),
}

impl Factor {
    fn load(&self) -> Result<Array2<f32>, ptero_exir::Error> {
        let (Self::Plain(constant) | Self::Transposed(constant)) = self;
        let shape = (constant.ty().shape[0], constant.ty().shape[1]);
        let matrix = Array2::from_shape_vec(shape, constant.load_real()?).expect("its own shape");
        Ok(match self {
            Self::Plain(_) => matrix,
            Self::Transposed(_) => matrix.reversed_axes().as_standard_layout().into_owned(),
        })
    }
}

/// `weight + scale * left · right`
pub(crate) fn add_product(weight: &Constant, scale: f32, left: Factor, right: Factor) -> Constant {
    weight.map(move |values| {
        let product = linalg::product(left.load()?.view(), right.load()?.view());
        let mut weight = ArrayViewMut2::from_shape(product.dim(), values).expect("checked shapes");
        weight.scaled_add(scale, &product);
        Ok(())
    })
}

/// DoRA: each row keeps its direction, and gets a learned length.
fn with_row_norms(weight: &Constant, norms: Constant) -> Constant {
    let columns = weight.ty().shape[1];
    weight.map(move |values| {
        for (row, wanted) in values.chunks_exact_mut(columns).zip(norms.load_real()?) {
            let norm = row
                .iter()
                .map(|&it| f64::from(it).powi(2))
                .sum::<f64>()
                .sqrt();
            let factor = if norm == 0.0 {
                0.0
            } else {
                wanted / norm as f32
            };
            row.iter_mut().for_each(|value| *value *= factor);
        }
        Ok(())
    })
}
