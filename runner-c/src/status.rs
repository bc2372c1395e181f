//! How errors and panics become a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ptero_runner_llama::{Error, ErrorKind, Explain, Problem};

/// The outcome of a call. Later versions may add failures, so treat all but `OK` as one.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PteroStatus {
    /// The call succeeded.
    Ok = 0,
    /// The file cannot be loaded or run.
    Failed = 1,
    /// A pointer is null, a text is not UTF-8, or an option is out of range.
    InvalidArgument = 2,
    /// The prompt does not fit the model's context. The conversation is as it was.
    PromptTooLong = 3,
    /// The model is in use by another call.
    Busy = 4,
    /// ptero has a bug. The model can only be freed.
    Internal = 5,
    /// A saved state cannot be read or written, or is damaged.
    BadState = 6,
}

pub(crate) struct Failure(pub PteroStatus, pub Problem);

impl Failure {
    pub fn invalid(message: impl Into<Problem>) -> Self {
        Self(PteroStatus::InvalidArgument, message.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Option | ErrorKind::Schema => PteroStatus::InvalidArgument,
            ErrorKind::Context => PteroStatus::PromptTooLong,
            ErrorKind::State => PteroStatus::BadState,
            ErrorKind::File | ErrorKind::Device | ErrorKind::Other => PteroStatus::Failed,
        };
        Self(status, error.problem())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_FIX: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> PteroStatus {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let owned = panic.downcast_ref::<String>().map(String::as_str);
        let cause = owned.or(panic.downcast_ref().copied()).unwrap_or("a panic");
        let message = format!("this is a bug in ptero, so please report it: {cause}");
        Err(Failure(PteroStatus::Internal, message.into()))
    });
    let Err(Failure(status, problem)) = outcome else {
        return PteroStatus::Ok;
    };
    let fix = problem.fix.as_deref().unwrap_or_default();
    // A thread that is ending may have dropped its storage.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(&problem.message())));
    let _ = LAST_FIX.try_with(|last| last.replace(c_string(fix)));
    status
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\u{FFFD}")).unwrap_or_default()
}

/// The cause and the fix of this thread's last failure, in UTF-8. Never null.
///
/// The text is valid until another call fails on this thread, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn ptero_last_error() -> *const c_char {
    (LAST_ERROR.try_with(|last| last.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

/// The fix alone, with which `ptero_last_error` ends, and valid as long. Empty if none is known.
#[unsafe(no_mangle)]
pub extern "C" fn ptero_last_fix() -> *const c_char {
    (LAST_FIX.try_with(|last| last.borrow().as_ptr())).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn last_error() -> String {
        LAST_ERROR.with_borrow(|last| last.to_string_lossy().into())
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message_of_its_thread() {
        assert_eq!(guard(|| panic!("a zero\0byte")), PteroStatus::Internal);
        assert!(last_error().ends_with("report it: a zero\u{FFFD}byte"));
        assert_eq!(guard(|| std::panic::panic_any(7)), PteroStatus::Internal);
        assert_eq!(guard(|| Ok(())), PteroStatus::Ok);
        assert!(last_error().ends_with("a panic"));
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}
