//! The model that an adapter names as its base.

use std::path::{Path, PathBuf};

use ptero_hub::{Hub, Repo, RepoId};
use ptero_problem::{option, problem};

use super::Adapter;
use crate::Error;
use crate::place::Place;

/// What Unsloth and MLX append to the name of a model that they have quantized.
const QUANTIZED_ENDINGS: [&str; 4] = ["-unsloth-bnb-4bit", "-bnb-4bit", "-4bit", "-8bit"];

impl Adapter {
    /// The base's place, and its file of weights if that is what the adapter names.
    pub fn locate_base(&self, hub: &Hub) -> Result<(Place, Option<PathBuf>), Error> {
        let advice = |cause: String| {
            let problem =
                problem!(cause; "give the base as the model, and this with ", option("adapter"));
            Error::bad_config(&self.config, problem)
        };
        let base = self.base.as_deref().filter(|it| !it.is_empty());
        let base = base.ok_or_else(|| advice("it names no base model".into()))?;
        // A path in an adapter from the hub was one on its trainer's machine.
        if let Place::Folder(folder) = &self.place
            && let Some(path) = [base.into(), folder.join(base)]
                .into_iter()
                .find(|it: &PathBuf| it.exists())
        {
            return Place::locate(&path, hub);
        }
        let id = match &self.base_revision {
            Some(revision) => RepoId::parse(&format!("{base}@{revision}")),
            None => RepoId::parse(base),
        };
        let id = id.ok_or_else(|| advice(format!("its base model, `{base}`, is not here")))?;
        let repo = Repo::open(hub, id);
        let repo =
            repo.map_err(|error| advice(format!("its base model cannot be had ({error})")))?;
        Ok((Place::Hub(Box::new(repo)), None))
    }

    /// Training in 4 bits names the quantized copy as the base, which the user has not given.
    pub fn advise_float_base(&self, base: &Place) -> Error {
        let base = as_typed(base);
        let adapter = as_typed(&self.place);
        let float = QUANTIZED_ENDINGS
            .iter()
            .find_map(|it| base.strip_suffix(it));
        let float = float.unwrap_or("FLOAT_MODEL");
        let problem = problem!(
            "its base model, {base}, is quantized";
            "give the float model that it was made from as the model, and this with ",
            option("adapter"), ", as in `ptero export {float} --adapter {adapter}`"
        );
        Error::bad_config(&self.config, problem)
    }
}

/// A folder's path without the detour through the adapter's own.
fn as_typed(place: &Place) -> String {
    let direct = |folder: &Path| {
        let folder = folder.canonicalize().ok()?;
        let inside = folder.strip_prefix(std::env::current_dir().ok()?).ok();
        let inside = inside.filter(|it| !it.as_os_str().is_empty());
        Some(inside.unwrap_or(&folder).display().to_string())
    };
    match place {
        Place::Folder(folder) => direct(folder),
        Place::Hub(_) => None,
    }
    .unwrap_or_else(|| place.to_string())
}
