//! The record of checksums that ptero's files carry as named data.
//!
//! It is a list of little-endian 64-bit XXH3 hashes: the program's (header and flatbuffer), one
//! for each segment before the record, and last that of the list itself.

use std::fmt;

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::Bytes;

/// A change of the record's layout calls for a new key.
pub(crate) const KEY: &str = "ptero.checksums.v1";
/// Large enough for whole huge pages, which are much cheaper to map.
const CHUNK_LEN: usize = 8 << 20;

/// What [`Program::verify_checksums`](crate::Program::verify_checksums) found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Checksums {
    /// The file has none, as with any file that ptero did not write.
    Absent,
    /// Every part is as it was written.
    Good,
    /// These parts have changed since they were written.
    Damaged(Vec<DamagedPart>),
}

/// A part of a file that does not match its checksum.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DamagedPart {
    /// What the part holds, in words.
    pub description: String,
    /// Where it starts in the file.
    pub offset: u64,
    /// Its length in bytes.
    pub len: u64,
}

impl fmt::Display for DamagedPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ({} bytes at offset {})",
            self.description, self.len, self.offset
        )
    }
}

pub(crate) fn record_len(hash_count: usize) -> u64 {
    (hash_count as u64 + 1) * 8
}

pub(crate) fn encode(hashes: &[u64]) -> Vec<u8> {
    let mut record: Vec<u8> = hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect();
    record.extend(xxh3_64(&record).to_le_bytes());
    record
}

/// Returns `None` if the record itself is damaged.
pub(crate) fn decode(record: &[u8], hash_count: usize) -> Option<Vec<u64>> {
    let (hashes, own) = record.split_last_chunk::<8>()?;
    let intact = record.len() as u64 == record_len(hash_count)
        && xxh3_64(hashes) == u64::from_le_bytes(*own);
    intact.then(|| {
        hashes
            .as_chunks()
            .0
            .iter()
            .map(|&word| u64::from_le_bytes(word))
            .collect()
    })
}

/// Hashes mapped bytes without keeping them resident.
pub(crate) fn hash(bytes: &Bytes) -> u64 {
    let mut hasher = Xxh3Default::new();
    for chunk in bytes.chunks_of(CHUNK_LEN) {
        hasher.update(&chunk);
        chunk.release_pages();
    }
    hasher.digest()
}
