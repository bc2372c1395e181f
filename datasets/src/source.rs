//! Where samples come from: a file, or a data set on the hub.

use std::fmt;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use ptero_hub::{DataSet, DataSetId, Hub};

use crate::reader::Reader;
use crate::{Error, Sample};

/// No real text has more bytes than this to a token, over many tokens.
const MAX_BYTES_PER_TOKEN: usize = 32;
/// Room for a few tokens that are far longer.
const SPARE_BYTES: usize = 64 << 10;
/// A name with one of these endings is a file's, even where it could be an id.
const FILE_ENDINGS: [&str; 9] = [
    ".txt", ".md", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".gz",
];

/// What a text is read for, which decides the split of a data set.
#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// The split `train`.
    Calibration,
    /// The split `test`, or else `validation`.
    Evaluation,
}

/// Something that happened while samples were read.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// Part of a file has arrived from the hub.
    Download {
        /// The file's name.
        file: &'a str,
        /// The bytes so far.
        done: u64,
        /// All its bytes.
        total: u64,
    },
    /// Something that the user should know, such as that a column is not used.
    Note(&'a str),
    /// Something that may be a mistake.
    Warning(&'a str),
}

/// Receives [`Event`]s. `&|_| {}` ignores them.
pub type Listener<'a> = &'a dyn Fn(Event<'_>);

/// Where samples come from.
pub enum Source {
    /// A file or a pipe.
    File(PathBuf),
    /// One split of a data set on the hub.
    DataSet(Box<DataSet>),
}

/// Checks that `source` is a file that begins with a valid sample, or a data set that `hub` serves
/// or that its cache holds.
///
/// A data set is written `owner/name[@revision][:configuration[:split]]`, and `wikitext` is short
/// for WikiText-2. A file that exists wins over an id.
pub fn check_source(source: &Path, hub: &Hub) -> Result<(), Error> {
    match Source::open(source, hub, Purpose::Calibration)? {
        // A pipe can be read only once.
        Source::File(path) if path.is_file() => {
            Reader::new(SPARE_BYTES as u64, &mut |_| ControlFlow::Break(())).read(&path)
        }
        _ => Ok(()),
    }
}

/// The most bytes of a text that its first `tokens` can take.
pub fn bytes_for(tokens: usize) -> usize {
    (tokens.saturating_mul(MAX_BYTES_PER_TOKEN)).saturating_add(SPARE_BYTES)
}

impl Source {
    /// Finds a file or a [data set](check_source), and reads no sample yet.
    pub fn open(path: &Path, hub: &Hub, purpose: Purpose) -> Result<Self, Error> {
        let cause = match path.metadata() {
            Ok(found) if found.is_dir() => std::io::ErrorKind::IsADirectory.into(),
            Ok(_) => return Ok(Self::File(path.into())),
            Err(cause) => cause,
        };
        let is_file_name = |name: &&str| FILE_ENDINGS.iter().any(|it| name.ends_with(it));
        let id = path.to_str().filter(|name| !is_file_name(name));
        let Some(id) = id.and_then(DataSetId::parse) else {
            let path = path.into();
            return Err(Error::Io { path, cause });
        };
        let usual_splits: &[_] = match purpose {
            Purpose::Calibration => &["train"],
            Purpose::Evaluation => &["test", "validation"],
        };
        Ok(Self::DataSet(Box::new(DataSet::open(
            hub,
            &id,
            usual_splits,
        )?)))
    }

    /// Passes on samples until `visit` has enough, which should be after about `tokens` tokens.
    /// The `listener` hears what is left out of them.
    pub fn read(
        &self,
        tokens: usize,
        listener: Listener,
        visit: &mut dyn FnMut(Sample) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut reader = Reader::new(bytes_for(tokens) as u64, visit);
        match self {
            Self::File(path) => reader.read(path)?,
            Self::DataSet(data_set) => {
                if let Some(reason) = data_set.offline_reason() {
                    reader
                        .notes
                        .push(format!("it comes from the cache, as {reason}"));
                }
                let progress =
                    |file: &str, done, total| listener(Event::Download { file, done, total });
                let mut files = data_set.files(&progress);
                while !reader.is_done
                    && let Some(file) = files.next()
                {
                    reader.read(&file?)?;
                }
            }
        }
        if !reader.unused_keys.is_empty() {
            let keys = reader
                .unused_keys
                .iter()
                .map(|key| format!("\"{key:.40}\""));
            let keys = keys.collect::<Vec<_>>().join(", ");
            reader.notes.push(format!(
                "these keys are no part of a sample, and are not used: {keys}"
            ));
        }
        for note in reader.notes {
            listener(Event::Note(&format!("{self}: {note}")));
        }
        Ok(())
    }

    /// One text with at least `tokens` tokens, if there are so many: the samples' words, with a
    /// blank line between two samples.
    pub fn joined_text(&self, tokens: usize, listener: Listener) -> Result<String, Error> {
        let mut text = String::new();
        let enough = bytes_for(tokens);
        let mut join = |sample: Sample| {
            text += if text.is_empty() { "" } else { "\n\n" };
            text += &sample.plain_text();
            match text.len() < enough {
                true => ControlFlow::Continue(()),
                false => ControlFlow::Break(()),
            }
        };
        match (self.read(tokens, listener, &mut join), self) {
            // JSON or a table that holds no samples is text that a model reads too. A fault after
            // a valid sample is a fault.
            (Err(error @ Error::BadSample { .. }), Self::File(path))
                if path.is_file() && text.is_empty() =>
            {
                listener(Event::Warning(&format!(
                    "the file is taken for plain text: {error}"
                )));
                let mut keep = |sample: Sample| {
                    text = sample.plain_text();
                    ControlFlow::Break(())
                };
                let mut reader = Reader::new(enough as u64, &mut keep);
                reader.is_prose_only = true;
                reader.read(path)?;
            }
            (outcome, _) => outcome?,
        }
        text.truncate(text.floor_char_boundary(enough));
        Ok(text)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::DataSet(data_set) => data_set.fmt(f),
        }
    }
}
