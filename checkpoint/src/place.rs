//! Where a model's files are.

use std::fmt;
use std::path::{Path, PathBuf};

use ptero_hub::{Hub, Progress, Repo, RepoId};
use ptero_problem::Problem;

use crate::{Error, weight_files};

/// Somewhere that holds files by name.
#[derive(Clone, Debug)]
pub(crate) enum Place {
    Folder(PathBuf),
    Hub(Box<Repo>),
}

impl Place {
    /// The place, and the file of weights if that is what `model` is.
    pub fn locate(model: &Path, hub: &Hub) -> Result<(Self, Option<PathBuf>), Error> {
        if !model.try_exists().map_err(Error::io(model))? {
            let id = model
                .to_str()
                .filter(|_| !weight_files::has_checkpoint_extension(model))
                .and_then(RepoId::parse);
            let id = id.ok_or_else(|| Error::NoSuchModel {
                model: model.display().to_string(),
            })?;
            return Ok((Self::Hub(Box::new(Repo::open(hub, id)?)), None));
        }
        Ok(if model.is_dir() {
            (Self::Folder(model.into()), None)
        } else {
            (Self::beside(model), Some(model.into()))
        })
    }

    /// The folder that holds `file`. Links are not followed: in a hub cache they lead away.
    pub fn beside(file: &Path) -> Self {
        let folder = file
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        Self::Folder(folder.unwrap_or(Path::new(".")).into())
    }

    /// The first of `names` that is here.
    pub fn find(&self, names: &[&str], progress: Progress) -> Result<Option<PathBuf>, Error> {
        for name in names {
            let found = match self {
                Self::Hub(repo) => repo.file(name, progress)?,
                Self::Folder(folder) => {
                    Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())
                }
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The folder on this machine that holds those of `names` that are here.
    pub fn folder_with(
        &self,
        names: &[&str],
        progress: Progress,
    ) -> Result<Option<PathBuf>, Error> {
        let mut folder = None;
        for name in names {
            if let Some(path) = self.find(&[name], progress)? {
                folder = path
                    .ancestors()
                    .nth(name.split('/').count())
                    .map(PathBuf::from);
            }
        }
        Ok(folder.map(|folder| folder.join(".")))
    }

    /// Holds a file of weights to its hash, if it was named by its path in the hub's cache.
    pub fn verify(&self, path: &Path) -> Result<(), Error> {
        match self {
            Self::Folder(_) => Ok(ptero_hub::verify_cached(path)?),
            // The repository has checked each file that it gave.
            Self::Hub(_) => Ok(()),
        }
    }

    pub fn lacks(&self, wanted: impl Into<Problem>) -> Error {
        let place = match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Hub(repo) => match repo.offline_reason() {
                Some(reason) => format!(
                    "nothing can be downloaded ({reason}), and the cached copy of {}",
                    repo.id()
                ),
                None => repo.id().to_string(),
            },
        };
        Error::MissingFile {
            place,
            wanted: Box::new(wanted.into()),
        }
    }

    /// The model's name, without its owner.
    pub fn model_name(&self) -> String {
        match self {
            Self::Folder(folder) => folder_name(folder).unwrap_or_else(|| "model".into()),
            Self::Hub(repo) => repo.id().name().into(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Hub(repo) => repo.id().fmt(f),
        }
    }
}

fn folder_name(folder: &Path) -> Option<String> {
    let folder = folder.canonicalize().ok()?;
    let names = || folder.iter().rev().map(|name| name.to_string_lossy());
    // A snapshot in a hub cache is named after its commit, and Meta's files sit in `original`.
    let cached = names().take(4).find_map(|name| {
        Some(
            name.strip_prefix("models--")?
                .split_once("--")?
                .1
                .to_owned(),
        )
    });
    cached.or_else(|| {
        names()
            .find(|name| name != "original" && name != "/")
            .map(Into::into)
    })
}
