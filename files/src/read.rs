//! Reads that stop at a limit.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// Reads a file of at most `limit` bytes. A longer one gives [`ErrorKind::FileTooLarge`].
pub fn read(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    if file.metadata()?.len() > limit {
        return Err(too_large(limit));
    }
    // A pipe reports no size, so the read is bounded as well.
    read_from(file, limit)
}

/// Reads a stream of at most `limit` bytes. A longer one gives [`ErrorKind::FileTooLarge`].
pub fn read_from(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = source
        .take(limit.saturating_add(1))
        .read_to_end(&mut bytes)?;
    if length as u64 > limit {
        return Err(too_large(limit));
    }
    Ok(bytes)
}

fn too_large(limit: u64) -> io::Error {
    let cause = format!("it is over the limit of {limit} bytes");
    io::Error::new(ErrorKind::FileTooLarge, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_endless_stream_is_refused() {
        let error = read_from(io::repeat(0), 1000).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::FileTooLarge);
        assert_eq!(read_from(&b"abc"[..], u64::MAX).unwrap(), b"abc");
    }
}
