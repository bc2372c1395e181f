//! The settings that Hugging Face's clients take from the environment.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use crate::login::{Login, saved_token};

const NO_IMPLICIT_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";
const MAX_TIMEOUT_SECONDS: u64 = 600;

/// Which hub to ask, and where to keep its files.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The hub's address (`HF_ENDPOINT`).
    pub endpoint: String,
    /// The cache (`HF_HUB_CACHE`, else `hub` under `HF_HOME`).
    pub cache: PathBuf,
    /// The access token (`HF_TOKEN`, else the file that `hf auth login` writes). It is sent only
    /// to the endpoint's own scheme, host and port. There is none by default if the saved login has
    /// expired, or if `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
    pub token: Option<String>,
    /// Whether to use nothing but the cache (`HF_HUB_OFFLINE`).
    pub offline: bool,
    /// How long the hub may stay silent when asked about a file (`HF_HUB_ETAG_TIMEOUT`).
    pub lookup_timeout: Duration,
    /// How long a download may stall (`HF_HUB_DOWNLOAD_TIMEOUT`).
    pub download_timeout: Duration,
    /// The pause before the first of five retries. It doubles up to eight times as much.
    pub retry_pause: Duration,
    /// Hears what a user should know, such as that a request will be retried. By default nobody does.
    pub notify: fn(&str),
    /// Why there is no token, if there is none.
    without_token: Login,
}

impl Hub {
    /// The settings in this process's environment.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var_os(name))
    }

    /// The settings in any set of variables. An empty value counts as none.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let value = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| Some(value(name)?.to_string_lossy().trim().to_owned());
        let home = value("HOME")
            .map(PathBuf::from)
            .or_else(env::home_dir)
            .unwrap_or_default();
        let path = |name: &str| {
            let path = PathBuf::from(value(name)?);
            Some(
                path.strip_prefix("~")
                    .map_or_else(|_| path.clone(), |rest| home.join(rest)),
            )
        };
        let seconds = |name, default: u64| {
            let stated = text(name).and_then(|seconds| seconds.parse().ok());
            Duration::from_secs(stated.unwrap_or(default).clamp(1, MAX_TIMEOUT_SECONDS))
        };
        let is_on = |name| {
            text(name).is_some_and(|flag| {
                ["1", "on", "yes", "true"].contains(&flag.to_lowercase().as_str())
            })
        };

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache"));
        let hf_home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = match given.filter(|token| !token.is_empty()) {
            _ if is_on(NO_IMPLICIT_TOKEN) => Err(Login::Withheld),
            Some(token) => Ok(token),
            None => saved_token(&path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"))),
        };
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or_else(|| hf_home.join("hub")),
            without_token: token.as_ref().err().copied().unwrap_or(Login::Absent),
            token: token.ok(),
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            lookup_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            retry_pause: Duration::from_secs(1),
            notify: |_| {},
        }
    }

    /// The default settings, with no token.
    pub(crate) fn anonymous() -> Self {
        Self::from_variables(|name| (name == NO_IMPLICIT_TOKEN).then(|| "1".into()))
    }

    /// Whether requests carry a token, and if not, why.
    pub fn login(&self) -> Login {
        match self.token {
            Some(_) => Login::Sent,
            None => self.without_token,
        }
    }
}

impl Default for Hub {
    fn default() -> Self {
        Self::from_env()
    }
}

/// Leaves the token out.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub")
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}
