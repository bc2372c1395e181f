//! The wrappers that ExecuTorch has put around a context binary or a DLC.

use std::collections::BTreeSet;

use memchr::memmem;

use crate::sdk::find_build_id;
use crate::{Error, Result, Spec, SpecLayout};

const MAGIC: u32 = 0x5678_abcd;
const QCIR_MAGIC: u32 = 0x1234_abcd;
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
const SHORT_HEADER: usize = 20;
const PADDED_HEADER: usize = 256;

/// What is around the context binary in a delegate's blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wrapper {
    /// Nothing: ExecuTorch 0.4.
    Bare,
    /// A FlatBuffer with a signature: ExecuTorch 0.5.
    FlatBuffer,
    /// A header of 20 bytes: ExecuTorch 0.6 to 1.1.
    ShortHeader,
    /// The same header, padded to 256 bytes: ExecuTorch 1.2 and later.
    PaddedHeader,
}

pub(crate) struct Blob<'a> {
    pub wrapper: Wrapper,
    /// A context binary, or a DLC.
    pub binary: &'a [u8],
}

impl<'a> Blob<'a> {
    /// Finds the context binary or the DLC. Reads only a few pages.
    pub fn open(bytes: &'a [u8], spec: &Spec) -> Result<Self> {
        let prepare_on_device = spec.prepare_on_device;
        let is_older_than_dlc = spec.layout == SpecLayout::GraphName;
        let blob = match u32_at(bytes, 0) {
            Some(MAGIC) => Self::behind_header(bytes)?,
            Some(QCIR_MAGIC) => return Err(Error::Qcir),
            _ => match flatbuffer_data(bytes)
                .filter(|_| !is_context_binary(bytes) && !bytes.starts_with(ZIP_MAGIC))
            {
                Some(binary) => Self {
                    wrapper: Wrapper::FlatBuffer,
                    binary,
                },
                None => Self {
                    wrapper: Wrapper::Bare,
                    binary: bytes,
                },
            },
        };
        if is_context_binary(blob.binary) {
            blob.metadata_len()?;
            Ok(blob)
        } else if blob.is_dlc() {
            let chips = compiled_chips(blob.binary)?;
            match prepare_on_device || chips.is_empty() {
                true => Ok(blob),
                false => Err(Error::SeveralChips { chips }),
            }
        } else if prepare_on_device && is_older_than_dlc {
            Err(Error::Qcir)
        } else {
            Err(Error::BadBlob(
                "it does not start like a context binary".into(),
            ))
        }
    }

    /// Whether this is a graph to be prepared on the device. Such a one is a ZIP archive.
    pub fn is_dlc(&self) -> bool {
        self.binary.starts_with(ZIP_MAGIC)
    }

    /// Both headers have the same magic number, so the size tells them apart.
    fn behind_header(bytes: &'a [u8]) -> Result<Self> {
        let size =
            u64_at(bytes, 12).ok_or_else(|| Error::BadBlob("its header is cut short".into()))?;
        match (bytes.len() as u64)
            .checked_sub(size)
            .map(|header| header as usize)
        {
            Some(SHORT_HEADER) => Ok(Self {
                wrapper: Wrapper::ShortHeader,
                binary: &bytes[SHORT_HEADER..],
            }),
            Some(PADDED_HEADER) => Ok(Self {
                wrapper: Wrapper::PaddedHeader,
                binary: &bytes[PADDED_HEADER..],
            }),
            _ => Err(Error::BadBlob(format!(
                "its header announces {size} bytes, and it has {}",
                bytes.len()
            ))),
        }
    }

    /// Where the binary's metadata ends, going by the sizes in its own header.
    fn metadata_len(&self) -> Result<usize> {
        const HEADER: u64 = 40;
        let end = u64_at(self.binary, 16).and_then(|len| len.checked_add(HEADER));
        let end = end.filter(|end| *end <= self.binary.len() as u64);
        end.map(|end| end as usize)
            .ok_or_else(|| Error::BadBlob("the context binary is cut short".into()))
    }

    /// The compiler's build id. It is near the end of the metadata; failing that, the first 256 KiB
    /// are searched.
    pub fn build_id(&self) -> Option<&'a str> {
        let end = self.metadata_len().ok().filter(|_| !self.is_dlc())?;
        find_build_id(&self.binary[end.saturating_sub(4096)..end])
            .or_else(|| find_build_id(&self.binary[..self.binary.len().min(256 << 10)]))
    }
}

/// The header that ExecuTorch 1.2 and later expect. They share one loaded context between all blobs
/// of a process that have the same `signature`.
#[cfg(feature = "export")]
pub(crate) fn header(signature: u64, binary_len: u64) -> [u8; PADDED_HEADER] {
    let mut header = [0; PADDED_HEADER];
    header[..4].copy_from_slice(&MAGIC.to_le_bytes());
    header[4..12].copy_from_slice(&signature.to_le_bytes());
    header[12..20].copy_from_slice(&binary_len.to_le_bytes());
    header
}

/// The chips for which a DLC holds context binaries, in members named `htp.cache.CHIP.0`. The list of
/// members is at the end of a ZIP archive.
fn compiled_chips(dlc: &[u8]) -> Result<Vec<String>> {
    const MEMBER: &[u8] = b"htp.cache.";
    let tail = &dlc[dlc.len().saturating_sub(64 << 10)..];
    if memmem::rfind(tail, b"PK\x05\x06").is_none() {
        return Err(Error::BadBlob("the DLC is cut short".into()));
    }
    let chips = memmem::find_iter(tail, MEMBER).map(|at| {
        let name = tail[at + MEMBER.len()..].iter().take(16);
        let name = name.take_while(|byte| byte.is_ascii_alphanumeric());
        name.map(|byte| char::from(byte.to_ascii_uppercase()))
            .collect()
    });
    Ok(chips.collect::<BTreeSet<String>>().into_iter().collect())
}

/// A context binary starts with two small big-endian version numbers.
fn is_context_binary(bytes: &[u8]) -> bool {
    matches!(bytes, [0, 0, 0, 1..=15, 0, 0, 0, _, ..])
}

/// The byte vector in slot 1 of a FlatBuffer's root. This is read by hand because the `flatbuffers`
/// verifier refuses large buffers, and would have nothing else to check.
fn flatbuffer_data(bytes: &[u8]) -> Option<&[u8]> {
    const SLOT_1: usize = 6;
    let table = u32_at(bytes, 0)? as usize;
    let vtable = table.checked_add_signed(-(u32_at(bytes, table)?.cast_signed() as isize))?;
    let entry = |at: usize| {
        Some(usize::from(u16::from_le_bytes(array_at(
            bytes,
            vtable + at,
        )?)))
    };
    let offset = entry(SLOT_1).filter(|offset| *offset != 0 && entry(0) > Some(SLOT_1))?;
    let vector = table + offset + u32_at(bytes, table + offset)? as usize;
    bytes
        .get(vector + 4..)?
        .get(..u32_at(bytes, vector)? as usize)
}

fn array_at<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    array_at(bytes, at).map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> Option<u64> {
    array_at(bytes, at).map(u64::from_le_bytes)
}
