//! Who may call the server.

use std::net::IpAddr;

use hyper::header::{AUTHORIZATION, HOST, HeaderValue, ORIGIN};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, StatusCode};

use super::error::ApiError;

pub(super) struct Guard {
    pub api_key: Option<String>,
    pub origins: Vec<String>,
    pub hosts: Vec<String>,
}

impl Guard {
    /// Keeps web pages out, and returns the origin of one that is allowed.
    ///
    /// A browser names the page's origin whenever it posts or lets the page read the answer. A page
    /// that has rebound its own name to this machine is of the same origin, but its name is in `Host`.
    pub fn check_caller(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let refuse = |what: &str, value: &HeaderValue| {
            let message = format!(
                "the {what} {value:?} is not allowed; start the server with --allow-{what}"
            );
            Err(ApiError::new(StatusCode::FORBIDDEN, message).code(&format!("{what}_not_allowed")))
        };
        if let Some(host) = headers.get_all(HOST).iter().find(|host| !self.is_own(host)) {
            return refuse("host", host);
        }
        let is_allowed = |origin| lists(&self.origins, origin);
        match headers.get(ORIGIN) {
            Some(origin) if !origin.to_str().is_ok_and(is_allowed) => refuse("origin", origin),
            origin => Ok(origin.cloned()),
        }
    }

    pub fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(key) = &self.api_key else {
            return Ok(());
        };
        let header = headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let given = header.and_then(|header| header.split_at_checked("Bearer ".len()));
        let is_right = given.is_some_and(|(scheme, given)| {
            // Every byte is compared, so that the time tells nothing of the key's beginning.
            let difference = given
                .iter()
                .zip(key.bytes())
                .fold(0, |sum, (a, b)| sum | (a ^ b));
            scheme.eq_ignore_ascii_case(b"Bearer ") && given.len() == key.len() && difference == 0
        });
        is_right.then_some(()).ok_or_else(|| {
            let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key")
        })
    }

    fn is_own(&self, host: &HeaderValue) -> bool {
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host();
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || name.eq_ignore_ascii_case("localhost")
                || lists(&self.hosts, name)
        })
    }
}

fn lists(allowed: &[String], name: &str) -> bool {
    (allowed.iter()).any(|it| it == "*" || it.trim_end_matches('/').eq_ignore_ascii_case(name))
}
