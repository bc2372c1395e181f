//! Downloads one file, whole and checked or not at all.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use ureq::Body;
use ureq::http::{Method, Response};

use crate::hash::Hasher;
use crate::http::{Http, text};
use crate::{Checksum, Error, Progress};

const BUFFER_BYTES: usize = 256 << 10;
const LOCK_POLL: Duration = Duration::from_millis(200);

pub(crate) struct RemoteFile {
    /// What a progress bar calls it.
    pub name: String,
    /// What an error calls it.
    pub what: String,
    /// Its path on the server.
    pub path: String,
    pub size: u64,
    pub checksum: Option<Checksum>,
}

pub(crate) struct Download<'a> {
    pub http: &'a Http,
    pub file: &'a RemoteFile,
    /// Explains an answer that does not hold the file.
    pub refusal: &'a dyn Fn(&Response<Body>) -> Error,
    pub progress: Progress<'a>,
}

impl Download<'_> {
    /// Makes `target` the file, unless it is already. Writers of `target` all hold `lock`.
    pub fn to(&self, target: &Path, lock: &File) -> Result<(), Error> {
        let RemoteFile {
            name,
            size,
            checksum,
            ..
        } = self.file;
        let partial = target.with_added_extension("incomplete");
        // While another process downloads, its progress is ours. Without locks, the hash still guards.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            (self.progress)(name, length(&partial).unwrap_or(0).min(*size), *size);
            sleep(LOCK_POLL);
        }
        if length(target) == Some(*size) && checksum.as_ref().is_none_or(|it| !it.refutes(target)) {
            return Ok(());
        }
        let mut transfer = Transfer::resume(self, &partial)?;
        if let Err(error) = transfer.complete() {
            // What can be resumed is kept, unless it fills the disk.
            if transfer.done == 0 || matches!(error, Error::Damaged { .. } | Error::DiskFull { .. })
            {
                _ = fs::remove_file(&partial);
            }
            return Err(error);
        }
        fs::rename(&partial, target).map_err(Error::cache(target))
    }

    /// The file from `offset` on, or from its start if the server ignores ranges, and which.
    fn get(&self, offset: u64) -> Result<(u64, Body), Error> {
        let RemoteFile { path, what, .. } = self.file;
        let response = self
            .http
            .follow(Method::GET, path, what, offset, |_| false)?;
        let range = text(response.headers(), "content-range").unwrap_or_default();
        match response.status().as_u16() {
            200 => Ok((0, response.into_body())),
            206 if range.starts_with(&format!("bytes {offset}-")) => {
                Ok((offset, response.into_body()))
            }
            _ => Err((self.refusal)(&response)),
        }
    }

    fn hasher(&self) -> Hasher {
        Hasher::new(self.file.checksum.clone(), self.file.size)
    }

    fn damaged(&self, reason: &str) -> Error {
        Error::Damaged {
            what: self.file.what.clone(),
            reason: reason.into(),
        }
    }
}

fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

/// The part of a download that is on the disk.
struct Transfer<'a> {
    download: &'a Download<'a>,
    path: &'a Path,
    output: File,
    done: u64,
    hasher: Hasher,
}

impl<'a> Transfer<'a> {
    fn resume(download: &'a Download<'a>, path: &'a Path) -> Result<Self, Error> {
        let output = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .map_err(Error::cache(path))?;
        let mut hasher = download.hasher();
        let earlier = length(path).filter(|&length| length <= download.file.size);
        let mut earlier = (&output).take(earlier.unwrap_or(0));
        let done = io::copy(&mut earlier, &mut hasher).map_err(Error::cache(path))?;
        let mut transfer = Self {
            download,
            path,
            output,
            done,
            hasher,
        };
        if length(path) != Some(done) {
            transfer.restart()?;
        }
        Ok(transfer)
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.done = 0;
        self.hasher = self.download.hasher();
        self.output.set_len(0).map_err(Error::cache(self.path))
    }

    fn complete(&mut self) -> Result<(), Error> {
        let Download {
            http,
            file,
            progress,
            ..
        } = self.download;
        progress(&file.name, self.done, file.size);
        let mut furthest = self.done;
        let mut retries = http.retries();
        while self.done < file.size {
            let Some(problem) = self.request_the_rest()? else {
                break;
            };
            if self.done > furthest {
                furthest = self.done;
                retries = http.retries();
            } else if !retries.wait(&file.what, &problem, None) {
                return Err(http.network_error(&file.what, problem));
            }
        }
        if let Some(hash) = self.hasher.mismatch() {
            let reason = format!("its {hash} is not the published one");
            return Err(self.download.damaged(&reason));
        }
        self.output.sync_all().map_err(Error::cache(self.path))
    }

    /// Returns how the answer broke off, if it did.
    fn request_the_rest(&mut self) -> Result<Option<String>, Error> {
        let RemoteFile { name, size, .. } = self.download.file;
        let (start, body) = self.download.get(self.done)?;
        if start != self.done {
            self.restart()?;
        }
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let done = self.done;
            let count = match body.read(&mut buffer) {
                Ok(0) => {
                    return Ok((done < *size).then(|| format!("it sent {done} of {size} bytes")));
                }
                Ok(count) => count,
                Err(error) => {
                    return Ok(Some(format!(
                        "it stopped after {done} of {size} bytes ({error})"
                    )));
                }
            };
            if done + count as u64 > *size {
                return Err(self.download.damaged("it is longer than the server states"));
            }
            self.output
                .write_all(&buffer[..count])
                .map_err(Error::cache(self.path))?;
            self.hasher.update(&buffer[..count]);
            self.done += count as u64;
            (self.download.progress)(name, self.done, *size);
        }
    }
}
