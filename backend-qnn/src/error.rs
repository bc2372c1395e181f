//! What can go wrong, in words that say what to do about it.

use std::fmt;
use std::path::PathBuf;

use ptero_problem::{Explain, Problem, Text, option, problem, text};

use crate::diagnostics::Step;
use crate::{Mismatch, Sdk, SdkVersion, Soc};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this crate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
#[error("{}", self.problem())]
pub enum Error {
    /// A chip that is not in the table.
    UnknownSoc {
        name: String,
        near: Vec<&'static str>,
    },

    /// A chip that is given by id, generation and VTCM, and cannot be right.
    ImpossibleSoc { name: String, reason: String },

    /// No SDK was named, and none is in the usual places.
    SdkNotFound { searched: Vec<PathBuf> },

    /// The folder that was named as the SDK lacks the libraries.
    NotAnSdk { path: PathBuf, origin: Text },

    /// The SDK has no libraries for the device.
    MissingDeviceLibraries {
        root: PathBuf,
        missing: Vec<String>,
        fix: Text,
    },

    /// The SDK has to be installed, and its licence has not been accepted.
    LicenseNotAccepted,

    /// Installing the SDK failed.
    Install(String),

    /// A library cannot be opened, or is not what its name says.
    Library { path: PathBuf, reason: String },

    /// The library returned an error.
    #[error(transparent)]
    Call(Box<CallError>),

    /// The libraries are there, but they cannot reach an NPU.
    NoNpu { cause: String, call: Box<CallError> },

    /// The DSP restarted, and has not come back yet.
    NpuLost(Box<Error>),

    /// The DSP restarted in a call of a graph that updates its own state, so it was not repeated.
    StateLost,

    /// The compile spec is damaged.
    BadSpec(String),

    /// The delegate's blob is damaged.
    BadBlob(String),

    /// The file holds a graph in the format that ExecuTorch had up to 0.6.
    Qcir,

    /// The file holds a container with a context binary for each of these chips.
    SeveralChips { chips: Vec<String> },

    /// The file holds a DLC, and the libraries are too old to read one.
    CannotPrepare,

    /// The file holds a DLC, and the library that compiles one is not in this folder.
    MissingPrepareLibrary { folder: PathBuf },

    /// The file needs a part of QNN that this crate does not drive.
    UnsupportedFile(&'static str),

    /// Qualcomm's emulator cannot load a binary whose graphs share their weights.
    SharedWeightsOnEmulator,

    /// The binary was compiled for another chip.
    WrongChip {
        file: Soc,
        device: Soc,
        mismatch: Mismatch,
    },

    /// The binary is newer than the libraries.
    RuntimeTooOld {
        file: SdkVersion,
        runtime: SdkVersion,
    },

    /// The delegate's arguments do not fit the compiled graph.
    Binding { graph: String, reason: String },

    /// A graph cannot be expressed for the HTP.
    Lowering { what: String, reason: String },

    /// A graph's constant cannot be read.
    #[cfg(feature = "export")]
    #[error(transparent)]
    Graph(#[from] ptero_exir::Error),

    /// Reading or writing a file failed.
    Io {
        action: &'static str,
        path: PathBuf,
        cause: std::io::Error,
    },
}

impl Explain for Error {
    fn problem(&self) -> Problem {
        match self {
            Self::UnknownSoc { name, near } => problem!("unknown SoC `{name}`"; suggest(near)),
            Self::ImpossibleSoc { name, reason } => {
                problem!("the chip `{name}` is not possible: {reason}")
            }
            Self::SdkNotFound { searched } => problem!(
                "Qualcomm's QNN libraries were not found (looked in ", list(searched), ")";
                how_to_get_libraries()
            ),
            Self::NotAnSdk { path, origin } => problem!(
                path.display(), " (from ", origin, ") holds no QNN SDK for this machine";
                "name a folder that has libQnnHtp.so and libQnnSystem.so in it, or in its \
                 lib/<target> folder"
            ),
            Self::MissingDeviceLibraries { root, missing, fix } => problem!(
                "the SDK at ", root.display(), " lacks ", missing.join(", ");
                fix
            ),
            Self::LicenseNotAccepted => problem!(
                "Qualcomm's QNN libraries are needed, and come under Qualcomm's own licence \
                 (Qualcomm_LICENSE.pdf in the Python package onnxruntime-qnn)";
                "accept it with ", option("accept_qnn_license"), " to download them (100 MB), or point ",
                option("qnn_sdk"), " or QNN_SDK_ROOT at an SDK"
            ),
            Self::Install(why) => problem!("cannot install Qualcomm's QNN libraries: {why}"),
            Self::Library { path, reason } => {
                problem!("cannot load ", path.display(), ": {reason}")
            }
            Self::Call(call) => problem!("{call}"),
            Self::NoNpu { cause, call } => problem!(
                "the NPU (Hexagon DSP) cannot be opened: {cause}\n{call}";
                "use a device with an NPU, or run the model's CPU twin (the .cpu.pte file)"
            ),
            Self::NpuLost(cause) => problem!(
                "the DSP restarted, and the NPU is not back yet: {cause}";
                "try again in a moment, as each call tries to load the model again"
            ),
            Self::StateLost => problem!(
                "the DSP restarted during a call, which may have left the graph's state half written";
                "start again from an empty state"
            ),
            Self::BadSpec(how) => problem!(
                "the QNN compile spec is damaged: {how}";
                "download or export the file again"
            ),
            Self::BadBlob(how) => problem!(
                "the QNN delegate's data is damaged: {how}";
                "download or export the file again"
            ),
            Self::Qcir => problem!(
                "the file holds a graph to be prepared on the device in the qcir format of ExecuTorch \
                 0.6 and earlier, which neither Qualcomm's libraries nor later ExecuTorch releases read";
                "export it again with a later ExecuTorch, or without `--online_prepare`, or with `ptero export`"
            ),
            Self::SeveralChips { chips } => problem!(
                "the file holds a container for several chips (", chips.join(", "), "), which ptero \
                 does not load";
                "run it with ExecuTorch's own runtime on one of those chips, or export a file for each chip"
            ),
            Self::CannotPrepare => problem!(
                "the file holds a graph to be prepared on the device, and these QNN libraries cannot read one";
                "use libraries of SDK 2.36 or later, and no older than the SDK that exported it"
            ),
            Self::MissingPrepareLibrary { folder } => problem!(
                "the file holds a graph to be prepared on the device, and ", folder.display(),
                " lacks ", Sdk::PREPARE_LIBRARY;
                "copy it there from the QNN release that the other libraries are from"
            ),
            Self::UnsupportedFile(what) => problem!(
                "the file needs {what}, which is not supported";
                "export the model again with `ptero export`"
            ),
            Self::SharedWeightsOnEmulator => problem!(
                "the methods of this file share their weights, which a phone supports and \
                 Qualcomm's x86 emulator does not";
                "run its CPU twin (the .cpu.pte file), or export it with ", option("emulator")
            ),
            Self::WrongChip {
                file,
                device,
                mismatch,
            } => problem!(
                "the file was compiled for {file} and does not run on this {device}: {mismatch}";
                "export it again for this chip"
            ),
            Self::RuntimeTooOld { file, runtime } => problem!(
                "the file was compiled with QNN SDK {file}, and the libraries here are {runtime}";
                "use libraries of {file} or later, or export again with the older SDK"
            ),
            Self::Binding { graph, reason } => {
                problem!("the program does not fit its QNN graph `{graph}`: {reason}")
            }
            Self::Lowering { what, reason } => {
                problem!("cannot compile {what} for the NPU: {reason}")
            }
            #[cfg(feature = "export")]
            Self::Graph(error) => problem!("{error}"),
            Self::Io {
                action,
                path,
                cause,
            } => problem!("cannot {action} ", path.display(), ": {cause}"),
        }
    }
}

impl Error {
    /// The library's own report, if this error has one.
    pub fn call(&self) -> Option<&CallError> {
        match self {
            Self::Call(call) | Self::NoNpu { call, .. } => Some(call),
            Self::NpuLost(cause) => cause.call(),
            _ => None,
        }
    }

    #[cfg(any(feature = "export", feature = "install"))]
    pub(crate) fn io(
        action: &'static str,
        path: &std::path::Path,
    ) -> impl FnOnce(std::io::Error) -> Self {
        move |cause| Self::Io {
            action,
            path: path.into(),
            cause,
        }
    }
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Call(Box::new(error))
    }
}

fn how_to_get_libraries() -> Text {
    if cfg!(target_arch = "x86_64") {
        text![
            "run `ptero sdk install --accept-qnn-license`, or point ",
            option("qnn_sdk"),
            " or QNN_SDK_ROOT at an SDK"
        ]
    } else {
        text![
            "put libQnnHtp.so, libQnnSystem.so and the Stub and Skel for this NPU in one folder, \
             and name it in LD_LIBRARY_PATH, ADSP_LIBRARY_PATH and DSP_LIBRARY_PATH, as \
             `ptero deploy` does"
        ]
    }
}

fn suggest(near: &[&str]) -> String {
    let guess = match near {
        [] => String::new(),
        _ => format!("did you mean {}? ", near.join(" or ")),
    };
    format!(
        "{guess}`ptero chips` lists the known ones. Give any other as idN-vNN-Nmb: QNN's id for it \
         (in the SDK's QnnTypes.h), the generation of its NPU (in the name of the phone's \
         /vendor/lib*/libQnnHtpV*Stub.so, or the SDK's table of supported devices), and its VTCM \
         (2 MB fits every chip)"
    )
}

fn list(paths: &[PathBuf]) -> String {
    paths
        .iter()
        .map(|path| path.display().to_string())
        .collect::<Vec<_>>()
        .join(", ")
}

/// A failed call into Qualcomm's library.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CallError {
    /// The call.
    pub step: &'static Step,
    /// QNN's error code.
    pub code: u16,
    /// The last lines that the library logged during the call.
    pub log: Vec<String>,
}

impl CallError {
    /// What the code means in practice.
    pub fn meaning(&self) -> &'static str {
        match self.code {
            1000 => "the library does not support this here",
            1002 if *self.step == Step::FINALIZE => "the compiler could not build an operator",
            1002 => {
                "there is no room in the DSP's address space, or a mapping failed; close other NPU \
                 apps, or export with more shards or a shorter context"
            }
            1003 | 1007 | 1011 => "FastRPC failed, or the DSP restarted",
            1006 => "the library does not support this chip",
            1008 | 1009 | 4000 => {
                "the Stub or Skel library is missing, or from another SDK release"
            }
            3110 => "the operator or its data types are not supported, or need a newer NPU",
            5000 | 5004 => "the libraries are older than the binary, or it is for another target",
            5005 | 5008 => {
                "the binary is for another NPU generation, needs too much VTCM, or has weights that \
                 cannot be mapped"
            }
            5007 => "the graph is too large to serialize; use more shards",
            6000..=6007 => "the library rejected the graph's operators or tensors",
            6020..=6022 => "the compiler could not build the graph",
            7000..=7999 => "the library rejected a tensor",
            8000..=8999 => "the memory cannot be shared with the DSP",
            14001 => {
                "the Stub or Skel library is missing or from another SDK release, or this SDK does \
                 not know the chip"
            }
            30000..=30010 => "the bytes are no context binary: damaged, or of an unknown version",
            _ => "no practical cause is known for this code",
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "QNN failed with error {} while {}: {}",
            self.code,
            self.step,
            self.meaning()
        )?;
        self.log
            .iter()
            .try_for_each(|line| write!(f, "\n  QNN: {line}"))
    }
}

impl std::error::Error for CallError {}
