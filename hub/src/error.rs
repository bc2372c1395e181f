use std::io;
use std::path::{Path, PathBuf};

use ptero_problem::{Explain, Problem, problem};

use crate::Login;

/// Why a file could not be had from the hub.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// The hub has no such model, or shows it only to others.
    NotFound {
        id: String,
        endpoint: String,
        login: Login,
    },
    /// The hub has no such data set, or shows it only to others.
    NoSuchDataSet {
        id: String,
        endpoint: String,
        login: Login,
    },
    /// The repository has no such branch, tag or commit.
    NoSuchRevision { id: String, revision: String },
    /// The repository's terms have not been accepted.
    Gated {
        id: String,
        endpoint: String,
        login: Login,
    },
    /// The hub refused access, and gave no reason.
    Denied {
        id: String,
        endpoint: String,
        status: u16,
        login: Login,
    },
    /// The hub says that the token is not valid.
    TokenRejected { endpoint: String },
    /// The cache lacks the file, and the settings forbid a download.
    Offline { what: String },
    /// The server could not be reached, or its answer made no sense.
    Network {
        what: String,
        endpoint: String,
        reason: String,
    },
    /// The server asks for a longer wait than is reasonable.
    RateLimited {
        what: String,
        endpoint: String,
        seconds: Option<u64>,
        login: Login,
    },
    /// The server keeps failing.
    Unavailable {
        what: String,
        endpoint: String,
        status: u16,
    },
    /// A download does not have its stated hash or size.
    Damaged { what: String, reason: String },
    /// A cached file does not have its recorded hash, and cannot be fetched again.
    Altered {
        path: PathBuf,
        blob: PathBuf,
        hash: &'static str,
    },
    /// The cache's disk is full.
    DiskFull { path: PathBuf },
    /// The cache cannot be written.
    Cache { path: PathBuf, cause: io::Error },
    /// The endpoint or the token is malformed.
    BadSetting(Problem),
    /// The crate was built without its feature `download`.
    NotBuiltIn { id: String },
    /// A data set lacks the configuration, the split or the files that were asked for.
    DataSet { id: String, reason: Box<Problem> },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::NotFound {
                id,
                endpoint,
                login,
            } => problem!(
                "`{id}` is no folder here, and {endpoint} has no such model";
                "check the spelling, and if the model is private, ", login.advice()
            ),
            Self::NoSuchDataSet {
                id,
                endpoint,
                login,
            } => problem!(
                "`{id}` is no file here, and {endpoint} has no such data set";
                "check the spelling, and if it is private, ", login.advice()
            ),
            Self::NoSuchRevision { id, revision } => {
                problem!("{id} has no branch, tag or commit `{revision}`")
            }
            Self::Gated {
                id,
                endpoint,
                login,
            } => problem!(
                "{id} is gated";
                "accept its terms at {endpoint}/{id}, then ", login.advice()
            ),
            Self::Denied {
                id,
                endpoint,
                status,
                login,
            } => problem!(
                "{endpoint} refused access to {id} (HTTP {status})";
                "check the spelling, and if it is gated or private, ask for access at {endpoint}/{id} and ",
                login.advice()
            ),
            Self::TokenRejected { endpoint } => problem!(
                "{endpoint} rejects your token, which has expired or was revoked";
                "run `hf auth login` again or, if HF_TOKEN is set, give it a new token"
            ),
            Self::Offline { what } => problem!(
                "{what} is not in the cache, and HF_HUB_OFFLINE forbids a download";
                "unset it, or give a local copy"
            ),
            Self::Network {
                what,
                endpoint,
                reason,
            } => problem!(
                "cannot fetch {what} from {endpoint}: {reason}";
                "check the network, the proxy variables and HF_ENDPOINT, then run the command again: {RESUMES}"
            ),
            Self::RateLimited {
                what,
                endpoint,
                seconds,
                login,
            } => {
                let wait = seconds.map_or("a few minutes".into(), |it| format!("{it} s"));
                let then = match login {
                    Login::Sent => "then run the command again".into(),
                    other => format!("or {}; a login raises the limit", other.advice()),
                };
                problem!(
                    "{endpoint} limits the rate of requests, and refused {what}";
                    "wait {wait}, {then}"
                )
            }
            Self::Unavailable {
                what,
                endpoint,
                status,
            } => problem!(
                "{endpoint} is in trouble and keeps answering HTTP {status} for {what}";
                "run the command again later: {RESUMES}"
            ),
            Self::Damaged { what, reason } => problem!(
                "the download of {what} is damaged ({reason}) and was discarded";
                "run the command again"
            ),
            Self::Altered { path, blob, hash } => problem!(
                path.display(), " is damaged or was changed: its {hash} is not the one that the hub's cache records";
                "delete ", blob.display(), " and download it again, or give a folder with your own files"
            ),
            Self::DiskFull { path } => problem!(
                "the disk that holds ", path.display(), " is full";
                "free some space, or set HF_HOME to a folder on another disk"
            ),
            Self::Cache { path, cause } => problem!(
                "cannot write ", path.display(), ": {cause}";
                "set HF_HOME to a folder that you can write to"
            ),
            Self::BadSetting(problem) => problem.clone(),
            Self::NotBuiltIn { id } => problem!(
                "this build cannot download {id}";
                "add the feature `download` of ptero-hub (`hub` in ptero-export-llama), or give a local copy"
            ),
            Self::DataSet { id, reason } => reason.clone().after(format!("the data set {id} ")),
        }
    }
}

const RESUMES: &str = "a download resumes where it stopped";

impl Error {
    pub(crate) fn cache(path: &Path) -> impl Fn(io::Error) -> Self {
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
