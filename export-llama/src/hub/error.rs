use std::io;
use std::path::{Path, PathBuf};

/// Why a file could not be had from the hub.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Error {
    #[error(
        "`{id}` is no folder here, and {endpoint} has no such model; check the spelling, and if the model is private, set HF_TOKEN to a token that can read it"
    )]
    NotFound { id: String, endpoint: String },
    #[error("{id} has no branch, tag or commit `{revision}`")]
    NoSuchRevision { id: String, revision: String },
    #[error("{id} is gated; accept its terms at {endpoint}/{id}, then {}", token_advice(*had_token))]
    Gated {
        id: String,
        endpoint: String,
        had_token: bool,
    },
    #[error("{endpoint} refused access to {id} (HTTP {status}); check the spelling, and if it is gated or private, ask for access at {endpoint}/{id} and {}", token_advice(*had_token))]
    Denied {
        id: String,
        endpoint: String,
        status: u16,
        had_token: bool,
    },
    #[error(
        "{what} is not in the cache, and HF_HUB_OFFLINE forbids a download; unset it, or give a local copy"
    )]
    Offline { what: String },
    #[error(
        "cannot fetch {what} from {endpoint}: {reason}; check the network, the proxy variables and HF_ENDPOINT, then run the command again: a download resumes where it stopped"
    )]
    Network {
        what: String,
        endpoint: String,
        reason: String,
    },
    #[error(
        "the download of {what} is damaged ({reason}) and was discarded; run the command again"
    )]
    Damaged { what: String, reason: String },
    #[error("the disk that holds {} is full; free some space, or set HF_HOME to a folder on another disk", path.display())]
    DiskFull { path: PathBuf },
    #[error("cannot write {}: {cause}; set HF_HOME to a folder that you can write to", path.display())]
    Cache { path: PathBuf, cause: io::Error },
    #[error("{0}")]
    BadSetting(String),
    #[error(
        "this build cannot download {id}; add the feature `hub` of ptero-export-llama, or give the model's folder"
    )]
    NotBuiltIn { id: String },
    #[error(
        "{endpoint} limits the rate of requests, and refused {what}; wait {}, {}",
        seconds.map_or("a few minutes".into(), |it| format!("{it} s")),
        if *had_token { "then run the command again" } else { "or set HF_TOKEN, which raises the limit" }
    )]
    RateLimited {
        what: String,
        endpoint: String,
        seconds: Option<u64>,
        had_token: bool,
    },
    #[error(
        "{endpoint} is in trouble and keeps answering HTTP {status} for {what}; run the command again later: a download resumes where it stopped"
    )]
    Unavailable {
        what: String,
        endpoint: String,
        status: u16,
    },
    #[error(
        "{} is not the hub's file, as its git hash differs, and {reason}; delete it and download it again, or give a folder with your own files",
        path.display()
    )]
    Altered { path: PathBuf, reason: String },
    #[error(
        "`{id}` is no file here, and {endpoint} has no such data set; check the spelling, and if it is private, set HF_TOKEN to a token that can read it"
    )]
    NoSuchDataSet { id: String, endpoint: String },
    #[error("the data set {id} {reason}")]
    DataSet { id: String, reason: String },
}

fn token_advice(had_token: bool) -> &'static str {
    if had_token {
        "check that your token (HF_TOKEN) is valid and belongs to that account"
    } else {
        "set HF_TOKEN to a token of your account"
    }
}

impl Error {
    pub(super) fn cache(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::DiskFull { path: path.into() }
            }
            _ => Self::Cache {
                path: path.into(),
                cause,
            },
        }
    }
}
