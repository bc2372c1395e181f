//! The NPU's warnings, which travel to Kotlin with the reply to the request that met them.

use std::cell::RefCell;
use std::sync::Once;

thread_local! {
    static HEARD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Keeps warnings from stderr, which an app does not have.
pub fn listen() {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| {
        ptero_backend_qnn::diagnostics::observe_warnings(|warning| {
            HEARD.with_borrow_mut(|heard| heard.push(warning.into()));
        });
    });
}

/// Those of this thread since the last call.
pub fn take() -> Vec<String> {
    HEARD.take()
}
