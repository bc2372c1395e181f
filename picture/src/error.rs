//! The crate's error type.

use std::path::PathBuf;

use ptero_problem::{Explain, Problem, problem};

use crate::{Picture, Size};

/// Why a picture cannot be used. Each message is complete without its source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the fields")]
#[error("{}", self.problem())]
pub enum Error {
    /// A file could not be read.
    Read {
        path: PathBuf,
        cause: std::io::Error,
    },
    /// Another error, with the file that it was found in.
    InFile { path: PathBuf, cause: Box<Error> },
    /// There are no bytes, or no pixels.
    Empty,
    /// The picture is in Apple's and Samsung's HEIC.
    Heic,
    /// The bytes are of a known kind that is not read, such as `a GIF picture`.
    Unsupported { kind: &'static str },
    /// The bytes are of no known kind.
    Unknown,
    /// The header states a size past the limits.
    TooLarge { size: Size },
    /// The file breaks the rules of its format.
    Damaged {
        format: &'static str,
        reason: String,
    },
    /// The number of bytes is not that of so many pixels.
    PixelCount {
        size: Size,
        expected: u64,
        given: usize,
    },
    /// A [`Processor`](crate::Processor) has a setting out of its range.
    Setting { name: &'static str },
}

const CONVERT: &str = "give a still picture in JPEG, PNG or WebP";

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::Read { path, cause } => {
                problem!("cannot read the picture ", path.display(), ": {cause}")
            }
            Self::InFile { path, cause } => cause.problem().within(path.display()),
            Self::Empty => problem!("the picture is empty"; CONVERT),
            Self::Heic => problem!(
                "this is a HEIC picture, which ptero cannot decode";
                "convert it to JPEG, as `heif-convert photo.heic photo.jpg` does, or set the camera \
                 to save JPEG. An app can decode it and pass the pixels"
            ),
            Self::Unsupported { kind } => {
                problem!("this is {kind}, which ptero cannot decode"; CONVERT)
            }
            Self::Unknown => problem!("this is no picture in a known format"; CONVERT),
            Self::TooLarge { size } => problem!(
                "the picture has {size} pixels, and the limit is ",
                (Picture::MAX_PIXELS / 1_000_000).to_string(), " megapixels and ",
                Picture::MAX_SIDE.to_string(), " on a side";
                "scale it down or crop it"
            ),
            Self::Damaged { format, reason } => problem!(
                "cannot decode this {format} picture: {reason}";
                "copy it again, or open it in another program and save it anew"
            ),
            Self::PixelCount {
                size,
                expected,
                given,
            } => problem!(
                "{size} pixels in this format take {expected} bytes, and {given} were given";
                "give them row by row, with no gap between the rows"
            ),
            Self::Setting { name } => {
                problem!("the image processor's `{name}` is out of range")
            }
        }
    }
}
