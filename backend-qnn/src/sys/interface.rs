//! The function table of `libQnnHtp.so`.

use std::ffi::{c_char, c_void};

use super::{
    Config, Handle, Infrastructure, MemoryDescriptor, Operator, PlatformInfo, Status, Tensor,
};

pub const GET_PROVIDERS: &str = "QnnInterface_getProviders";
pub const HTP_BACKEND_ID: u32 = 6;
pub const API_MAJOR: u32 = 2;

pub const LOG_ERROR: u32 = 1;
pub const LOG_WARN: u32 = 2;
pub const LOG_INFO: u32 = 3;

pub const PROFILE_DETAILED: u32 = 2;
pub const EVENT_OPERATOR: u32 = 404;
pub const UNIT_MICROSECONDS: u32 = 1;
pub const UNIT_CYCLES: u32 = 3;

/// A `va_list` argument, which both x86-64 and AArch64 pass as an address.
pub type VaList = *mut c_void;
pub type LogCallback = unsafe extern "C" fn(*const c_char, u32, u64, VaList);
pub type GetProviders<P> = unsafe extern "C" fn(*mut *const *const P, *mut u32) -> Status;

/// A list that ends in a null pointer.
pub type Configs = *const *const Config;

#[repr(C)]
pub struct Provider {
    pub backend_id: u32,
    pub name: *const c_char,
    pub core_version: [u32; 3],
    pub backend_version: [u32; 3],
    pub functions: Functions,
}

#[repr(C)]
pub struct ProfileEvent {
    pub kind: u32,
    pub unit: u32,
    pub value: u64,
    pub name: *const c_char,
}

macro_rules! function {
    ($($argument:ty),*) => { Option<unsafe extern "C" fn($($argument),*) -> $crate::sys::Status> };
}
pub(super) use function;

/// The start of the table, which every 2.x release has. The arrays step over entries that we
/// never call.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Functions {
    pub unused_0: [usize; 1],
    pub backend_create: function!(Handle, Configs, *mut Handle),
    pub unused_2: [usize; 2],
    pub backend_build_id: function!(*mut *const c_char),
    pub unused_5: [usize; 2],
    pub backend_validate: function!(Handle, Operator),
    pub backend_free: function!(Handle),
    pub context_create: function!(Handle, Handle, Configs, *mut Handle),
    pub unused_10: [usize; 1],
    pub context_binary_size: function!(Handle, *mut u64),
    pub context_binary: function!(Handle, *mut u8, u64, *mut u64),
    pub context_from_binary:
        function!(Handle, Handle, Configs, *const u8, u64, *mut Handle, Handle),
    pub context_free: function!(Handle, Handle),
    pub graph_create: function!(Handle, *const c_char, Configs, *mut Handle),
    pub unused_16: [usize; 1],
    pub graph_configure: function!(Handle, Configs),
    pub graph_add_node: function!(Handle, Operator),
    pub graph_finalize: function!(Handle, Handle, Handle),
    pub graph_retrieve: function!(Handle, *const c_char, *mut Handle),
    pub graph_execute: function!(Handle, *const Tensor, u32, *mut Tensor, u32, Handle, Handle),
    pub unused_22: [usize; 2],
    pub tensor_create: function!(Handle, *mut Tensor),
    pub log_create: function!(LogCallback, u32, *mut Handle),
    pub log_set_level: function!(Handle, u32),
    pub unused_27: [usize; 1],
    pub profile_create: function!(Handle, u32, *mut Handle),
    pub unused_29: [usize; 1],
    pub profile_events: function!(Handle, *mut *const u64, *mut u32),
    pub profile_sub_events: function!(u64, *mut *const u64, *mut u32),
    pub profile_event: function!(u64, *mut ProfileEvent),
    pub unused_33: [usize; 1],
    pub profile_free: function!(Handle),
    pub memory_register: function!(Handle, *const MemoryDescriptor, u32, *mut Handle),
    pub memory_deregister: function!(*const Handle, u32),
    pub platform_info: function!(Handle, *mut *const PlatformInfo),
    pub platform_info_free: function!(Handle, *const PlatformInfo),
    pub device_infrastructure: function!(*mut *const Infrastructure),
    pub device_create: function!(Handle, Configs, *mut Handle),
    pub unused_41: [usize; 2],
    pub device_free: function!(Handle),
}
