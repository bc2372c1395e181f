//! The function table of `libQnnSystem.so`, and the metadata that it reads from a binary.

use std::ffi::{c_char, c_void};

use super::interface::function;
use super::{Handle, Tensor};

pub const GET_SYSTEM_PROVIDERS: &str = "QnnSystemInterface_getProviders";
pub const SYSTEM_API_MAJOR: u32 = 1;

#[repr(C)]
pub struct SystemProvider {
    pub backend_id: u32,
    pub name: *const c_char,
    pub version: [u32; 3],
    pub functions: SystemFunctions,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct SystemFunctions {
    pub create: function!(*mut Handle),
    pub binary_info: function!(Handle, *const u8, u64, *mut *const BinaryInfo, *mut u64),
    pub unused_2: [usize; 1],
    pub free: function!(Handle),
}

/// The entries that follow [`SystemFunctions`] since [`DLC_API_MINOR`].
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct DlcFunctions {
    pub unused_4: [usize; 5],
    pub from_binary: function!(Handle, *const u8, u64, *mut Handle),
    pub compose: Compose,
    pub unused_11: [usize; 1],
    pub free: function!(Handle),
}

/// The core API of SDK 2.36, whose tables are known to reach that far.
pub const DLC_API_MINOR: u32 = 27;

/// The DLC, options for its graphs and their count, the backend, the context, the backend's
/// provider by value, a version of [`GraphInfo`], and the addresses for a list of that and its count.
#[cfg(not(target_arch = "x86_64"))]
type Compose = function!(
    Handle,
    *const c_void,
    u32,
    Handle,
    Handle,
    *const super::Provider,
    u32,
    *mut *mut GraphInfo,
    *mut u32
);

/// The same. The last two arguments are in [`ProviderByValue::rest`].
#[cfg(target_arch = "x86_64")]
type Compose = function!(
    Handle,
    *const c_void,
    u32,
    Handle,
    Handle,
    ProviderByValue,
    u32
);

/// The words by which a provider may have outgrown that of [`DLC_API_MINOR`].
pub const PROVIDER_GROWTH: usize = 256;

/// The stack that a function reads which takes a [`Provider`](super::Provider) by value.
#[repr(C)]
pub struct ProviderByValue {
    /// The five words before the functions, and the 68 functions of [`DLC_API_MINOR`].
    pub known: [usize; 73],
    pub rest: [*mut usize; PROVIDER_GROWTH],
}

/// What every version of the metadata starts with.
#[repr(C)]
pub struct BinaryInfo {
    pub version: u32,
    pub padding: u32,
    pub backend_id: u32,
    pub build_id: *const c_char,
    pub api_versions: [u32; 6],
    pub soc_version: *const c_char,
}

/// Versions 1 and 2.
#[repr(C)]
pub struct BinaryInfoV1 {
    pub head: BinaryInfo,
    pub blob_versions: [u32; 6],
    pub hardware_size: u32,
    pub hardware: *const HardwareBlob,
    pub context_size: u64,
    pub tensor_count: u32,
    pub tensors: *const Tensor,
    pub graph_count: u32,
    pub graphs: *const GraphInfo,
}

#[repr(C)]
pub struct BinaryInfoV3 {
    pub head: BinaryInfo,
    pub blob_version: [u32; 3],
    pub context_size: u64,
    pub tensor_count: u32,
    pub tensors: *const Tensor,
    pub graph_count: u32,
    pub graphs: *const GraphInfo,
}

/// Version 3. Earlier ones take the same room, and end before `blob_size`.
#[repr(C)]
pub struct GraphInfo {
    pub version: u32,
    pub name: *const c_char,
    pub input_count: u32,
    pub inputs: *const Tensor,
    pub output_count: u32,
    pub outputs: *const Tensor,
    pub updateable_count: u32,
    pub updateable: *const c_void,
    pub blob_size: u32,
    pub blob: *const GraphBlob,
    pub operator_range: [u32; 2],
}

#[repr(C)]
pub struct GraphBlob {
    pub version: u32,
    pub spill_fill_bytes: u64,
    pub vtcm_mb: u32,
}

#[repr(C)]
pub struct HardwareBlob {
    pub version: u32,
    pub padding: u32,
    pub graph_index: u32,
    pub spill_fill_bytes: u64,
}
