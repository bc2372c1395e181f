//! Downloads from a web server that is no hub.

use std::fs::{self, File};
use std::path::Path;

use ptero_problem::problem;
use ureq::Body;
use ureq::http::{Method, Response};

use crate::download::{Download, RemoteFile};
use crate::http::{Http, explain, text};
use crate::{Checksum, Error, Hub, Progress};

const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Any web server, such as a Maven repository. Its files are downloaded as the hub's are: a cut
/// download resumes, and a file appears whole and checked or not at all.
#[derive(Clone, Debug)]
pub struct Server(Http);

impl Server {
    /// The server whose paths follow the address `base`. It is sent no token, and a request that
    /// fails is not repeated.
    pub fn new(base: &str) -> Result<Self, Error> {
        let http = Http::new(&Hub::anonymous(), base, base.starts_with("https:"));
        let mut http = http.ok_or_else(|| {
            Error::BadSetting(problem!("the address must begin with https:// or http://"))
        })?;
        http.is_patient = false;
        Ok(Self(http))
    }

    /// The size of a file in bytes.
    pub fn size(&self, path: &str) -> Result<u64, Error> {
        let response = self.0.follow(Method::HEAD, path, path, 0, |_| false)?;
        let response = self.accept(path, response)?;
        let size = text(response.headers(), "content-length").and_then(|it| it.parse().ok());
        size.ok_or_else(|| self.0.network_error(path, "the answer states no size"))
    }

    /// The content of a small text file, or `None` if the server has no such file.
    pub fn text(&self, path: &str) -> Result<Option<String>, Error> {
        let response = self.0.follow(Method::GET, path, path, 0, |_| false)?;
        if response.status() == 404 {
            return Ok(None);
        }
        let body = self.accept(path, response)?.into_body();
        let text = body
            .into_with_config()
            .limit(MAX_TEXT_BYTES)
            .read_to_string();
        text.map(Some)
            .map_err(|error| self.0.network_error(path, explain(error)))
    }

    /// Downloads the file of this [size](Self::size) and checksum to `target`, which it replaces.
    pub fn download(
        &self,
        path: &str,
        size: u64,
        checksum: Checksum,
        target: &Path,
        progress: Progress,
    ) -> Result<(), Error> {
        let file = RemoteFile {
            name: path.rsplit('/').next().unwrap_or(path).into(),
            what: path.into(),
            path: path.into(),
            size,
            checksum: Some(checksum),
        };
        let folder = target.parent().filter(|it| !it.as_os_str().is_empty());
        let folder = folder.unwrap_or(Path::new("."));
        let lock = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        let download = Download {
            http: &self.0,
            file: &file,
            refusal: &|response| self.0.refusal(path, response),
            progress,
        };
        download.to(target, &lock.map_err(Error::cache(folder))?)
    }

    fn accept(&self, path: &str, response: Response<Body>) -> Result<Response<Body>, Error> {
        match response.status().is_success() {
            true => Ok(response),
            false => Err(self.0.refusal(path, &response)),
        }
    }
}
