//! The token, from where Hugging Face's clients keep it.

use std::path::Path;
use std::time::SystemTime;

use configparser::ini::Ini;

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Beside the saved token lies this file, with every login and when it expires.
const STORED_TOKENS: &str = "stored_tokens";

/// Whether requests carry a token, and if not, why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Login {
    /// They do.
    Sent,
    /// There is none.
    Absent,
    /// `HF_HUB_DISABLE_IMPLICIT_TOKEN` is set.
    Withheld,
    /// The one that `hf auth login` saved has expired.
    Expired,
}

impl Login {
    /// What would give access to something that the user's account may read.
    pub(crate) fn advice(self) -> &'static str {
        match self {
            Self::Sent => {
                "check that your token (HF_TOKEN) is valid and belongs to an account that has access"
            }
            Self::Absent => "set HF_TOKEN to a token of your account",
            Self::Withheld => {
                "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from being sent"
            }
            Self::Expired => "run `hf auth login` again, as your saved login has expired",
        }
    }
}

/// The token that `hf auth login` saved in `path`, or why there is none to use.
pub(crate) fn saved_token(path: &Path) -> Result<String, Login> {
    let text = ptero_files::read_text(path, MAX_FILE_BYTES).unwrap_or_default();
    match text.trim() {
        "" => Err(Login::Absent),
        token if has_expired(token, &path.with_file_name(STORED_TOKENS)) => Err(Login::Expired),
        token => Ok(token.into()),
    }
}

fn has_expired(token: &str, stored: &Path) -> bool {
    let text = ptero_files::read_text(stored, MAX_FILE_BYTES).unwrap_or_default();
    let logins = Ini::new().read(text).unwrap_or_default();
    let now = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs();
    logins.values().any(|login| {
        let field = |name| login.get(name)?.as_deref();
        let end = field("expires_at").and_then(|seconds| seconds.parse::<u64>().ok());
        field("hf_token") == Some(token) && end.is_some_and(|end| end <= now)
    })
}
