//! Requests to the hub, and what its answers mean.
//!
//! The `hf-hub` crate (1.0) does not do this job: over HTTP it restarts a cut download and checks
//! no hash, its retries ignore `Retry-After`, and it always brings Tokio and the Xet client.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ptero_problem::problem;
use ureq::Body;
use ureq::http::{HeaderMap, Method, Response};

use crate::cache::is_plain_name;
use crate::download::RemoteFile;
use crate::http::{Http, explain, text};
use crate::repo::Kind;
use crate::{Checksum, Error, Hub, Login, RepoId, retry};

const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;
/// What Python's `quote` escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'/');

/// What the hub says of a file.
pub(crate) enum Lookup {
    Found {
        commit: String,
        etag: String,
        file: RemoteFile,
    },
    /// With a commit, the model is known to exist.
    Absent { commit: Option<String> },
}

#[derive(Clone, Debug)]
pub(crate) struct Client {
    pub http: Http,
    id: RepoId,
    login: Login,
}

impl Client {
    pub fn new(hub: &Hub, id: &RepoId) -> Result<Self, Error> {
        let mut http = Http::new(hub, &hub.endpoint, false).ok_or_else(|| {
            Error::BadSetting(problem!(
                "HF_ENDPOINT must be an address such as https://huggingface.co"
            ))
        })?;
        if let Some(token) = &hub.token {
            http.authorize(token)?;
        }
        Ok(Self {
            http,
            id: id.clone(),
            login: hub.login(),
        })
    }

    /// A data set's commit and its description, as `HfApi.dataset_info` asks for it.
    pub fn describe_data_set(&self) -> Result<(String, Vec<u8>), Error> {
        let (id, revision) = (self.id.model(), self.id.revision().replace('/', "%2F"));
        let path = match revision.as_str() {
            "main" => format!("api/datasets/{id}"),
            _ => format!("api/datasets/{id}/revision/{revision}"),
        };
        let what = self.describe("the list of files");
        let mut retries = self.http.retries();
        let json = loop {
            let mut response = self.http.follow(Method::GET, &path, &what, 0, |_| false)?;
            if response.status() == 404 && !response.headers().contains_key("x-error-code") {
                return Err(self.not_found());
            } else if !response.status().is_success() {
                return Err(self.refusal(&what, &response));
            }
            let body = response.body_mut().with_config();
            let problem = match body.limit(MAX_DESCRIPTION_BYTES).read_to_vec() {
                Ok(json) => break json,
                Err(error) => explain(error),
            };
            if !retries.wait(&what, &problem, None) {
                return Err(self.http.network_error(&what, problem));
            }
        };
        #[derive(serde::Deserialize)]
        struct Commit {
            sha: String,
        }
        match serde_json::from_slice(&json) {
            Ok(Commit { sha }) if is_plain_name(&sha) => Ok((sha, json)),
            _ => Err(self.http.network_error(&what, "the answer names no commit")),
        }
    }

    /// The repository's path on the hub.
    fn repository(&self) -> String {
        match self.id.kind() {
            Kind::Model => self.id.model().into(),
            Kind::DataSet => format!("datasets/{}", self.id.model()),
        }
    }

    fn path_of(&self, revision: &str, name: &str) -> String {
        let (revision, name) = (
            revision.replace('/', "%2F"),
            utf8_percent_encode(name, ESCAPED),
        );
        format!("{}/resolve/{revision}/{name}", self.repository())
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Lookup, Error> {
        let what = self.describe(name);
        let mut commit = None;
        let mut linked = None;
        // The hub describes a large file in the redirect to the host that stores it.
        let response = self.http.follow(
            Method::HEAD,
            &self.path_of(revision, name),
            &what,
            0,
            |headers| {
                commit = commit
                    .take()
                    .or_else(|| text(headers, "x-repo-commit").map(str::to_owned));
                linked = linked
                    .take()
                    .or_else(|| tag_and_size(headers, "x-linked-etag", "x-linked-size"));
                commit.is_some() && linked.is_some()
            },
        )?;
        let commit = commit.filter(|commit| is_plain_name(commit));
        let status = response.status();
        let code = text(response.headers(), "x-error-code");
        if status == 404 && matches!(code, None | Some("EntryNotFound")) {
            return Ok(Lookup::Absent { commit });
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(self.refusal(&what, &response));
        }
        match (
            commit,
            linked.or_else(|| tag_and_size(response.headers(), "etag", "content-length")),
        ) {
            (Some(commit), Some((etag, size))) => {
                let file = RemoteFile {
                    name: name.into(),
                    what,
                    path: self.path_of(&commit, name),
                    size,
                    checksum: Checksum::of_tag(&etag),
                };
                Ok(Lookup::Found { commit, etag, file })
            }
            _ => Err(self.http.network_error(
                &what,
                "the answer lacks the commit, tag or size that a Hugging Face hub gives",
            )),
        }
    }

    /// The error for an answer about `what` that is not the one hoped for.
    pub fn refusal(&self, what: &str, response: &Response<Body>) -> Error {
        let id = self.repository();
        let endpoint = self.http.shown_endpoint();
        let login = self.login;
        let message = text(response.headers(), "x-error-message").unwrap_or_default();
        let blames_token = message.contains("expired") || message.contains("Invalid credentials");
        match (
            text(response.headers(), "x-error-code"),
            response.status().as_u16(),
        ) {
            (_, 401) if login == Login::Sent && blames_token => Error::TokenRejected { endpoint },
            (Some("GatedRepo"), _) => Error::Gated {
                id,
                endpoint,
                login,
            },
            (Some("RevisionNotFound"), _) => Error::NoSuchRevision {
                id,
                revision: self.id.revision().into(),
            },
            (Some("RepoNotFound"), _) => self.not_found(),
            (_, status @ (401 | 403)) => Error::Denied {
                id,
                endpoint,
                status,
                login,
            },
            (_, 429) => Error::RateLimited {
                what: what.into(),
                endpoint,
                seconds: retry::asked_wait(response.headers()).map(|it| it.as_secs()),
                login,
            },
            _ => self.http.refusal(what, response),
        }
    }

    pub fn not_found(&self) -> Error {
        let id = self.id.to_string();
        let endpoint = self.http.shown_endpoint();
        let login = self.login;
        match self.id.kind() {
            Kind::Model => Error::NotFound {
                id,
                endpoint,
                login,
            },
            Kind::DataSet => Error::NoSuchDataSet {
                id,
                endpoint,
                login,
            },
        }
    }

    fn describe(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }
}

fn tag_and_size(headers: &HeaderMap, tag: &str, size: &str) -> Option<(String, u64)> {
    let tag = text(headers, tag)?
        .trim_start_matches("W/")
        .trim_matches('"');
    is_plain_name(tag).then_some((tag.into(), text(headers, size)?.parse().ok()?))
}
