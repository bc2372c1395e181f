//! One model at one commit, from the hub or from the cache.

use std::fmt;
use std::path::PathBuf;

use super::cache::{Cache, is_hex, is_plain_name};
use super::{Error, Hub, Progress};
#[cfg(feature = "hub")]
use super::{client::Client, client::Lookup, download::download};

#[cfg(not(feature = "hub"))]
type Client = std::convert::Infallible;

const DEFAULT_REVISION: &str = "main";
/// Asking for one of these, which any model has, tells the commit.
const PROBES: [&str; 2] = ["config.json", "params.json"];

/// A model's id on the hub, and a branch, tag or commit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoId {
    model: String,
    revision: String,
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
        })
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
}

impl Repo {
    /// Asks the hub for the revision's commit. If it gives none, the cached one serves.
    pub fn open(hub: &Hub, id: RepoId) -> Result<Self, Error> {
        let cache = Cache::new(&hub.cache, id.model());
        let cached = cache.commit_of(id.revision());
        if hub.offline {
            let commit = cached.ok_or_else(|| Error::Offline {
                what: id.to_string(),
            })?;
            return Ok(Self {
                id,
                commit,
                cache,
                client: Err("HF_HUB_OFFLINE is set".into()),
            });
        }
        let (commit, client) = match (connect(hub, &id), cached) {
            (Ok((commit, client)), _) => (commit, Ok(client)),
            (
                Err(Error::Network {
                    endpoint, reason, ..
                }),
                Some(commit),
            ) => (commit, Err(format!("{endpoint} is out of reach: {reason}"))),
            (
                Err(
                    error @ (Error::Gated { .. }
                    | Error::Denied { .. }
                    | Error::NotFound { .. }
                    | Error::NotBuiltIn { .. }),
                ),
                Some(commit),
            ) => (commit, Err(error.to_string())),
            (Err(error), _) => return Err(error),
        };
        Ok(Self {
            id,
            commit,
            cache,
            client,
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

    /// The path of a file at the top of the repository, after downloading it if need be.
    ///
    /// `None` means that the model has no such file or, when offline, that the cache has none.
    pub fn file(&self, name: &str, progress: Progress) -> Result<Option<PathBuf>, Error> {
        let Self {
            id,
            commit,
            cache,
            client,
        } = self;
        if !is_plain_name(name) {
            return Ok(None);
        }
        let path = match (cache.file(commit, name), client) {
            (cached, Err(_)) => return Ok(cached),
            (Some(path), _) => path,
            (None, _) if cache.is_known_absent(commit, name) => return Ok(None),
            #[cfg(not(feature = "hub"))]
            (None, Ok(client)) => match *client {},
            #[cfg(feature = "hub")]
            (None, Ok(client)) => match client.look_up(commit, name)? {
                Lookup::Found(file) => download(client, cache, &file, progress)?,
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
        self.cache.save_ref(self.id.revision(), &self.commit)
    }
}

#[cfg(not(feature = "hub"))]
fn connect(_: &Hub, id: &RepoId) -> Result<(String, Client), Error> {
    Err(Error::NotBuiltIn { id: id.to_string() })
}

/// The revision's commit, and the client that found it.
#[cfg(feature = "hub")]
fn connect(hub: &Hub, id: &RepoId) -> Result<(String, Client), Error> {
    let client = Client::new(hub, id)?;
    for name in PROBES {
        match client.look_up(id.revision(), name)? {
            Lookup::Found(file) => return Ok((file.commit, client)),
            Lookup::Absent {
                commit: Some(commit),
            } => return Ok((commit, client)),
            Lookup::Absent { commit: None } => {}
        }
    }
    Err(client.not_found())
}
