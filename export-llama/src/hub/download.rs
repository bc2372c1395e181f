//! Brings one blob into the cache, whole or not at all.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::client::{Client, RemoteFile};
use super::{Error, Progress};

const BUFFER_BYTES: usize = 256 << 10;
/// How many requests in a row may bring nothing new.
const MAX_FRUITLESS_TRIES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(200);

/// Gives the file's path in its snapshot.
pub(super) fn download(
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
        sleep(PAUSE);
    }
    if length(&blob) != Some(file.size) {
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
    hasher: Sha256,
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
        let mut hasher = Sha256::new();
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
        (self.done, self.hasher) = (0, Sha256::new());
        self.output.set_len(0).map_err(Error::cache(self.path))
    }

    fn complete(&mut self) -> Result<(), Error> {
        (self.progress)(&self.file.name, self.done, self.file.size);
        let (mut furthest, mut fruitless) = (self.done, 0);
        while self.done < self.file.size {
            match self.request_the_rest() {
                Err(Error::Network { .. }) if self.done > furthest => {
                    (furthest, fruitless) = (self.done, 0)
                }
                Err(Error::Network { .. }) if fruitless + 1 < MAX_FRUITLESS_TRIES => {
                    fruitless += 1;
                    sleep(PAUSE * fruitless);
                }
                result => result?,
            }
        }
        let hash = format!("{:x}", self.hasher.finalize_reset());
        if self.file.sha256().is_some_and(|expected| expected != hash) {
            return Err(self.damaged("its SHA-256 is not the one that the hub states"));
        }
        self.output.sync_all().map_err(Error::cache(self.path))
    }

    fn request_the_rest(&mut self) -> Result<(), Error> {
        let RemoteFile { name, size, .. } = self.file;
        let (start, body) = self.client.get(self.file, self.done)?;
        if start != self.done {
            self.restart()?;
        }
        let mut body = body.into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = body.read(&mut buffer).map_err(|error| {
                self.client.network_error(
                    name,
                    format!("it stopped after {} of {size} bytes ({error})", self.done),
                )
            })?;
            if count == 0 && self.done == *size {
                return Ok(());
            } else if count == 0 {
                return Err(self
                    .client
                    .network_error(name, format!("it sent {} of {size} bytes", self.done)));
            } else if self.done + count as u64 > *size {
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
