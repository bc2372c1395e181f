//! Options, platform descriptions, power votes and shared memory of the HTP.

use std::ffi::{c_char, c_void};

use super::interface::function;

pub const CONFIG_CUSTOM: u32 = 0;
pub const CONFIG_PLATFORM_INFO: u32 = 1;

/// One option of a device, context or graph.
#[repr(C)]
pub struct Config {
    pub kind: u32,
    pub value: *const c_void,
}

/// An HTP option: a tag in the first word, and a union behind it. The unions grow between SDK
/// releases, so the storage is zeroed and far larger than any of them.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Custom(pub [u32; 64]);

impl Custom {
    /// An option whose tag is followed by `words` from byte 4 on.
    pub fn packed(tag: u32, words: &[u32]) -> Self {
        let mut storage = [0; 64];
        storage[0] = tag;
        storage[1..=words.len()].copy_from_slice(words);
        Self(storage)
    }

    /// An option whose union holds an 8-byte member, and so starts at byte 8.
    pub fn aligned(tag: u32, words: &[u32]) -> Self {
        let mut custom = Self::packed(tag, &[]);
        custom.0[2..2 + words.len()].copy_from_slice(words);
        custom
    }
}

pub mod device_option {
    pub const SOC: u32 = 0;
    pub const SIGNED_PROCESS: u32 = 2;
}

pub mod context_option {
    pub const WEIGHT_SHARING: u32 = 1;
    pub const SPILL_FILL_GROUP: u32 = 2;
    pub const IO_MEMORY_ESTIMATION: u32 = 6;
}

pub mod graph_option {
    pub const OPTIMIZATION: u32 = 1;
    pub const PRECISION: u32 = 2;
    pub const VTCM_MB: u32 = 3;

    pub const OPTIMIZATION_LEVEL: u32 = 3;
    pub const PRECISION_FP16: u32 = 1;
}

pub mod power_option {
    pub const DCVS: u32 = 1;
    pub const RPC_LATENCY: u32 = 2;
    pub const RPC_POLLING: u32 = 3;
    pub const DDR_PERFORMANCE: u32 = 7;

    pub const MODE_POWER_SAVER: u32 = 0x4;
    pub const MODE_PERFORMANCE: u32 = 0x10;
}

pub mod voltage {
    pub const SVS2: u32 = 0x30;
    pub const SVS: u32 = 0x40;
    pub const SVS_PLUS: u32 = 0x50;
    pub const NOMINAL: u32 = 0x60;
    pub const NOMINAL_PLUS: u32 = 0x70;
    pub const TURBO: u32 = 0x80;
    pub const MAX: u32 = 0xa0;
}

#[repr(C)]
pub struct PlatformInfo {
    pub version: u32,
    pub padding: u32,
    pub device_count: u32,
    pub devices: *const HardwareDevice,
}

#[repr(C)]
pub struct HardwareDevice {
    pub version: u32,
    pub padding: u32,
    pub id: u32,
    pub kind: u32,
    pub core_count: u32,
    pub cores: *const Core,
    pub chip: *const ChipInfo,
}

#[repr(C)]
pub struct Core {
    pub version: u32,
    pub padding: u32,
    pub id: u32,
    pub kind: u32,
    pub extension: *const c_void,
}

pub const DEVICE_ON_CHIP: u32 = 0;

#[repr(C)]
pub struct ChipInfo {
    pub kind: u32,
    pub vtcm_mb: usize,
    pub soc_id: u32,
    pub signed_process: u8,
    pub dlbc: u8,
    pub arch: u32,
}

pub const INFRASTRUCTURE_PERFORMANCE: u32 = 0;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Infrastructure {
    pub kind: u32,
    pub create_voter: function!(u32, u32, *mut u32),
    pub destroy_voter: function!(u32),
    pub vote: function!(u32, *const *const Custom),
}

pub const MEMORY_CUSTOM: u32 = 2;
pub const SHARED_BUFFER: u32 = 1;

#[repr(C)]
pub struct MemoryDescriptor {
    pub rank: u32,
    pub dims: *const u32,
    pub shape_config: *const c_char,
    pub data_type: u32,
    pub kind: u32,
    pub shared: *const SharedBuffer,
    pub padding: u64,
}

#[repr(C)]
pub struct SharedBuffer {
    pub kind: u32,
    /// Of the whole allocation, not of the tensor.
    pub size: u64,
    pub fd: i32,
    pub offset: u64,
}

/// The allocator of the vendor's `libcdsprpc.so`.
#[derive(Clone, Copy)]
pub struct RpcFunctions {
    pub alloc: unsafe extern "C" fn(i32, u32, i32) -> *mut c_void,
    /// Takes a 64-bit size; older libraries lack it.
    pub alloc2: Option<unsafe extern "C" fn(i32, u32, usize) -> *mut c_void>,
    pub free: unsafe extern "C" fn(*mut c_void),
    pub to_fd: unsafe extern "C" fn(*mut c_void) -> i32,
}

pub const RPC_SYSTEM_HEAP: i32 = 25;
pub const RPC_DEFAULT_FLAGS: u32 = 1;
