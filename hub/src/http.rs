//! Requests to one server, with redirects, retries and timeouts.

use std::sync::Arc;

use ptero_problem::problem;
use ureq::http::{HeaderMap, HeaderValue, Method, Request, Response, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use crate::retry::{self, Retries};
use crate::{Error, Hub};

const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Debug)]
pub(crate) struct Http {
    /// Only its timeouts and its listener count here.
    hub: Hub,
    /// The address that every path follows.
    base: String,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
    agent: Agent,
    /// Whether a request that fails is tried again.
    pub is_patient: bool,
}

impl Http {
    /// `None` if `base` is no web address. With `https_only`, no redirect leads to plain HTTP.
    pub fn new(hub: &Hub, base: &str, https_only: bool) -> Option<Self> {
        let endpoint: Uri = base.parse().ok()?;
        if !matches!(endpoint.scheme_str(), Some("http" | "https")) {
            return None;
        }
        let is_local = matches!(endpoint.host(), Some("localhost" | "127.0.0.1" | "[::1]"));
        let agent = Agent::config_builder()
            .user_agent(concat!("ptero/", env!("CARGO_PKG_VERSION")))
            .proxy(Proxy::try_from_env().filter(|_| !is_local))
            .tls_config(system_tls())
            .https_only(https_only)
            .http_status_as_error(false)
            .max_redirects(0)
            .build()
            .into();
        Some(Self {
            hub: hub.clone(),
            base: base.trim_end_matches('/').into(),
            endpoint,
            authorization: None,
            agent,
            is_patient: true,
        })
    }

    /// Sends `token` to the endpoint's own scheme, host and port.
    pub fn authorize(&mut self, token: &str) -> Result<(), Error> {
        self.authorization = Some(bearer(token)?);
        Ok(())
    }

    pub fn retries(&self) -> Retries<'_> {
        match self.is_patient {
            true => Retries::new(&self.hub),
            false => Retries::none(&self.hub),
        }
    }

    /// Follows redirects until `is_enough` is content with an answer's headers.
    pub fn follow(
        &self,
        method: Method,
        path: &str,
        what: &str,
        offset: u64,
        mut is_enough: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<Response<Body>, Error> {
        let base = &self.base;
        let mut address = format!("{base}/{path}");
        for _ in 0..=MAX_REDIRECTS {
            let uri: Uri = address
                .parse()
                .map_err(|error| self.network_error(what, error))?;
            let response = self.send_with_retries(&method, &uri, what, offset)?;
            let is_last = is_enough(response.headers()) || !response.status().is_redirection();
            match text(response.headers(), "location") {
                Some(location) if !is_last => address = join(&uri, location),
                _ => return Ok(response),
            }
        }
        Err(self.network_error(what, "too many redirects"))
    }

    fn send_with_retries(
        &self,
        method: &Method,
        uri: &Uri,
        what: &str,
        offset: u64,
    ) -> Result<Response<Body>, Error> {
        let mut retries = self.retries();
        loop {
            match self.send(method.clone(), uri, offset) {
                Ok(response) => {
                    let status = response.status();
                    let asked = retry::asked_wait(response.headers());
                    let problem = format!("it answered HTTP {status}");
                    if !(retry::is_transient(status) && retries.wait(what, &problem, asked)) {
                        return Ok(response);
                    }
                }
                Err(error) => {
                    let problem = explain(error);
                    if problem.contains("certificate") || !retries.wait(what, &problem, None) {
                        return Err(self.network_error(what, problem));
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

    pub fn network_error(&self, what: &str, reason: impl ToString) -> Error {
        Error::Network {
            what: what.into(),
            endpoint: self.shown_endpoint(),
            reason: reason.to_string(),
        }
    }

    /// The error for an answer whose status means no more than it does on any server.
    pub fn refusal(&self, what: &str, response: &Response<Body>) -> Error {
        match response.status().as_u16() {
            status @ 500.. => Error::Unavailable {
                what: what.into(),
                endpoint: self.shown_endpoint(),
                status,
            },
            _ => self.network_error(what, format!("it answered HTTP {}", response.status())),
        }
    }

    /// The endpoint without any password in it.
    pub fn shown_endpoint(&self) -> String {
        let authority = self.endpoint.authority().map_or("", |it| it.as_str());
        let host = authority.rsplit('@').next().unwrap_or(authority);
        self.base.replacen(authority, host, 1)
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
fn system_tls() -> TlsConfig {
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

pub(crate) fn explain(error: ureq::Error) -> String {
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

pub(crate) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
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
