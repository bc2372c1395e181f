//! Tells pictures from text, among the paths that a user gave for calibration.

use std::path::{Path, PathBuf};

use ptero_pipeline::{Error, Log};
use ptero_problem::{option, problem, text};

/// Formats that ptero does not read are here too, so that they are refused as pictures.
const ENDINGS: [&str; 12] = [
    "jpg", "jpeg", "jfif", "png", "webp", "heic", "heif", "avif", "gif", "bmp", "tif", "tiff",
];

/// A user's calibration data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sources {
    /// The files of pictures.
    pub pictures: Vec<PathBuf>,
    /// All else.
    pub texts: Vec<PathBuf>,
}

impl Sources {
    /// A file is a picture by its ending. A folder stands for the pictures that are directly in it,
    /// in the order of their names.
    pub fn sort(paths: &[PathBuf], log: &Log) -> Result<Self, Error> {
        let mut sources = Self::default();
        for path in paths {
            if path.is_dir() {
                sources.pictures.extend(pictures_in(path, log)?);
            } else if is_picture(path) {
                sources.pictures.push(path.clone());
            } else {
                sources.texts.push(path.clone());
            }
        }
        Ok(sources)
    }
}

fn is_picture(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it))
}

fn pictures_in(folder: &Path, log: &Log) -> Result<Vec<PathBuf>, Error> {
    let entries = folder.read_dir().and_then(Iterator::collect);
    let mut entries: Vec<std::fs::DirEntry> = entries.map_err(Error::io("read", folder))?;
    // macOS leaves a `._X.jpg` beside each `X.jpg` that it copies.
    entries.retain(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(std::fs::DirEntry::file_name);
    let paths = entries.iter().map(std::fs::DirEntry::path);
    let (pictures, others): (Vec<_>, Vec<_>) = paths.partition(|it| is_picture(it) && !it.is_dir());
    if pictures.is_empty() {
        return Err(Error::Option(problem!(
            "the folder ", folder.display(), " holds no JPEG, PNG or WebP file";
            "give ", option("calibration"), " a folder of pictures, or name each file of text"
        )));
    }
    if let Some(first) = others.first() {
        let count = others.len();
        log.note(text![
            "calibration takes only the pictures of a folder, and leaves out {count} other \
             entries such as ",
            first.display()
        ]);
    }
    Ok(pictures)
}
