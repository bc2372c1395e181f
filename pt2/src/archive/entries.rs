//! The zip file around the program.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use ptero_problem::{Problem, problem};
use zip::{CompressionMethod, ZipArchive};

use crate::error::Error;
use crate::limits::MAX_JSON_BYTES;

/// The record that ends a zip file, with the longest comment.
const MAX_END_RECORD_BYTES: u64 = 22 + u16::MAX as u64;

pub const SAVE_IT: &str =
    "save one with `torch.export.save(torch.export.export(model, example), path)`";

pub fn too_old() -> Problem {
    problem!(
        "the archive is from a PyTorch that stored its weights as a pickle";
        "export the model again with PyTorch 2.9 or later"
    )
}

/// Where each entry's bytes lie, by its name within the archive's one folder.
pub fn list(path: &Path, file: &File) -> Result<HashMap<String, Range<u64>>, Error> {
    let io_error = |cause| Error::Io {
        path: path.into(),
        cause,
    };
    let length = file.metadata().map_err(io_error)?.len();
    let mut start = [0; 2];
    if file.read_at(&mut start, 0).map_err(io_error)? < 2 || start != *b"PK" {
        let problem = problem!("it is no archive of torch.export"; SAVE_IT);
        return Err(Error::archive(path, problem));
    }
    // The zip reader would search gigabytes for the record that a cut file has lost.
    let tail = read(
        path,
        file,
        length.saturating_sub(MAX_END_RECORD_BYTES)..length,
    )?;
    if !tail.windows(4).any(|bytes| bytes == b"PK\x05\x06") {
        return Err(Error::damaged(path, "it is cut short"));
    }
    let zip = ZipArchive::new(BufReader::with_capacity(1 << 16, file));
    let mut zip = zip.map_err(|error| Error::damaged(path, error))?;
    let folder = find_folder(zip.file_names()).map_err(|it| Error::archive(path, it))?;

    let mut entries = HashMap::new();
    let mut total = 0_u64;
    for index in 0..zip.len() {
        let entry = zip.by_index_raw(index);
        let entry = entry.map_err(|error| Error::damaged(path, error))?;
        let Some(name) = entry.name().strip_prefix(&folder).map(str::to_owned) else {
            continue;
        };
        if entry.compression() != CompressionMethod::Stored || entry.encrypted() {
            let problem = problem!(
                "the archive is compressed or encrypted"; "use it as torch.export.save wrote it"
            );
            return Err(Error::archive(path, problem));
        }
        let end = entry.data_start().saturating_add(entry.compressed_size());
        let place = entry.data_start()..end;
        total = total.saturating_add(entry.compressed_size());
        if end > length || total > length {
            return Err(Error::damaged(path, format!("`{name}` lies outside it")));
        }
        // PyTorch can be told to write no checksums.
        let has_checksum = entry.crc32() != 0;
        drop(entry);
        if has_checksum {
            let entry = zip.by_index(index).map_err(io::Error::from);
            let verified = entry.and_then(|it| io::copy(&mut it.take(length), &mut io::sink()));
            verified.map_err(|error| Error::damaged(path, format!("`{name}`: {error}")))?;
        }
        entries.insert(name, place);
    }
    Ok(entries)
}

fn find_folder<'a>(names: impl Iterator<Item = &'a str>) -> Result<String, Problem> {
    let mut problem = problem!("it is a zip archive, but none of torch.export"; SAVE_IT);
    for name in names {
        if let Some(folder) = name.strip_suffix("archive_format") {
            return Ok(folder.into());
        } else if name.ends_with("serialized_exported_program.json") {
            problem = too_old();
        } else if name.ends_with("/data.pkl") {
            problem = problem!("it is from torch.save or torch.jit, and holds no exported program"; SAVE_IT);
        }
    }
    Err(problem)
}

pub fn read(path: &Path, file: &File, place: Range<u64>) -> Result<Vec<u8>, Error> {
    if place.end - place.start > MAX_JSON_BYTES {
        let problem = problem!("its program takes more than 256 MiB"; "export the model in parts");
        return Err(Error::archive(path, problem));
    }
    let mut bytes = vec![0; (place.end - place.start) as usize];
    let read = file.read_exact_at(&mut bytes, place.start);
    read.map(|()| bytes).map_err(|cause| Error::Io {
        path: path.into(),
        cause,
    })
}
