//! The blob: a header, the graphs of all methods, and the constants that they share.
//!
//! | Bytes | Holds, little-endian |
//! |---|---|
//! | 0..8 | `PTEROCPU` |
//! | 8..12 | The format's version |
//! | 12..16 | The length of the graphs |
//! | 16..24 | Their XXH3 hash |
//! | 24.. | The graphs, as postcard encodes a list of [`Net`] |
//! | From the next multiple of 64 | The constants |

use xxhash_rust::xxh3::xxh3_64;

use super::{ALIGNMENT, Net};
use crate::Error;

const MAGIC: &[u8; 8] = b"PTEROCPU";
pub const VERSION: u32 = 1;
const HEADER_LEN: usize = 24;
/// Over a hundred times what a decoder of 30 layers takes.
const MAX_GRAPHS_LEN: usize = 16 << 20;

/// All that comes before the constants, or `None` if the graphs are too large.
#[cfg(feature = "export")]
pub fn encode(nets: &[Net]) -> Option<Vec<u8>> {
    let graphs = postcard::to_allocvec(nets).ok()?;
    (graphs.len() <= MAX_GRAPHS_LEN).then(|| seal(&graphs))
}

/// Puts the header before encoded graphs, and the padding after them.
#[cfg(feature = "export")]
pub fn seal(graphs: &[u8]) -> Vec<u8> {
    let (len, hash) = (
        (graphs.len() as u32).to_le_bytes(),
        xxh3_64(graphs).to_le_bytes(),
    );
    let mut head = [&MAGIC[..], &VERSION.to_le_bytes(), &len, &hash, graphs].concat();
    head.resize(head.len().next_multiple_of(ALIGNMENT), 0);
    head
}

/// The checked graph of `method`, and where in `blob` the constants start.
pub fn decode(blob: &[u8], method: &str) -> Result<(Net, usize), Error> {
    let cut_short = || Error::damaged("its CPU blob is cut short");
    let (magic, rest) = blob.split_first_chunk().ok_or_else(cut_short)?;
    let (version, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    let (len, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    let (hash, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
    if magic != MAGIC {
        return Err(Error::damaged("its CPU blob has no header"));
    }
    let (found, supported) = (u32::from_le_bytes(*version), VERSION);
    if found != supported {
        return Err(Error::Version { found, supported });
    }
    let len = u32::from_le_bytes(*len) as usize;
    let graphs = rest.get(..len).ok_or_else(cut_short)?;
    if len > MAX_GRAPHS_LEN || xxh3_64(graphs) != u64::from_le_bytes(*hash) {
        return Err(Error::damaged("its graphs do not match their checksum"));
    }
    let nets: Vec<Net> = postcard::from_bytes(graphs)
        .map_err(|cause| Error::damaged(format!("its graphs cannot be read: {cause}")))?;
    let net = nets.into_iter().find(|net| net.method == method);
    let net = net.ok_or_else(|| Error::damaged(format!("it has no graph for `{method}`")))?;
    let start = (HEADER_LEN + len).next_multiple_of(ALIGNMENT);
    net.check(blob.len().checked_sub(start).ok_or_else(cut_short)?)?;
    Ok((net, start))
}
