//! One model or data set at one commit, from the hub or from the cache.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ptero_problem::problem;

use crate::cache::{Cache, is_hex, is_inner_path, is_plain_name};
use crate::hash::altered_blob;
use crate::{Error, Hub, Progress};
#[cfg(feature = "download")]
use crate::{client::Client, client::Lookup, download::Download};

#[cfg(not(feature = "download"))]
type Client = std::convert::Infallible;

const DEFAULT_REVISION: &str = "main";
/// Asking for one of these, which any model has, tells the commit.
const PROBES: [&str; 2] = ["config.json", "params.json"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Model,
    DataSet,
}

/// A model's id on the hub, and a branch, tag or commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoId {
    model: String,
    revision: String,
    kind: Kind,
}

impl RepoId {
    /// Reads `owner/name` or `owner/name@revision`.
    pub fn parse(text: &str) -> Option<Self> {
        let (model, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = model.split_once('/')?;
        let is_valid = [owner, name]
            .into_iter()
            .chain(revision.split('/'))
            .all(is_plain_name)
            && !model.contains("--");
        is_valid.then(|| Self {
            model: model.into(),
            revision: revision.into(),
            kind: Kind::Model,
        })
    }

    pub(crate) fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    /// `owner/name`.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The name without the owner.
    pub fn name(&self) -> &str {
        self.model.rsplit('/').next().unwrap_or_default()
    }

    /// The branch, tag or commit.
    pub fn revision(&self) -> &str {
        &self.revision
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision() {
            DEFAULT_REVISION => f.write_str(&self.model),
            revision => write!(f, "{}@{revision}", self.model),
        }
    }
}

/// A model, held at one commit so that all of its files belong together.
#[derive(Clone, Debug)]
pub struct Repo {
    id: RepoId,
    commit: String,
    cache: Cache,
    /// The error says why the hub is out of reach.
    client: Result<Client, String>,
    /// What the hub said of a data set.
    description: Option<Vec<u8>>,
    /// The files whose hash has been checked, which takes about a second a gigabyte.
    verified: Arc<Mutex<BTreeSet<String>>>,
    notify: fn(&str),
}

impl Repo {
    /// Asks the hub for the revision's commit. If it gives none, the cached one serves.
    pub fn open(hub: &Hub, id: RepoId) -> Result<Self, Error> {
        let cache = Cache::new(&hub.cache, &id);
        let cached = cache.commit_of(id.revision());
        let mut description = None;
        let connection = match hub.offline {
            true => Err(Error::Offline {
                what: id.to_string(),
            }),
            false => connect(hub, &id, cached.is_none(), &mut description),
        };
        let (commit, client) = match (connection, cached) {
            (Ok((commit, client)), _) => (commit, Ok(client)),
            (Err(error), Some(commit)) => (commit, Err(why_cache_serves(error)?)),
            (Err(error), None) => return Err(error),
        };
        if let Some(json) = &description {
            cache.save_description(&commit, json);
        }
        Ok(Self {
            id,
            commit,
            cache,
            client,
            description,
            verified: Arc::default(),
            notify: hub.notify,
        })
    }

    /// The id.
    pub fn id(&self) -> &RepoId {
        &self.id
    }

    /// Why only cached files can be had, if that is so.
    pub fn offline_reason(&self) -> Option<&str> {
        self.client.as_ref().err().map(String::as_str)
    }

    /// The path of a file in the repository, after downloading it if need be. A cached file is held
    /// to its hash first.
    ///
    /// `None` means that the model has no such file or, when offline, that the cache has none.
    pub fn file(&self, name: &str, progress: Progress) -> Result<Option<PathBuf>, Error> {
        let Self {
            id,
            commit,
            cache,
            client,
            ..
        } = self;
        if !is_inner_path(name) {
            return Ok(None);
        }
        let path = match (self.cached(name)?, client) {
            (cached, Err(_)) => return Ok(cached),
            (Some(path), _) => path,
            (None, _) if cache.is_known_absent(commit, name) => return Ok(None),
            #[cfg(not(feature = "download"))]
            (None, Ok(client)) => match *client {},
            #[cfg(feature = "download")]
            (None, Ok(client)) => match client.look_up(commit, name)? {
                Lookup::Found { commit, etag, file } => {
                    let download = Download {
                        http: &client.http,
                        file: &file,
                        refusal: &|response| client.refusal(&file.what, response),
                        progress,
                    };
                    download.to(&cache.blob(&etag)?, &cache.lock_file(&etag)?)?;
                    self.verified().insert(name.into());
                    cache.link(&commit, name, &etag)?
                }
                Lookup::Absent { commit: confirmed } => {
                    if confirmed.is_some() {
                        cache.mark_absent(commit, name);
                    }
                    return Ok(None);
                }
            },
        };
        if cache.commit_of(id.revision()).is_none() {
            self.keep_for_offline_use()?;
        }
        Ok(Some(path))
    }

    /// Makes this commit the one that serves when the hub is out of reach. Call it once every file
    /// is here: until then an earlier commit, which may be whole, keeps that place.
    pub fn keep_for_offline_use(&self) -> Result<(), Error> {
        if is_hex(self.id.revision(), 40) {
            return Ok(());
        }
        match self.cache.save_ref(self.id.revision(), &self.commit) {
            // A read-only cache that has every file is still of use.
            Err(Error::Cache { .. }) => Ok(()),
            saved => saved,
        }
    }

    /// The JSON in which the hub describes a data set.
    pub(crate) fn description(&self) -> Result<Vec<u8>, Error> {
        let known = self.description.clone();
        let known = known.or_else(|| self.cache.description(&self.commit));
        known.ok_or_else(|| Error::DataSet {
            id: self.id.to_string(),
            reason: Box::new(problem!(
                "has no list of files in the cache, and ",
                self.offline_reason().unwrap_or_default()
            )),
        })
    }

    fn verified(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.verified.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The file's copy in the cache. One that was altered is set aside, if it can be fetched anew.
    fn cached(&self, name: &str) -> Result<Option<PathBuf>, Error> {
        let Some(path) = self.cache.file(&self.commit, name) else {
            return Ok(None);
        };
        let is_verified = self.verified().contains(name);
        let Some((blob, hash)) = (!is_verified).then(|| altered_blob(&path)).flatten() else {
            self.verified().insert(name.into());
            return Ok(Some(path));
        };
        if self.client.is_err() {
            return Err(Error::Altered { path, blob, hash });
        }
        let aside = blob.with_extension("altered");
        std::fs::rename(&blob, &aside).map_err(Error::cache(&blob))?;
        (self.notify)(&format!(
            "the cached {name} of {} differs from the hub's, so it is fetched again; the old one is now {}",
            self.id,
            aside.display()
        ));
        Ok(None)
    }
}

/// Passes on the errors for which the cache may not stand in.
fn why_cache_serves(error: Error) -> Result<String, Error> {
    match error {
        Error::Offline { .. } => Ok("HF_HUB_OFFLINE is set".into()),
        Error::Network {
            endpoint, reason, ..
        } => Ok(format!("{endpoint} is out of reach: {reason}")),
        Error::Unavailable {
            endpoint, status, ..
        } => Ok(format!(
            "{endpoint} is out of reach: it answered HTTP {status}"
        )),
        Error::Gated { .. }
        | Error::Denied { .. }
        | Error::TokenRejected { .. }
        | Error::NotFound { .. }
        | Error::NoSuchDataSet { .. }
        | Error::RateLimited { .. }
        | Error::NotBuiltIn { .. } => Ok(error.to_string()),
        _ => Err(error),
    }
}

#[cfg(not(feature = "download"))]
fn connect(
    _: &Hub,
    id: &RepoId,
    _: bool,
    _: &mut Option<Vec<u8>>,
) -> Result<(String, Client), Error> {
    Err(Error::NotBuiltIn { id: id.to_string() })
}

/// The revision's commit, and the client that found it. A data set also gets its `description`.
#[cfg(feature = "download")]
fn connect(
    hub: &Hub,
    id: &RepoId,
    is_patient: bool,
    description: &mut Option<Vec<u8>>,
) -> Result<(String, Client), Error> {
    let mut client = Client::new(hub, id)?;
    client.http.is_patient = is_patient;
    if hub.login() == crate::Login::Expired {
        (hub.notify)(
            "your saved Hugging Face login has expired, so only what is public can be fetched; `hf auth login` renews it",
        );
    }
    let commit = match id.kind {
        Kind::Model => current_commit(&client, id)?,
        Kind::DataSet => {
            let (commit, json) = client.describe_data_set()?;
            *description = Some(json);
            commit
        }
    };
    client.http.is_patient = true;
    Ok((commit, client))
}

#[cfg(feature = "download")]
fn current_commit(client: &Client, id: &RepoId) -> Result<String, Error> {
    for name in PROBES {
        match client.look_up(id.revision(), name)? {
            Lookup::Found { commit, .. } => return Ok(commit),
            Lookup::Absent {
                commit: Some(commit),
            } => return Ok(commit),
            Lookup::Absent { commit: None } => {}
        }
    }
    Err(client.not_found())
}
