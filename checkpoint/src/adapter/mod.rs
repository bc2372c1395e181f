//! PEFT's LoRA adapters, which are merged into each weight as it is read.

mod settings;

use std::path::{Path, PathBuf};

use ndarray::{Array2, ArrayViewMut2};
use ptero_exir::{Constant, linalg};
use ptero_hub::Progress;
use ptero_problem::problem;
use ptero_weights::Tensors;

use self::settings::Settings;
use crate::Error;
use crate::json::JsonObject;
use crate::names::{EMBEDDING, HEAD};
use crate::place::Place;
use crate::tensor_index::TensorIndex;

pub(crate) const CONFIG_NAME: &str = "adapter_config.json";
const WEIGHT_NAMES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// What `peft` puts before the names that the base model gives its modules.
const PEFT_PREFIX: &str = "base_model.model.";

/// Whether `path` has the name of an adapter's weights.
pub(crate) fn is_weights(path: &Path) -> bool {
    WEIGHT_NAMES.iter().any(|name| path.ends_with(name))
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
    /// The adapter in `place`, if there is one.
    pub fn find(place: &Place, progress: Progress) -> Result<Option<Self>, Error> {
        let Some(config) = place.find(&[CONFIG_NAME], progress)? else {
            return Ok(None);
        };
        let json = JsonObject::read(&config)?;
        let settings = Settings::read(&json)?;
        let path = place.find(&WEIGHT_NAMES, progress)?;
        let missing = || {
            place.lacks(format!(
                "{}, which its {CONFIG_NAME} needs",
                WEIGHT_NAMES[0]
            ))
        };
        let path = path.ok_or_else(missing)?;
        let listed = ptero_weights::open(&path)?;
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
            base: json.get("base_model_name_or_path")?,
            base_revision: json.get("revision")?,
            config,
            settings,
            path,
            tensors,
        }))
    }

    pub fn merger(&self) -> Result<Merger, Error> {
        Ok(Merger {
            settings: self.settings.clone(),
            tensors: TensorIndex::new(&self.path, &self.config, &self.tensors)?,
        })
    }
}

/// Applies an adapter to the tensors of one checkpoint.
pub(crate) struct Merger {
    pub settings: Settings,
    pub tensors: TensorIndex,
}

impl Merger {
    /// Whether a head that equals the embedding table still does afterwards.
    pub fn keeps_tie(&self, shares_weight: bool) -> bool {
        let changes = |name: &str| self.tensors.has_module(name.trim_end_matches(".weight"));
        !changes(HEAD)
            && (!changes(EMBEDDING) || shares_weight && self.settings.ensure_weight_tying)
    }

    /// The tensor `name` of the adapted model. The adapter's own copy, if any, replaces `base`.
    pub fn merge(
        &self,
        name: &str,
        shape: &[usize],
        base: impl FnOnce() -> Result<Constant, Error>,
    ) -> Result<Constant, Error> {
        let tensors = &self.tensors;
        let weight = match tensors.peek(name) {
            Some(_) => tensors.take_float(name, shape)?,
            None => base()?,
        };
        let (Some(module), &[rows, columns]) = (name.strip_suffix(".weight"), shape) else {
            return Ok(weight);
        };
        let is_table = name == EMBEDDING;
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
