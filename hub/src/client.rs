//! Requests to the hub, and what its answers mean.
//!
//! The `hf-hub` crate (1.0) does not do this job: over HTTP it restarts a cut download and checks
//! no hash, its retries ignore `Retry-After`, and it always brings Tokio and the Xet client.

use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ptero_problem::problem;
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::cache::is_plain_name;
use crate::repo::Kind;
use crate::retry::{self, Retries};
use crate::{Error, Hub, RepoId};

const MAX_REDIRECTS: usize = 10;
const MAX_DESCRIPTION_BYTES: u64 = 64 << 20;
/// What Python's `quote` escapes.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~')
    .remove(b'/');
/// What stands for a file's name in the messages about a description.
const DESCRIPTION: &str = "the list of files";

/// What the hub says of a file.
pub(crate) enum Lookup {
    Found(RemoteFile),
    /// With a commit, the model is known to exist.
    Absent {
        commit: Option<String>,
    },
}

pub(crate) struct RemoteFile {
    pub name: String,
    pub commit: String,
    pub etag: String,
    pub size: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Client {
    hub: Hub,
    id: RepoId,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
    agent: Agent,
    /// Off while the cache can stand in for the hub.
    pub is_patient: bool,
}

impl Client {
    pub fn new(hub: &Hub, id: &RepoId) -> Result<Self, Error> {
        let endpoint: Option<Uri> = hub.endpoint.parse().ok();
        let endpoint = endpoint
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")))
            .ok_or_else(|| {
                Error::BadSetting(
                    "HF_ENDPOINT must be an address such as https://huggingface.co".into(),
                )
            })?;
        let authorization = hub.token.as_deref().map(bearer).transpose()?;
        let is_local = matches!(endpoint.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let agent = Agent::config_builder()
            .user_agent(concat!("ptero/", env!("CARGO_PKG_VERSION")))
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .tls_config(system_tls())
            .http_status_as_error(false)
            .max_redirects(0)
            .build()
            .into();
        Ok(Self {
            hub: hub.clone(),
            id: id.clone(),
            endpoint,
            authorization,
            agent,
            is_patient: true,
        })
    }

    pub fn retries(&self) -> Retries<'_> {
        match self.is_patient {
            true => Retries::new(&self.hub),
            false => Retries::none(&self.hub),
        }
    }

    /// A data set's commit and its description, as `HfApi.dataset_info` asks for it.
    pub fn describe_data_set(&self) -> Result<(String, Vec<u8>), Error> {
        let (id, revision) = (self.id.model(), self.id.revision().replace('/', "%2F"));
        let path = match revision.as_str() {
            "main" => format!("api/datasets/{id}"),
            _ => format!("api/datasets/{id}/revision/{revision}"),
        };
        let mut retries = self.retries();
        let json = loop {
            let mut response = self.follow(Method::GET, &path, DESCRIPTION, 0, |_| false)?;
            if !response.status().is_success() {
                return Err(self.refusal(DESCRIPTION, &response));
            }
            let body = response.body_mut().with_config();
            let problem = match body.limit(MAX_DESCRIPTION_BYTES).read_to_vec() {
                Ok(json) => break json,
                Err(error) => explain(error),
            };
            if !retries.wait(&self.describe(DESCRIPTION), &problem, None) {
                return Err(self.network_error(DESCRIPTION, problem));
            }
        };
        #[derive(serde::Deserialize)]
        struct Commit {
            sha: String,
        }
        match serde_json::from_slice(&json) {
            Ok(Commit { sha }) if is_plain_name(&sha) => Ok((sha, json)),
            _ => Err(self.network_error(DESCRIPTION, "the answer names no commit")),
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
        let (mut commit, mut linked) = (None, None);
        // The hub describes a large file in the redirect to the host that stores it.
        let response = self.follow(
            Method::HEAD,
            &self.path_of(revision, name),
            name,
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
            return Err(self.refusal(name, &response));
        }
        match (
            commit,
            linked.or_else(|| tag_and_size(response.headers(), "etag", "content-length")),
        ) {
            (Some(commit), Some((etag, size))) => Ok(Lookup::Found(RemoteFile {
                name: name.into(),
                commit,
                etag,
                size,
            })),
            _ => Err(self.network_error(
                name,
                "the answer lacks the commit, tag or size that a Hugging Face hub gives",
            )),
        }
    }

    /// The file from `offset` on, or from its start if the server ignores ranges, and which.
    pub fn get(&self, file: &RemoteFile, offset: u64) -> Result<(u64, Body), Error> {
        let path = self.path_of(&file.commit, &file.name);
        let response = self.follow(Method::GET, &path, &file.name, offset, |_| false)?;
        let range = text(response.headers(), "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.starts_with(&format!("bytes {offset}-")) => {
                Ok((offset, response.into_body()))
            }
            _ => Err(self.refusal(&file.name, &response)),
        }
    }

    /// Follows redirects until `is_enough` is content with an answer's headers.
    fn follow(
        &self,
        method: Method,
        path: &str,
        name: &str,
        offset: u64,
        mut is_enough: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<Response<Body>, Error> {
        let base = self.hub.endpoint.trim_end_matches('/');
        let mut address = format!("{base}/{path}");
        for _ in 0..=MAX_REDIRECTS {
            let uri: Uri = address
                .parse()
                .map_err(|error| self.network_error(name, error))?;
            let response = self.send_with_retries(&method, &uri, name, offset)?;
            let is_last = is_enough(response.headers()) || !response.status().is_redirection();
            match text(response.headers(), "location") {
                Some(location) if !is_last => address = join(&uri, location),
                _ => return Ok(response),
            }
        }
        Err(self.network_error(name, "too many redirects"))
    }

    fn send_with_retries(
        &self,
        method: &Method,
        uri: &Uri,
        name: &str,
        offset: u64,
    ) -> Result<Response<Body>, Error> {
        let (what, mut retries) = (self.describe(name), self.retries());
        loop {
            match self.send(method.clone(), uri, offset) {
                Ok(response) => {
                    let (status, asked) =
                        (response.status(), retry::asked_wait(response.headers()));
                    let problem = format!("the hub answered HTTP {status}");
                    if !(retry::is_transient(status) && retries.wait(&what, &problem, asked)) {
                        return Ok(response);
                    }
                }
                Err(error) => {
                    let problem = explain(error);
                    if problem.contains("certificate") || !retries.wait(&what, &problem, None) {
                        return Err(self.network_error(name, problem));
                    }
                }
            }
        }
    }

    fn send(&self, method: Method, uri: &Uri, offset: u64) -> Result<Response<Body>, ureq::Error> {
        let silence = if method == Method::HEAD {
            self.hub.lookup_timeout
        } else {
            self.hub.download_timeout
        };
        let mut request = Request::builder()
            .method(method)
            .uri(uri)
            .header(header::ACCEPT_ENCODING, "identity");
        if offset > 0 {
            request = request.header(header::RANGE, format!("bytes={offset}-"));
        }
        if let Some(authorization) = &self.authorization
            && (uri.scheme(), uri.authority())
                == (self.endpoint.scheme(), self.endpoint.authority())
        {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = self
            .agent
            .configure_request(request.body(())?)
            .timeout_resolve(Some(silence))
            .timeout_connect(Some(silence))
            .timeout_send_request(Some(silence))
            .timeout_per_read(Some(silence))
            .build();
        self.agent.run(request)
    }

    fn refusal(&self, name: &str, response: &Response<Body>) -> Error {
        let (id, endpoint) = (self.repository(), self.shown_endpoint());
        let had_token = self.authorization.is_some();
        match (
            text(response.headers(), "x-error-code"),
            response.status().as_u16(),
        ) {
            (Some("GatedRepo"), _) => Error::Gated {
                id,
                endpoint,
                had_token,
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
                had_token,
            },
            (_, 404) if name == DESCRIPTION => self.not_found(),
            (_, 429) => Error::RateLimited {
                what: self.describe(name),
                endpoint,
                seconds: retry::asked_wait(response.headers()).map(|it| it.as_secs()),
                had_token,
            },
            (_, status @ 500..) => Error::Unavailable {
                what: self.describe(name),
                endpoint,
                status,
            },
            _ => self.network_error(name, format!("it answered HTTP {}", response.status())),
        }
    }

    pub fn not_found(&self) -> Error {
        let (id, endpoint) = (self.id.to_string(), self.shown_endpoint());
        match self.id.kind() {
            Kind::Model => Error::NotFound { id, endpoint },
            Kind::DataSet => Error::NoSuchDataSet { id, endpoint },
        }
    }

    pub fn network_error(&self, name: &str, reason: impl ToString) -> Error {
        Error::Network {
            what: self.describe(name),
            endpoint: self.shown_endpoint(),
            reason: reason.to_string(),
        }
    }

    pub fn describe(&self, name: &str) -> String {
        format!("{name} of {}", self.id)
    }

    /// The endpoint without any password in it.
    fn shown_endpoint(&self) -> String {
        let authority = self
            .endpoint
            .authority()
            .map_or("", |authority| authority.as_str());
        let host = authority.rsplit('@').next().unwrap_or(authority);
        self.hub
            .endpoint
            .trim_end_matches('/')
            .replacen(authority, host, 1)
    }
}

fn bearer(token: &str) -> Result<HeaderValue, Error> {
    let value = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let mut value = value
        .filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic()))
        .ok_or_else(|| {
            Error::BadSetting(problem!("the Hugging Face token has characters that no token has"; "set HF_TOKEN anew"))
        })?;
    value.set_sensitive(true);
    Ok(value)
}

/// Trusts what the system does, or what `SSL_CERT_FILE` and `SSL_CERT_DIR` name.
pub fn system_tls() -> TlsConfig {
    let roots = rustls_native_certs::load_native_certs().certs;
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but aws-lc is a large C build"
    )]
    let provider = rustls::crypto::ring::default_provider();
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .root_certs(RootCerts::from(
            roots
                .iter()
                .map(|root| Certificate::from_der(root).to_owned()),
        ))
        .build()
}

fn explain(error: ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => "it did not answer in time".into(),
        ureq::Error::Io(error) if error.to_string().contains("UnknownIssuer") => {
            "this system does not trust its certificate (SSL_CERT_FILE can name the authority's)"
                .into()
        }
        ureq::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn tag_and_size(headers: &HeaderMap, tag: &str, size: &str) -> Option<(String, u64)> {
    let tag = text(headers, tag)?
        .trim_start_matches("W/")
        .trim_matches('"');
    is_plain_name(tag).then_some((tag.into(), text(headers, size)?.parse().ok()?))
}

/// The address that a redirect from `base` leads to.
fn join(base: &Uri, location: &str) -> String {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    if location.starts_with("http://") || location.starts_with("https://") {
        location.into()
    } else if location.starts_with("//") {
        format!("{scheme}:{location}")
    } else if location.starts_with('/') {
        format!("{scheme}://{authority}{location}")
    } else {
        let (folder, _) = base.path().rsplit_once('/').unwrap_or_default();
        format!("{scheme}://{authority}{folder}/{location}")
    }
}
