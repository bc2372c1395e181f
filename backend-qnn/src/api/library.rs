//! Opens Qualcomm's libraries and copies their function tables.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::path::Path;
use std::ptr::{from_ref, null, with_exposed_provenance};

use super::{call, enter};
use crate::diagnostics::Step;
use crate::{Error, Result, Sdk, SdkVersion, sys};

/// The function tables of `libQnnHtp.so` and `libQnnSystem.so`, or of a stand-in.
#[derive(Clone, Copy)]
pub struct Library {
    pub(super) htp: sys::Functions,
    pub(super) system: sys::SystemFunctions,
    pub(super) dlc: sys::DlcFunctions,
    /// The address of the HTP's provider.
    pub(super) provider: usize,
    pub(super) api_minor: u32,
    /// On x86 the library emulates whichever chip it is told to.
    pub is_emulator: bool,
}

impl Library {
    pub fn open(sdk: &Sdk) -> Result<Self> {
        let (htp_path, system_path) = (sdk.htp_library(), sdk.system_library());
        // SAFETY: these are the types that QNN's interface gives the two entry points.
        let (htp, system) = unsafe {
            (
                providers::<sys::Provider>(&htp_path, sys::GET_PROVIDERS)?,
                providers::<sys::SystemProvider>(&system_path, sys::GET_SYSTEM_PROVIDERS)?,
            )
        };
        let unusable = |path: &Path, interface: &str| Error::Library {
            path: path.into(),
            reason: format!("it does not offer {interface}; use a 2.x release of the SDK"),
        };
        let htp = (htp.into_iter())
            .find(|htp| {
                htp.backend_id == sys::HTP_BACKEND_ID && htp.core_version[0] == sys::API_MAJOR
            })
            .ok_or_else(|| unusable(&htp_path, "version 2 of the HTP interface"))?;
        let system = (system.into_iter())
            .find(|system| system.version[0] == sys::SYSTEM_API_MAJOR)
            .ok_or_else(|| unusable(&system_path, "version 1 of the system interface"))?;
        let api_minor = htp.core_version[1];
        let dlc = match api_minor {
            ..sys::DLC_API_MINOR => sys::DlcFunctions::default(),
            // SAFETY: in these releases the table goes on beyond what `SystemProvider` declares.
            _ => unsafe {
                let end = from_ref(system).expose_provenance() + size_of::<sys::SystemProvider>();
                with_exposed_provenance::<sys::DlcFunctions>(end).read()
            },
        };
        Ok(Self {
            dlc,
            provider: from_ref(htp).expose_provenance(),
            htp: htp.functions,
            system: system.functions,
            api_minor,
            is_emulator: cfg!(target_arch = "x86_64"),
        })
    }

    pub fn version(&self) -> Option<SdkVersion> {
        SdkVersion::parse(&self.build_id())
    }

    /// Empty if the library does not say.
    pub fn build_id(&self) -> String {
        let mut id = null();
        // SAFETY: the library stores the address of a static string.
        unsafe {
            let asked = call!(BUILD_ID, self.htp.backend_build_id, &mut id);
            asked.map(|()| string(id)).unwrap_or_default()
        }
    }
}

/// Opens a library for good: it starts threads and exit handlers, so unloading it is not safe.
pub(super) fn open_forever(path: &Path) -> Result<&'static libloading::Library> {
    // Resolving links lets the library find its dependencies relative to its real place.
    let real = if path.is_absolute() {
        path.canonicalize().ok()
    } else {
        None
    };
    // SAFETY: running the initializers of the library that the user chose is the purpose here.
    let opened = enter(&Step::LOAD_LIBRARY, || unsafe {
        libloading::Library::new(real.as_deref().unwrap_or(path))
    });
    match opened {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(Error::Library {
            path: path.into(),
            reason: explain(&error.to_string()),
        }),
    }
}

fn explain(loader_error: &str) -> String {
    let mend = if loader_error.contains("libatomic") {
        "install the system's libatomic (libatomic1 on Debian and Ubuntu)"
    } else if loader_error.contains("libc++") || loader_error.contains("libunwind") {
        "a wheel's libraries need its onnxruntime_qnn.libs folder beside their own, and a full \
         SDK's need the system's libc++"
    } else if loader_error.contains("GLIBC") {
        "the library needs a newer Linux distribution"
    } else {
        "check that the SDK is complete, and built for this machine"
    };
    format!("{loader_error}; {mend}")
}

/// # Safety
/// `symbol` must list providers of type `P`.
unsafe fn providers<P>(path: &Path, symbol: &str) -> Result<Vec<&'static P>> {
    let library = open_forever(path)?;
    let (mut list, mut count) = (null(), 0);
    // SAFETY: the caller vouches for the type; the providers are statics of a library that stays.
    unsafe {
        let get = library
            .get::<sys::GetProviders<P>>(symbol.as_bytes())
            .map_err(|_| Error::Library {
                path: path.into(),
                reason: format!("it has no {symbol}, so it is not Qualcomm's library"),
            })?;
        call!(LOAD_LIBRARY, Some(*get), &mut list, &mut count)?;
        Ok(slice(list, count)
            .iter()
            .filter_map(|provider| provider.as_ref())
            .collect())
    }
}

/// # Safety
/// Unless it is null, `first` must point to `count` values that outlive `'a`.
pub(super) unsafe fn slice<'a, T>(first: *const T, count: u32) -> &'a [T] {
    if first.is_null() {
        &[]
    } else {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(first, count as usize) }
    }
}

/// # Safety
/// `text` must be null or a C string.
pub(super) unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        String::new()
    } else {
        // SAFETY: the caller's promise.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
    }
}
