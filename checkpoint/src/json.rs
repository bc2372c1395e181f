//! The small JSON files beside a checkpoint, with errors that name the file and the key.

use std::path::{Path, PathBuf};

use ptero_problem::Problem;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

const MAX_JSON_BYTES: u64 = 16 << 20;

/// A JSON object, and the file that it came from. A null counts as an absent key.
#[derive(Clone, Debug)]
pub(crate) struct JsonObject {
    pub path: PathBuf,
    fields: Map<String, Value>,
}

impl JsonObject {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self {
            path: path.into(),
            fields: read(path, "object")?,
        })
    }

    /// The objects of a file that holds a list of them.
    pub fn read_list(path: &Path) -> Result<Vec<Self>, Error> {
        let objects: Vec<_> = read(path, "list of objects")?;
        let object = |fields| Self {
            path: path.into(),
            fields,
        };
        Ok(objects.into_iter().map(object).collect())
    }

    /// What stands for a file that may be absent.
    pub fn empty(path: &Path) -> Self {
        Self {
            path: path.into(),
            fields: Map::new(),
        }
    }

    /// This object, less `keys`.
    pub fn without(&self, keys: &[&str]) -> Self {
        let mut rest = self.clone();
        rest.fields.retain(|key, _| !keys.contains(&key.as_str()));
        rest
    }

    /// Adds the keys of the object `defaults` that are absent. A null stays, as it does in Python.
    pub fn with_defaults(&self, defaults: &str) -> Self {
        let fields = serde_json::from_str(defaults).expect("a JSON object");
        let path = self.path.clone();
        self.or(Self { path, fields })
    }

    /// Replaces or adds the keys of the object `overrides`.
    pub fn with_overrides(&self, overrides: &str) -> Self {
        let fields = serde_json::from_str(overrides).expect("a JSON object");
        let path = self.path.clone();
        Self { path, fields }.or(self.clone())
    }

    /// This object, with the keys of `other` that it lacks.
    pub fn or(&self, mut other: Self) -> Self {
        other.fields.extend(self.fields.clone());
        other
    }

    pub fn into_fields(self) -> Map<String, Value> {
        self.fields
    }

    pub fn value(&self, key: &str) -> Option<&Value> {
        self.fields.get(key).filter(|value| !value.is_null())
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        let present = self.fields.iter().filter(|(_, value)| !value.is_null());
        present.map(|(key, value)| (key.as_str(), value))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, Error> {
        let parsed = self.value(key).map(T::deserialize).transpose();
        parsed.map_err(|error| self.invalid(format!("`{key}`: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, Error> {
        self.get(key)?
            .ok_or_else(|| self.invalid(format!("`{key}` is missing")))
    }

    pub fn flag(&self, key: &str) -> Result<bool, Error> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// The object under `key`, which is empty if the key is absent.
    pub fn object(&self, key: &str) -> Result<Self, Error> {
        Ok(Self {
            path: self.path.clone(),
            fields: self.get(key)?.unwrap_or_default(),
        })
    }

    /// A whole number from 1 to `max`.
    pub fn size(&self, key: &str, max: usize) -> Result<Option<usize>, Error> {
        let Some(value) = self.value(key) else {
            return Ok(None);
        };
        match value.as_f64() {
            Some(size) if size.fract() == 0.0 && (1.0..=max as f64).contains(&size) => {
                Ok(Some(size as usize))
            }
            _ => Err(self.invalid(format!(
                "`{key}` is {value}, but must be a whole number from 1 to {max}"
            ))),
        }
    }

    pub fn require_size(&self, key: &str, max: usize) -> Result<usize, Error> {
        self.size(key, max)?
            .ok_or_else(|| self.invalid(format!("`{key}` is missing")))
    }

    /// A multiplier or a cap, far from where `f32` would overflow.
    pub fn factor(&self, key: &str) -> Result<Option<f32>, Error> {
        match self.get(key)? {
            factor @ (None | Some(1e-6..=1e6)) => Ok(factor),
            Some(other) => {
                Err(self.invalid(format!("`{key}` is {other}, but must be from 1e-6 to 1e6")))
            }
        }
    }

    pub fn invalid(&self, reason: impl Into<Problem>) -> Error {
        Error::bad_config(&self.path, reason)
    }

    pub fn unsupported(&self, feature: impl Into<Problem>) -> Error {
        Error::unsupported(&self.path, feature)
    }
}

fn read<T: DeserializeOwned>(path: &Path, what: &str) -> Result<T, Error> {
    let text = ptero_files::read_text(path, MAX_JSON_BYTES).map_err(Error::io(path))?;
    ptero_weights::refuse_placeholder(path, text.as_bytes())?;
    serde_json::from_str(&text)
        .map_err(|error| Error::bad_config(path, format!("not a valid JSON {what}: {error}")))
}
