//! A safe layer over QNN. Each handle is released on drop and keeps alive what it depends on:
//! graph, context, session, library.

#[cfg(feature = "export")]
pub mod builder;
mod context;
pub mod dlc;
mod library;
mod log;
pub mod logcat;
mod logger;
mod metadata;
mod power;
mod profile;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod quiet;
mod rpc_memory;
mod session;
#[cfg(all(test, feature = "export", target_os = "linux"))]
pub mod stand_in;
mod vote;
mod vtcm;

use std::sync::{Mutex, MutexGuard};

pub use context::{Context, Graph, Memory, Registration, SpillFillGroup};
pub use library::Library;
pub use metadata::{GraphInfo, Metadata, TensorInfo};
pub use power::Performance;
pub use profile::{Profiler, Sample};
pub use rpc_memory::{RpcAllocator, RpcBuffer};
pub use session::{Session, SessionConfig};
pub use vtcm::{Vtcm, VtcmLease};

use crate::diagnostics::{self, Step};
use crate::{CallError, sys};

/// The library's log and parts of its state are process-wide, so one thread enters it at a time.
static ENTRY: Mutex<()> = Mutex::new(());

/// Locks a mutex whose data stays sound if a holder panics.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poison| poison.into_inner())
}

/// Runs `work`, which enters the library, with the step announced and the output captured.
fn enter<T>(step: &'static Step, work: impl FnOnce() -> T) -> T {
    let _entry = lock(&ENTRY);
    log::clear();
    diagnostics::announce(Some(step));
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    let _quiet = quiet::Quiet::begin();
    let result = work();
    diagnostics::announce(None);
    result
}

/// Turns a status into a result. `None` stands for a function that the library does not have.
fn check(step: &'static Step, status: Option<sys::Status>) -> Result<(), CallError> {
    const NOT_SUPPORTED: sys::Status = 1000;
    match status.unwrap_or(NOT_SUPPORTED) {
        0 => Ok(()),
        status => Err(CallError {
            step,
            code: status as u16,
            log: log::last_lines(),
        }),
    }
}

/// Calls one entry of a function table. Must be used inside `unsafe`.
macro_rules! call {
    ($step:ident, $function:expr, $($argument:expr),*) => {{
        let step = &$crate::diagnostics::Step::$step;
        $crate::api::enter(step, || {
            $crate::api::check(step, $function.map(|function| function($($argument),*)))
        })
    }};
}
use call;

/// Passes HTP options, and any others, to `work` as the null-terminated list that QNN takes.
fn with_configs<T>(
    custom: &[sys::Custom],
    other: Option<sys::Config>,
    work: impl FnOnce(sys::Configs) -> T,
) -> T {
    let wrap = |custom| sys::Config {
        kind: sys::CONFIG_CUSTOM,
        value: std::ptr::from_ref::<sys::Custom>(custom).cast(),
    };
    let configs: Vec<_> = custom.iter().map(wrap).chain(other).collect();
    let list: Vec<_> = configs
        .iter()
        .map(std::ptr::from_ref)
        .chain([std::ptr::null()])
        .collect();
    work(if configs.is_empty() {
        std::ptr::null()
    } else {
        list.as_ptr()
    })
}
