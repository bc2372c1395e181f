//! Sizes and offsets as a C compiler gives them for Qualcomm's public headers (SDK 2.36).

use std::mem::offset_of;

use super::*;

macro_rules! assert_layout {
    ($type:ty $(= $size:literal)?; $($($field:ident).+ @ $offset:literal),*) => {
        $(assert_eq!(size_of::<$type>(), $size, "size of {}", stringify!($type));)?
        $(assert_eq!(offset_of!($type, $($field).+), $offset, stringify!($type, $($field).+));)*
    };
}

#[test]
fn tensors_and_operators() {
    assert_layout!(Tensor = 144; id @ 8, name @ 16, role @ 24, data_type @ 32, quantization @ 40,
        rank @ 80, dims @ 88, memory_kind @ 96, memory @ 104, dynamic_dims @ 120, is_produced @ 140);
    assert_layout!(Quantization = 40; data @ 8);
    assert_layout!(PerAxis = 16;);
    assert_layout!(NarrowPerAxis = 32; scales @ 16);
    assert_layout!(BlockExpansion = 40; blocks_per_channel @ 16, multipliers @ 32);
    assert_layout!(Scalar = 16;);
    assert_layout!(Param = 160; value @ 16);
    assert_layout!(Operator = 80; params @ 40, outputs @ 72);
}

#[test]
fn function_tables() {
    assert_layout!(Provider; core_version @ 16, functions.backend_create @ 48,
        functions.backend_build_id @ 72, functions.backend_validate @ 96,
        functions.context_from_binary @ 144, functions.graph_execute @ 208,
        functions.tensor_create @ 232, functions.log_create @ 240, functions.profile_free @ 312,
        functions.memory_register @ 320, functions.device_infrastructure @ 352,
        functions.device_free @ 384);
    assert_layout!(SystemProvider; functions.create @ 32, functions.free @ 56);
    assert_eq!(size_of::<SystemProvider>(), 64);
    assert_layout!(DlcFunctions; from_binary @ 40, compose @ 48, free @ 64);
    assert_layout!(Infrastructure; vote @ 24);
}

#[test]
fn device_structures() {
    assert_layout!(Config = 16;);
    assert_layout!(PlatformInfo = 24; device_count @ 8, devices @ 16);
    assert_layout!(HardwareDevice = 40; id @ 8, core_count @ 16, cores @ 24, chip @ 32);
    assert_layout!(Core = 24; id @ 8);
    assert_layout!(ChipInfo = 32; vtcm_mb @ 8, soc_id @ 16, dlbc @ 21, arch @ 24);
    assert_layout!(MemoryDescriptor = 48; data_type @ 24, kind @ 28, shared @ 32);
    assert_layout!(SharedBuffer = 32; size @ 8, fd @ 16, offset @ 24);
    assert_layout!(ProfileEvent = 24; unit @ 4, value @ 8, name @ 16);
}

#[test]
fn binary_metadata() {
    assert_layout!(BinaryInfoV1; head.build_id @ 16, hardware @ 88, graph_count @ 120, graphs @ 128);
    assert_layout!(BinaryInfoV3; graph_count @ 96, graphs @ 104);
    assert_layout!(GraphInfo = 88; outputs @ 40, blob @ 72);
    assert_layout!(GraphBlob; spill_fill_bytes @ 8, vtcm_mb @ 16);
    assert_layout!(HardwareBlob = 24; spill_fill_bytes @ 16);
}
