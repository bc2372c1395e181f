//! What can go wrong, in words that say what to do about it.

use std::fmt;
use std::path::PathBuf;

use crate::diagnostics::Step;
use crate::{Mismatch, SdkVersion, Soc};

/// The result of this crate's functions.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this crate.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// A chip that is not in the table.
    #[error("unknown SoC `{name}`; {}", suggest(.near))]
    UnknownSoc {
        name: String,
        near: Vec<&'static str>,
    },

    /// A chip that is given by id, generation and VTCM, and cannot be right.
    #[error("the chip `{name}` is not possible: {reason}")]
    ImpossibleSoc { name: String, reason: String },

    /// No SDK was named, and none is in the usual places.
    #[error(
        "Qualcomm's QNN libraries were not found (looked in {}). {}",
        list(.searched),
        if cfg!(target_arch = "x86_64") {
            "Run `ptero sdk install`, or point the option `qnn_sdk` or QNN_SDK_ROOT at an SDK"
        } else {
            "Put libQnnHtp.so, libQnnSystem.so and the Stub and Skel for this NPU in one folder, \
             and name it in LD_LIBRARY_PATH, ADSP_LIBRARY_PATH and DSP_LIBRARY_PATH; `ptero deploy` does that"
        }
    )]
    SdkNotFound { searched: Vec<PathBuf> },

    /// The folder that was named as the SDK lacks the libraries.
    #[error(
        "{} (from {origin}) holds no QNN SDK for this machine: libQnnHtp.so and libQnnSystem.so \
         should be in it, or in its lib/<target> folder",
        .path.display()
    )]
    NotAnSdk { path: PathBuf, origin: &'static str },

    /// The SDK has no libraries for the device.
    #[error("the SDK at {} lacks {}. {advice}", .root.display(), .missing.join(", "))]
    MissingDeviceLibraries {
        root: PathBuf,
        missing: Vec<String>,
        advice: &'static str,
    },

    /// The SDK has to be installed, and its licence has not been accepted.
    #[error(
        "Qualcomm's QNN libraries are needed, and come under Qualcomm's own licence \
         (Qualcomm_LICENSE.pdf in the Python package onnxruntime-qnn). Accept it with the option \
         `accept_qnn_license` to download them (100 MB), or point the option `qnn_sdk` or QNN_SDK_ROOT at an SDK"
    )]
    LicenseNotAccepted,

    /// Installing the SDK failed.
    #[error("cannot install Qualcomm's QNN libraries: {0}")]
    Install(String),

    /// A library cannot be opened, or is not what its name says.
    #[error("cannot load {}: {reason}", .path.display())]
    Library { path: PathBuf, reason: String },

    /// The library returned an error.
    #[error(transparent)]
    Call(Box<CallError>),

    /// The libraries are there, but they cannot reach an NPU.
    #[error(
        "the NPU (Hexagon DSP) cannot be opened: {cause}. Without an NPU, run the model's CPU twin \
         (the .cpu.pte file).\n{call}"
    )]
    NoNpu { cause: String, call: Box<CallError> },

    /// The compile spec is damaged.
    #[error("the QNN compile spec is damaged: {0}; download or export the file again")]
    BadSpec(String),

    /// The delegate's blob is damaged.
    #[error("the QNN delegate's data is damaged: {0}; download or export the file again")]
    BadBlob(String),

    /// The file holds a graph to be compiled on the device, not a context binary.
    #[error(
        "the file holds a graph to be prepared on the device ({format}), and only compiled context \
         binaries run here; export it again without ExecuTorch's `online_prepare`, or with `ptero export`"
    )]
    PreparedOnDevice { format: &'static str },

    /// The file needs a part of QNN that this crate does not drive.
    #[error(
        "the file needs {0}, which is not supported; export the model again with `ptero export`"
    )]
    UnsupportedFile(&'static str),

    /// Qualcomm's emulator cannot load a binary whose graphs share their weights.
    #[error(
        "the methods of this file share their weights, which a phone supports and Qualcomm's x86 \
         emulator does not; run its CPU twin (the .cpu.pte file), or export it with the option `emulator`"
    )]
    SharedWeightsOnEmulator,

    /// The binary was compiled for another chip.
    #[error(
        "the file was compiled for {file} and does not run on this {device}: {mismatch}; export it \
         again for this chip"
    )]
    WrongChip {
        file: Soc,
        device: Soc,
        mismatch: Mismatch,
    },

    /// The binary is newer than the libraries.
    #[error(
        "the file was compiled with QNN SDK {file}, and the libraries here are {runtime}; use \
         libraries of {file} or later, or export again with the older SDK"
    )]
    RuntimeTooOld {
        file: SdkVersion,
        runtime: SdkVersion,
    },

    /// The delegate's arguments do not fit the compiled graph.
    #[error("the program does not fit its QNN graph `{graph}`: {reason}")]
    Binding { graph: String, reason: String },

    /// A graph cannot be expressed for the HTP.
    #[error("cannot compile {what} for the NPU: {reason}")]
    Lowering { what: String, reason: String },

    /// A graph's constant cannot be read.
    #[cfg(feature = "export")]
    #[error(transparent)]
    Graph(#[from] ptero_exir::Error),

    /// Reading or writing a file failed.
    #[error("cannot {action} {}: {cause}", .path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: std::io::Error,
    },
}

impl Error {
    /// The library's own report, if this error has one.
    pub fn call(&self) -> Option<&CallError> {
        match self {
            Self::Call(call) | Self::NoNpu { call, .. } => Some(call),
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
