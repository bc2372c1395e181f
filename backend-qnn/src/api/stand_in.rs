//! Makes the emulator pass for a phone. The calls that only a device has are recorded and answered
//! here; all others, the execution of graphs included, go to Qualcomm's library.

#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]

use std::alloc::Layout;
use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{null, null_mut, without_provenance_mut};
use std::sync::mpsc::Sender;
use std::sync::{LazyLock, Mutex};

use super::library::slice;
use super::{Library, RpcAllocator, with_configs};
use crate::sys::{self, Configs, Custom, Handle, Status};
use crate::{Sdk, Soc};

/// A call that reached the device. Contexts are numbered from 1, in the order of loading.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The words of each power option, its tag first.
    Vote(Vec<Vec<u32>>),
    DestroyVoter,
    FreeDevice,
    /// With the leader of its spill-fill group (0 to start one), and the buffer's size.
    Load(usize, Option<(usize, u64)>),
    FreeContext(usize),
    Register {
        fd: i32,
        offset: u64,
        size: u64,
    },
    Deregister,
    FreeBuffer(i32),
    /// With how many of its tensors are in shared buffers.
    Execute(usize),
}

/// The device of the current thread.
#[derive(Default)]
pub struct Phone {
    pub events: Vec<Event>,
    /// The calls that fail, by the name of their function here.
    pub faults: Vec<&'static str>,
    /// The NPU's cores.
    pub cores: u32,
    /// For each context, whether it was loaded with an estimate of its inputs and outputs.
    pub estimates: Vec<bool>,
    /// The contexts that a restart of the DSP has voided. No graph runs until they are freed.
    void: Vec<usize>,
    soc: Option<Soc>,
    contexts: Vec<Handle>,
    /// A buffer's position is its file descriptor.
    buffers: Vec<(*mut u8, Layout)>,
    registered: HashMap<Handle, *mut u8>,
    registrations: usize,
}

impl Phone {
    pub fn restart_dsp(&mut self) {
        let is_live = |number: &usize| !self.contexts[number - 1].is_null();
        self.void = (1..=self.contexts.len()).filter(is_live).collect();
    }
}

/// Gets the votes of threads that have no phone, which are the idle timers.
pub static TIMER_VOTES: Mutex<Option<Sender<Event>>> = Mutex::new(None);

thread_local! {
    pub static PHONE: RefCell<Phone> = RefCell::default();
}

pub const VOTER: u32 = 77;
/// What the profile of every call holds: names and cycles.
const OPERATORS: [(&std::ffi::CStr, u64); 2] = [
    (c"first:OpId_17 (cycles)", 1000),
    (c"second:OpId_23 (cycles)", 3000),
];

static REAL: LazyLock<(Library, Sdk)> = LazyLock::new(|| {
    let root = std::env::var_os("QNN_SDK_ROOT").expect("this test needs QNN_SDK_ROOT to be set");
    let sdk = Sdk::find(Some(root.as_ref())).unwrap();
    (Library::open(&sdk).unwrap(), sdk)
});

pub fn sdk() -> &'static Sdk {
    &REAL.1
}

/// The libraries of a phone with this chip.
pub fn library(soc: Soc) -> Library {
    PHONE.with_borrow_mut(|phone| phone.soc = Some(soc));
    let htp = sys::Functions {
        platform_info: Some(platform_info),
        platform_info_free: Some(platform_info_free),
        device_create: Some(device_create),
        device_free: Some(device_free),
        device_infrastructure: Some(device_infrastructure),
        context_from_binary: Some(context_from_binary),
        context_free: Some(context_free),
        memory_register: Some(memory_register),
        memory_deregister: Some(memory_deregister),
        graph_execute: Some(graph_execute),
        profile_events: Some(profile_events),
        profile_sub_events: Some(profile_sub_events),
        profile_event: Some(profile_event),
        ..REAL.0.htp
    };
    Library {
        htp,
        is_emulator: false,
        ..REAL.0
    }
}

/// FastRPC's allocator, as an old device has it.
pub fn allocator() -> RpcAllocator {
    RpcAllocator(sys::RpcFunctions {
        alloc,
        alloc2: None,
        free,
        to_fd,
    })
}

fn record(event: Event) -> Status {
    PHONE.with_borrow_mut(|phone| phone.events.push(event));
    0
}

fn fails(function: &str) -> bool {
    PHONE.with_borrow(|phone| phone.faults.contains(&function))
}

fn soc() -> Soc {
    PHONE.with_borrow(|phone| phone.soc.unwrap())
}

fn leak<T>(value: T) -> *const T {
    Box::into_raw(Box::new(value))
}

unsafe fn until_null<'a, T>(list: *const *const T) -> Vec<&'a T> {
    let indices = (0..).take_while(|_| !list.is_null());
    indices
        .map_while(|index| (*list.add(index)).as_ref())
        .collect()
}

unsafe extern "C" fn platform_info(_: Handle, info: *mut *const sys::PlatformInfo) -> Status {
    let chip = leak(sys::ChipInfo {
        kind: sys::DEVICE_ON_CHIP,
        vtcm_mb: soc().vtcm_mb as usize,
        soc_id: soc().id,
        signed_process: 0,
        dlbc: 0,
        arch: soc().arch.0,
    });
    let devices = leak(sys::HardwareDevice {
        version: 1,
        padding: 0,
        id: 0,
        kind: 0,
        core_count: PHONE.with_borrow(|phone| phone.cores),
        cores: null(),
        chip,
    });
    *info = leak(sys::PlatformInfo {
        version: 1,
        padding: 0,
        device_count: 1,
        devices,
    });
    0
}

unsafe extern "C" fn platform_info_free(_: Handle, _: *const sys::PlatformInfo) -> Status {
    0
}

unsafe extern "C" fn device_create(logger: Handle, _: Configs, device: *mut Handle) -> Status {
    if fails("device_create") {
        return 14001;
    }
    let chip = Custom::packed(sys::device_option::SOC, &[soc().id; 2]);
    with_configs(&[chip], None, |configs| {
        REAL.0.htp.device_create.unwrap()(logger, configs, device)
    })
}

unsafe extern "C" fn device_free(device: Handle) -> Status {
    record(Event::FreeDevice);
    REAL.0.htp.device_free.unwrap()(device)
}

unsafe extern "C" fn device_infrastructure(table: *mut *const sys::Infrastructure) -> Status {
    *table = leak(sys::Infrastructure {
        kind: sys::INFRASTRUCTURE_PERFORMANCE,
        create_voter: Some(create_voter),
        destroy_voter: Some(destroy_voter),
        vote: Some(vote),
    });
    0
}

unsafe extern "C" fn create_voter(_: u32, _: u32, voter: *mut u32) -> Status {
    *voter = VOTER;
    if fails("create_voter") { 1003 } else { 0 }
}

unsafe extern "C" fn destroy_voter(voter: u32) -> Status {
    assert_eq!(voter, VOTER);
    record(Event::DestroyVoter)
}

unsafe extern "C" fn vote(voter: u32, options: *const *const Custom) -> Status {
    assert_eq!(voter, VOTER);
    let words = |option: &Custom| {
        let len = option.0.iter().rposition(|word| *word != 0).unwrap() + 1;
        option.0[..len].to_vec()
    };
    let vote = Event::Vote(until_null(options).into_iter().map(words).collect());
    if PHONE.with_borrow(|phone| phone.soc.is_none())
        && let Some(sender) = &*TIMER_VOTES.lock().unwrap()
    {
        let _ = sender.send(vote.clone());
    }
    record(vote)
}

fn context_number(handle: Handle) -> usize {
    let position = PHONE.with_borrow(|phone| phone.contexts.iter().rposition(|it| *it == handle));
    position
        .filter(|_| !handle.is_null())
        .map_or(0, |index| index + 1)
}

unsafe extern "C" fn context_from_binary(
    backend: Handle,
    device: Handle,
    configs: Configs,
    bytes: *const u8,
    len: u64,
    context: *mut Handle,
    profile: Handle,
) -> Status {
    #[repr(C)]
    struct Group {
        option: u32,
        leader: Handle,
        bytes: u64,
    }
    let mut options = until_null(configs);
    let estimation = options.pop_if(|it| *it.value.cast::<[u32; 3]>() == [6, 0, 1]);
    PHONE.with_borrow_mut(|phone| phone.estimates.push(estimation.is_some()));
    let group = options.first().map(|config| {
        let group = &*config.value.cast::<Group>();
        assert_eq!((config.kind, group.option), (0, 2));
        (context_number(group.leader), group.bytes)
    });
    let load = REAL.0.htp.context_from_binary.unwrap();
    let status = load(backend, device, null(), bytes, len, context, profile);
    PHONE.with_borrow_mut(|phone| phone.contexts.push(*context));
    record(Event::Load(context_number(*context), group));
    status
}

unsafe extern "C" fn context_free(context: Handle, profile: Handle) -> Status {
    let number = context_number(context);
    PHONE.with_borrow_mut(|phone| {
        phone.contexts[number - 1] = null_mut();
        phone.void.retain(|void| *void != number);
    });
    record(Event::FreeContext(number));
    REAL.0.htp.context_free.unwrap()(context, profile)
}

unsafe extern "C" fn memory_register(
    _: Handle,
    descriptor: *const sys::MemoryDescriptor,
    _: u32,
    handle: *mut Handle,
) -> Status {
    if fails("memory_register") {
        return 8003;
    }
    let sys::SharedBuffer {
        kind,
        size,
        fd,
        offset,
    } = *(*descriptor).shared;
    assert_eq!(((*descriptor).kind, kind), (2, 1));
    PHONE.with_borrow_mut(|phone| {
        phone.registrations += 1;
        *handle = without_provenance_mut(phone.registrations);
        let data = phone.buffers[fd as usize].0.add(offset as usize);
        phone.registered.insert(*handle, data);
    });
    record(Event::Register { fd, offset, size })
}

unsafe extern "C" fn memory_deregister(handle: *const Handle, _: u32) -> Status {
    PHONE.with_borrow_mut(|phone| phone.registered.remove(&*handle).unwrap());
    record(Event::Deregister)
}

/// The emulator gets each shared tensor at the address that its registration names.
unsafe extern "C" fn graph_execute(
    graph: Handle,
    inputs: *const sys::Tensor,
    input_count: u32,
    outputs: *mut sys::Tensor,
    output_count: u32,
    profile: Handle,
    signal: Handle,
) -> Status {
    if PHONE.with_borrow(|phone| !phone.void.is_empty()) {
        return 1007;
    }
    let mut tensors = [slice(inputs, input_count), slice(outputs, output_count)].concat();
    let mut shared = 0;
    for tensor in &mut tensors {
        if tensor.memory_kind == sys::MEMORY_HANDLE {
            shared += 1;
            tensor.memory_kind = sys::MEMORY_RAW;
            tensor.memory = PHONE
                .with_borrow(|phone| phone.registered[&tensor.memory])
                .cast();
            tensor.memory_size = slice(tensor.dims, tensor.rank).iter().product::<u32>()
                * sys::data_type::bytes(tensor.data_type).unwrap() as u32;
        }
    }
    record(Event::Execute(shared));
    let (inputs, outputs) = tensors.split_at_mut(input_count as usize);
    let execute = REAL.0.htp.graph_execute.unwrap();
    execute(
        graph,
        inputs.as_ptr(),
        input_count,
        outputs.as_mut_ptr(),
        output_count,
        profile,
        signal,
    )
}

unsafe extern "C" fn profile_events(_: Handle, ids: *mut *const u64, count: *mut u32) -> Status {
    (*ids, *count) = (&100, 1);
    0
}

unsafe extern "C" fn profile_sub_events(_: u64, ids: *mut *const u64, count: *mut u32) -> Status {
    (*ids, *count) = ([0, 1].as_ptr(), 2);
    0
}

unsafe extern "C" fn profile_event(id: u64, event: *mut sys::ProfileEvent) -> Status {
    let (name, value) = OPERATORS[id as usize];
    *event = sys::ProfileEvent {
        kind: sys::EVENT_OPERATOR,
        unit: sys::UNIT_CYCLES,
        value,
        name: name.as_ptr(),
    };
    0
}

unsafe extern "C" fn alloc(heap: i32, flags: u32, len: i32) -> *mut c_void {
    assert_eq!((heap, flags), (25, 1));
    if fails("alloc") {
        return null_mut();
    }
    let layout = Layout::from_size_align(len as usize, 4096).unwrap();
    let data = std::alloc::alloc(layout);
    data.write_bytes(0xa5, layout.size());
    PHONE.with_borrow_mut(|phone| phone.buffers.push((data, layout)));
    data.cast()
}

unsafe extern "C" fn to_fd(data: *mut c_void) -> i32 {
    let is_it = |(other, _): &(*mut u8, Layout)| *other == data.cast();
    PHONE.with_borrow(|phone| phone.buffers.iter().rposition(is_it).unwrap() as i32)
}

unsafe extern "C" fn free(data: *mut c_void) {
    let fd = to_fd(data);
    std::alloc::dealloc(
        data.cast(),
        PHONE.with_borrow(|phone| phone.buffers[fd as usize].1),
    );
    record(Event::FreeBuffer(fd));
}
