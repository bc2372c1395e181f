//! Brings one blob into the cache, whole or not at all.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use crate::cache::Cache;
use crate::client::{Client, RemoteFile};
use crate::hash::{Hasher, is_altered};
use crate::{Error, Progress};

const BUFFER_BYTES: usize = 256 << 10;
const LOCK_POLL: Duration = Duration::from_millis(200);

/// Gives the file's path in its snapshot.
pub(crate) fn download(
    client: &Client,
    cache: &Cache,
    file: &RemoteFile,
    progress: Progress,
) -> Result<PathBuf, Error> {
    let blob = cache.blob(&file.etag)?;
    let partial = blob.with_file_name(format!("{}.incomplete", file.etag));
    let lock = cache.lock_file(&file.etag)?;
    // While another process downloads, its progress is ours. Without locks, the hash still guards.
    while let Err(TryLockError::WouldBlock) = lock.try_lock() {
        progress(
            &file.name,
            length(&partial).unwrap_or(0).min(file.size),
            file.size,
        );
        sleep(LOCK_POLL);
    }
    if length(&blob) != Some(file.size) || is_altered(&blob) {
        let mut transfer = Transfer::resume(client, file, &partial, progress)?;
        if let Err(error) = transfer.complete() {
            // What can be resumed is kept, unless it fills the disk.
            if transfer.done == 0 || matches!(error, Error::Damaged { .. } | Error::DiskFull { .. })
            {
                _ = fs::remove_file(&partial);
            }
            return Err(error);
        }
        fs::rename(&partial, &blob).map_err(Error::cache(&blob))?;
    }
    cache.link(&file.commit, &file.name, &file.etag)
}

fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

struct Transfer<'a> {
    client: &'a Client,
    file: &'a RemoteFile,
    progress: Progress<'a>,
    path: &'a Path,
    output: File,
    done: u64,
    hasher: Hasher,
}

impl<'a> Transfer<'a> {
    fn resume(
        client: &'a Client,
        file: &'a RemoteFile,
        path: &'a Path,
        progress: Progress<'a>,
    ) -> Result<Self, Error> {
        let output = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(path)
            .map_err(Error::cache(path))?;
        let mut hasher = Hasher::new(&file.etag, file.size);
        let earlier = length(path)
            .filter(|&length| length <= file.size)
            .unwrap_or(0);
        let done =
            io::copy(&mut (&output).take(earlier), &mut hasher).map_err(Error::cache(path))?;
        let mut transfer = Self {
            client,
            file,
            progress,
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
        (self.done, self.hasher) = (0, Hasher::new(&self.file.etag, self.file.size));
        self.output.set_len(0).map_err(Error::cache(self.path))
    }

    fn complete(&mut self) -> Result<(), Error> {
        (self.progress)(&self.file.name, self.done, self.file.size);
        let (client, name) = (self.client, &self.file.name);
        let (mut furthest, mut retries) = (self.done, client.retries());
        while self.done < self.file.size {
            let Some(problem) = self.request_the_rest()? else {
                break;
            };
            if self.done > furthest {
                (furthest, retries) = (self.done, client.retries());
            } else if !retries.wait(&client.describe(name), &problem, None) {
                return Err(client.network_error(name, problem));
            }
        }
        if let Some(hash) = self.hasher.mismatch(&self.file.etag) {
            return Err(self.damaged(&format!("its {hash} is not the one that the hub states")));
        }
        self.output.sync_all().map_err(Error::cache(self.path))
    }

    /// Returns how the answer broke off, if it did.
    fn request_the_rest(&mut self) -> Result<Option<String>, Error> {
        let RemoteFile { name, size, .. } = self.file;
        let (start, body) = self.client.get(self.file, self.done)?;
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
                return Err(self.damaged("it is longer than the hub states"));
            }
            self.output
                .write_all(&buffer[..count])
                .map_err(Error::cache(self.path))?;
            self.hasher.update(&buffer[..count]);
            self.done += count as u64;
            (self.progress)(name, self.done, *size);
        }
    }

    fn damaged(&self, reason: &str) -> Error {
        Error::Damaged {
            what: self.client.describe(&self.file.name),
            reason: reason.into(),
        }
    }
}
