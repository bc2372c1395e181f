//! The list of a model's files, from which a device picks its own.

use std::fs::File;
use std::io;
use std::path::Path;

use ptero_backend_qnn::{SdkVersion, Soc};
use ptero_problem::{Explain, Problem, problem};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_FILES: usize = 64;
const MAX_NAME_BYTES: usize = 255;
const MAX_FILE_BYTES: u64 = 64_000_000_000;
const HASH_DIGITS: usize = 64;

/// What `X.catalog.json` holds. Readers skip keys that they do not know.
///
/// ```
/// use ptero_runner_llama::{Catalog, Soc};
///
/// let hash = "0".repeat(64);
/// let json = serde_json::json!({"format_version": 1, "files": [
///     {"name": "m-SM8550.pte", "bytes": 9, "sha256": hash, "chips": ["SM8550"]},
///     {"name": "m.cpu.pte", "bytes": 9, "sha256": hash, "chips": []},
/// ]});
/// let catalog = Catalog::from_bytes(json.to_string().as_bytes())?;
/// assert_eq!(catalog.pick(Soc::named("SM8550").ok())?.name, "m-SM8550.pte");
/// assert_eq!(catalog.pick(None)?.name, "m.cpu.pte");
/// # Ok::<(), ptero_runner_llama::CatalogError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Catalog {
    #[serde(default = "first_version")]
    format_version: u64,
    /// The model's name, for people.
    #[serde(default)]
    pub model: String,
    /// Its files, which lie beside the catalog.
    pub files: Vec<CatalogFile>,
}

/// One file of a [`Catalog`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CatalogFile {
    /// Its name, with no folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// Its SHA-256, in hexadecimal.
    pub sha256: String,
    /// The chips that get it. The twin has none, and serves all others.
    pub chips: Vec<String>,
    /// The chip that it was compiled for, which decides for a chip that no file lists.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soc: Option<String>,
    /// The release of Qualcomm's SDK that compiled it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sdk_version: Option<String>,
    /// Whether it needs an NPU that computes in floats.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fp16: bool,
}

/// Why a catalog is of no use.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[error("{}", self.problem())]
#[allow(missing_docs)]
pub enum CatalogError {
    /// A later ptero wrote it.
    TooNew { found: u64 },
    /// The bytes are no catalog.
    Damaged(String),
    /// It has neither a file for this chip nor a twin.
    NoFile { chip: Option<Soc> },
    /// The catalog, or a file that it lists, cannot be read.
    Unreadable { name: String, cause: io::Error },
    /// A file is not the one that the catalog describes.
    Changed { name: String },
}

impl Explain for CatalogError {
    fn problem(&self) -> Problem {
        match self {
            Self::TooNew { found } => problem!(
                "the catalog has format version {found} and this ptero reads up to version ",
                Catalog::FORMAT_VERSION.to_string();
                "update ptero, or export the model again with this one"
            ),
            Self::Damaged(how) => problem!(
                "this is no catalog, or a damaged one ({how})";
                "use the X.catalog.json that an export for several chips wrote, or a .pte file"
            ),
            Self::NoFile { chip } => problem!(
                "the catalog has no twin, and no file for ",
                chip.map_or("a machine without a known NPU".into(), |it| it.to_string());
                "export the model for this chip too, or with a recipe other than fp16"
            ),
            Self::Unreadable { name, cause } => problem!(
                "cannot read {name}: {cause}";
                "check the path, and keep the catalog in one folder with its files"
            ),
            Self::Changed { name } => problem!(
                "{name} is not the file that the catalog lists, as its size or its hash differs";
                "copy both again from one export"
            ),
        }
    }
}

fn first_version() -> u64 {
    1
}

impl Catalog {
    /// The end of a catalog's name.
    pub const ENDING: &str = ".catalog.json";
    /// The newest format version that this crate reads.
    pub const FORMAT_VERSION: u64 = 1;
    /// The most that a catalog may hold.
    pub const MAX_BYTES: u64 = 1 << 20;

    /// A catalog of `files`. Each known chip is listed under the file that suits it best.
    pub fn new(model: &str, files: Vec<CatalogFile>) -> Result<Self, CatalogError> {
        let mut catalog = Self {
            format_version: Self::FORMAT_VERSION,
            model: model.into(),
            files,
        };
        for &chip in Soc::all() {
            let best = catalog.for_npu(chip).map(|file| file.name.clone());
            let mut files = catalog.files.iter_mut();
            if let Some(file) = files.find(|it| Some(&it.name) == best.as_ref())
                && !file.lists(chip)
            {
                file.chips.push(chip.to_string());
            }
        }
        catalog.check().map_err(CatalogError::Damaged)?;
        Ok(catalog)
    }

    /// Whether a user who gives `path` in place of a `.pte` file means a catalog.
    pub fn is_named_like_one(path: &Path) -> bool {
        (path.extension()).is_some_and(|it| it.eq_ignore_ascii_case("json"))
    }

    /// Reads the catalog at `path`.
    pub fn open(path: &Path) -> Result<Self, CatalogError> {
        let bytes = ptero_files::read(path, Self::MAX_BYTES).map_err(unreadable(path))?;
        Self::from_bytes(&bytes)
    }

    /// Parses a catalog, and refuses one whose names could lead out of its folder.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CatalogError> {
        #[derive(Deserialize)]
        struct Version {
            #[serde(default = "first_version")]
            format_version: u64,
        }
        fn damaged(how: impl ToString) -> CatalogError {
            CatalogError::Damaged(how.to_string())
        }
        if bytes.len() as u64 > Self::MAX_BYTES {
            return Err(damaged("it is larger than 1 MiB"));
        }
        let text = ptero_files::decode_text(bytes).map_err(damaged)?;
        // The version comes first, as a later format may give the other keys other types.
        let version: Version = serde_json::from_str(&text).map_err(damaged)?;
        if version.format_version > Self::FORMAT_VERSION {
            let found = version.format_version;
            return Err(CatalogError::TooNew { found });
        }
        let mut catalog: Self = serde_json::from_str(&text).map_err(damaged)?;
        catalog.check().map_err(damaged)?;
        for file in &mut catalog.files {
            file.sha256.make_ascii_lowercase();
        }
        Ok(catalog)
    }

    /// The text of its file.
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("plain data") + "\n"
    }

    /// The file for the CPU.
    pub fn twin(&self) -> Option<&CatalogFile> {
        self.files.iter().find(|file| file.is_twin())
    }

    /// The file that lists `chip`, or else the newest and roomiest of those that load on it.
    pub fn for_npu(&self, chip: Soc) -> Option<&CatalogFile> {
        let listing = self.files.iter().find(|file| file.lists(chip));
        let rank = |file: &CatalogFile| {
            let own = file.compiled_for().filter(|_| !file.is_twin())?;
            let loads = own.runs_on(&chip).is_ok() && (!file.fp16 || chip.supports_fp16());
            loads.then_some((own.vtcm_mb, own.arch))
        };
        let loading = self.files.iter().filter(|file| rank(file).is_some());
        listing.or_else(|| loading.max_by_key(|file| rank(file)))
    }

    /// The file for the NPU of `chip` if there is one, and otherwise the twin.
    pub fn pick(&self, chip: Option<Soc>) -> Result<&CatalogFile, CatalogError> {
        let for_npu = chip.and_then(|chip| self.for_npu(chip));
        for_npu.or(self.twin()).ok_or(CatalogError::NoFile { chip })
    }

    fn check(&self) -> Result<(), String> {
        if !(1..=MAX_FILES).contains(&self.files.len()) {
            let count = self.files.len();
            return Err(format!("it lists {count} files, not 1 to {MAX_FILES}"));
        }
        self.files.iter().try_for_each(CatalogFile::check)
    }
}

impl CatalogFile {
    /// Reads the file at `path` for its size and its hash. `soc` is `None` for the twin.
    pub fn of(path: &Path, soc: Option<Soc>) -> Result<Self, CatalogError> {
        let mut hasher = Sha256::new();
        let bytes = File::open(path).and_then(|mut file| io::copy(&mut file, &mut hasher));
        let soc = soc.map(|soc| soc.to_string());
        Ok(Self {
            name: path.file_name().unwrap_or_default().display().to_string(),
            bytes: bytes.map_err(unreadable(path))?,
            sha256: format!("{:x}", hasher.finalize()),
            chips: Vec::from_iter(soc.clone()),
            soc,
            sdk_version: None,
            fp16: false,
        })
    }

    /// Whether it runs on the CPU.
    pub fn is_twin(&self) -> bool {
        self.chips.is_empty()
    }

    /// The chip that it was compiled for, if this release knows it.
    pub fn compiled_for(&self) -> Option<Soc> {
        Soc::named(self.soc.as_ref()?).ok()
    }

    /// The oldest release of Qualcomm's libraries that loads it on `chip`.
    pub fn oldest_runtime(&self, chip: Soc) -> SdkVersion {
        let compiler = self.sdk_version.as_deref().and_then(SdkVersion::parse);
        SdkVersion::for_device(chip.arch, compiler)
    }

    /// Checks the size of the file at `path`, which is quick.
    pub fn check_size(&self, path: &Path) -> Result<(), CatalogError> {
        let bytes = path.metadata().map_err(unreadable(path))?.len();
        self.expect(bytes == self.bytes)
    }

    /// Checks the size and the hash of the file at `path`.
    pub fn verify(&self, path: &Path) -> Result<(), CatalogError> {
        self.check_size(path)?;
        self.expect(Self::of(path, None)?.sha256 == self.sha256)
    }

    fn expect(&self, is_same: bool) -> Result<(), CatalogError> {
        let name = self.name.clone();
        is_same.then_some(()).ok_or(CatalogError::Changed { name })
    }

    fn lists(&self, chip: Soc) -> bool {
        let own = chip.to_string();
        self.chips.iter().any(|it| it.eq_ignore_ascii_case(&own))
    }

    fn check(&self) -> Result<(), String> {
        let name = &self.name;
        if name.len() > MAX_NAME_BYTES {
            return Err(format!("a name has more than {MAX_NAME_BYTES} bytes"));
        }
        let is_plain = !["", ".", ".."].contains(&name.as_str())
            && !name.contains(|it: char| it == '/' || it == '\\' || it.is_control());
        let is_hash = self.sha256.len() == HASH_DIGITS
            && self.sha256.bytes().all(|it| it.is_ascii_hexdigit());
        if !is_plain {
            Err(format!("{name:?} is not the name of a file beside it"))
        } else if !is_hash {
            Err(format!("the `sha256` of {name} is not 64 hex digits"))
        } else if !(1..=MAX_FILE_BYTES).contains(&self.bytes) {
            Err(format!("the size of {name} is not from 1 byte to 64 GB"))
        } else {
            Ok(())
        }
    }
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> CatalogError {
    let name = path.display().to_string();
    |cause| CatalogError::Unreadable { name, cause }
}
