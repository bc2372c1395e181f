//! Lets a device show that it answers as the twin did at export.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use crate::options::{self, PteroLoadOptions, Versioned};
use crate::status::{Failure, PteroStatus, guard};

/// What `ptero_selftest` found.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PteroSelftest {
    /// Set this to the struct's `sizeof`.
    pub size: usize,
    /// Whether the file is whole, and every method answers as the twin did.
    pub ok: bool,
    /// The KL divergence from the twin, in nats, of the method that is furthest from it. NaN if the
    /// file is too damaged to be run.
    pub kl: f64,
    /// The share of positions at which the twin's token is picked, or NaN.
    pub top1: f64,
    /// One JSON object with the chip, the versions, the failures and each method's speed. It is
    /// valid until this thread calls `ptero_selftest` again, or ends.
    pub json: *const c_char,
}

impl Versioned for PteroSelftest {}

thread_local! {
    static RECORD: RefCell<CString> = RefCell::default();
}

/// Verifies a `.pte` file, loads it, and holds each method against the answers that the export
/// stored in it. The model is released before this returns.
///
/// `PTERO_STATUS_OK` means that the test ran, and `result->ok` whether it passed. A file with no
/// probe, or one that does not load, gives `PTERO_STATUS_FAILED`.
///
/// # Safety
///
/// `path` is a C string, `options` is null or valid, and `result` can be read and written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_selftest(
    path: *const c_char,
    options: *const PteroLoadOptions,
    result: *mut PteroSelftest,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (path, options, size) = unsafe {
            (
                options::path(path),
                options::read(options)?.convert()?,
                options::check_size(result, "result")?,
            )
        };
        let Some(path) = path.filter(|_| !result.is_null()) else {
            return Err(Failure::invalid("path and result must not be null"));
        };
        // SAFETY: the caller's promise, and its size was checked.
        let report = |outcome| unsafe { options::write(result, size, outcome) };
        report(PteroSelftest::default());
        let found = ptero_runner_llama::selftest(path, &options)?;
        RECORD.set(CString::new(found.to_json()).unwrap_or_default());
        report(PteroSelftest {
            size,
            ok: found.ok,
            kl: found.kl.unwrap_or(f64::NAN),
            top1: found.top1.unwrap_or(f64::NAN),
            json: RECORD.with_borrow(|record| record.as_ptr()),
        });
        Ok(())
    })
}
