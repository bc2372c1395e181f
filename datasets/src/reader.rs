//! Files of samples: plain text, JSON, JSON Lines, CSV and Parquet, gzipped or not.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use ptero_problem::{Problem, problem};
use serde_json::Value;

use crate::stream::TextStream;
use crate::{Error, Sample, json, shapes, table};

const MAX_TEXT_BYTES: u64 = 1 << 30;
/// The most bytes of one sample in JSON.
pub(crate) const MAX_SAMPLE_BYTES: u64 = 64 << 20;
/// How much of a text decides its format.
const HEAD_BYTES: u64 = 1 << 20;
const GZIP: &[u8] = b"\x1F\x8B";
const PARQUET: &[u8] = b"PAR1";
/// What is not read, by its first bytes, and how to get something that is.
const OTHER_FORMATS: [(&[u8], &str, &str); 7] = [
    (
        b"PK\x03\x04",
        "a ZIP archive or an Office file",
        "unpack it, or save it as UTF-8 text or CSV",
    ),
    (
        b"\x28\xB5\x2F\xFD",
        "compressed with Zstandard",
        "unpack it with `zstd -d`",
    ),
    (
        b"\xFD7zXZ\0",
        "compressed with xz",
        "unpack it with `xz -d`",
    ),
    (
        b"BZh91AY",
        "compressed with bzip2",
        "unpack it with `bzip2 -d`",
    ),
    (
        b"ARROW1\0",
        "an Arrow file",
        "save the data with `to_parquet` or `to_json`",
    ),
    (
        b"\xFF\xFF\xFF\xFF",
        "an Arrow stream",
        "save the data with `to_parquet` or `to_json`",
    ),
    (
        b"PAR1\x15",
        "Parquet inside gzip",
        "unpack it with `gzip -d`",
    ),
];
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// Reads a whole file. Plain text is one sample, and a blank file gives none.
///
/// Parquet and gzip are told by their content, and CSV by a name that ends in `.csv` or `.tsv`. A
/// file is JSON if its name ends in `.json`, `.jsonl` or `.ndjson`, or else if it begins with a
/// sample in JSON.
pub fn read_samples(path: &Path) -> Result<Vec<Sample>, Error> {
    let mut samples = Vec::new();
    let mut keep = |sample: Sample| {
        samples.push(sample);
        ControlFlow::Continue(())
    };
    Reader::new(MAX_TEXT_BYTES, &mut keep).read(path)?;
    Ok(samples)
}

#[derive(Clone, Copy)]
pub(crate) enum Place {
    Line(usize),
    #[cfg_attr(
        not(feature = "parquet"),
        expect(dead_code, reason = "only Parquet has rows")
    )]
    Row(usize),
}

/// One sample as its file has it.
pub(crate) struct Row {
    pub place: Place,
    pub value: Value,
}

/// Takes rows until it has enough.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Row) -> Result<ControlFlow<()>, Fault>;

/// An [`Error`] that still lacks its path.
pub(crate) enum Fault {
    Io(io::Error),
    Sample(Place, Problem),
    Format(&'static str, String),
    Unsupported(&'static str, &'static str),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Fault {
    pub fn too_large(line: usize) -> Self {
        let mebibytes = MAX_SAMPLE_BYTES >> 20;
        let reason = problem!("the sample is over {mebibytes} MiB"; "split it");
        Self::Sample(Place::Line(line), reason)
    }

    fn in_file(self, path: &Path) -> Error {
        let path = path.to_owned();
        match self {
            Self::Io(cause) if cause.kind() == io::ErrorKind::FileTooLarge => Error::TooLarge {
                path,
                limit: MAX_TEXT_BYTES,
            },
            Self::Io(cause) => match cause.downcast::<ptero_files::NotText>() {
                Ok(fault) => Error::NotText {
                    path,
                    line: fault.line,
                },
                Err(cause) => Error::Io { path, cause },
            },
            Self::Sample(Place::Line(line), reason) => Error::BadSample {
                path,
                line,
                reason: reason.into(),
            },
            Self::Sample(Place::Row(row), reason) => Error::BadRow {
                path,
                row,
                reason: reason.into(),
            },
            Self::Format(format, reason) => Error::Damaged {
                path,
                format,
                reason,
            },
            Self::Unsupported(what, fix) => Error::Unsupported { path, what, fix },
        }
    }
}

/// Hands the samples of files to a visitor, and reads no further than that asks.
pub(crate) struct Reader<'a> {
    /// The most to read of a plain text.
    prose_bytes: u64,
    visit: &'a mut dyn FnMut(Sample) -> ControlFlow<()>,
    pub is_done: bool,
    /// Whether every file is taken for plain text.
    pub is_prose_only: bool,
    pub unused_keys: BTreeSet<String>,
    pub notes: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(prose_bytes: u64, visit: &'a mut dyn FnMut(Sample) -> ControlFlow<()>) -> Self {
        Self {
            prose_bytes,
            visit,
            is_done: false,
            is_prose_only: false,
            unused_keys: BTreeSet::new(),
            notes: Vec::new(),
        }
    }

    pub fn read(&mut self, path: &Path) -> Result<(), Error> {
        self.read_file(path).map_err(|fault| fault.in_file(path))
    }

    fn read_file(&mut self, path: &Path) -> Result<(), Fault> {
        let name = path.to_string_lossy().to_lowercase();
        let name = name.strip_suffix(".gz").unwrap_or(&name);
        let mut file = BufReader::new(File::open(path)?);
        let start = file.fill_buf()?;
        // A text may begin with these four letters too, but goes on with no control byte.
        if start.starts_with(PARQUET) && start.get(PARQUET.len()).is_some_and(|&it| it < b' ') {
            #[cfg(feature = "parquet")]
            return crate::parquet::read(file.into_inner(), &mut |row| self.take(row));
            #[cfg(not(feature = "parquet"))]
            return Err(Fault::Unsupported(
                "a Parquet file",
                "add the feature `parquet` of ptero-datasets or ptero-export-llama",
            ));
        }
        if !start.starts_with(GZIP) {
            return self.read_text(name, file);
        }
        match self.read_text(name, BufReader::new(MultiGzDecoder::new(file))) {
            Err(Fault::Io(error))
                if matches!(
                    error.kind(),
                    io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof
                ) =>
            {
                Err(Fault::Format("gzip", error.to_string()))
            }
            other => other,
        }
    }

    fn read_text(&mut self, name: &str, mut bytes: impl BufRead) -> Result<(), Fault> {
        let start = bytes.fill_buf()?;
        if let Some((_, what, fix)) = OTHER_FORMATS.iter().find(|it| start.starts_with(it.0)) {
            return Err(Fault::Unsupported(what, fix));
        } else if start.starts_with(LFS_POINTER) {
            return Err(Fault::Unsupported(
                "a Git LFS pointer",
                "fetch it with `git lfs pull`",
            ));
        }
        let (mut rest, mut head) = (TextStream::new(bytes), Vec::new());
        rest.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        let mut text = head.as_slice().chain(rest).take(MAX_TEXT_BYTES + 1);
        let extension = name.rsplit_once('.').map_or("", |(_, it)| it);
        let outcome = match extension {
            _ if self.is_prose_only => self.read_prose(&mut text),
            "csv" | "tsv" => {
                let mut notes = Vec::new();
                let mut note = |text| notes.push(text);
                let outcome = table::read(&head, &mut text, &mut |row| self.take(row), &mut note);
                self.notes.extend(notes);
                outcome
            }
            "parquet" => Err(Fault::Format("Parquet", "it holds text".into())),
            _ if matches!(extension, "json" | "jsonl" | "ndjson")
                || json::begins_with_sample(&head) =>
            {
                json::read(BufReader::new(&mut text), &mut |row| self.take(row))
            }
            _ => self.read_prose(&mut text),
        };
        match text.limit() {
            0 => Err(Fault::Io(io::ErrorKind::FileTooLarge.into())),
            _ => outcome,
        }
    }

    fn read_prose(&mut self, text: impl Read) -> Result<(), Fault> {
        let mut bytes = Vec::new();
        (text.take(self.prose_bytes.saturating_add(1))).read_to_end(&mut bytes)?;
        // The cut may fall inside a character.
        let whole = bytes.utf8_chunks().next().map_or("", |it| it.valid());
        _ = self.offer(Sample::Text(whole.into()));
        Ok(())
    }

    fn take(&mut self, row: Row) -> Result<ControlFlow<()>, Fault> {
        const MAX_UNUSED_KEYS: usize = 16;
        let (sample, unused) =
            shapes::sample(row.value).map_err(|reason| Fault::Sample(row.place, reason))?;
        let room = MAX_UNUSED_KEYS.saturating_sub(self.unused_keys.len());
        let new = unused
            .into_iter()
            .filter(|key| !self.unused_keys.contains(key));
        let new: Vec<_> = new.take(room).collect();
        self.unused_keys.extend(new);
        Ok(self.offer(sample))
    }

    fn offer(&mut self, sample: Sample) -> ControlFlow<()> {
        self.is_done = !sample.is_blank() && (self.visit)(sample).is_break();
        match self.is_done {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }
}
