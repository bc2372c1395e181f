//! The one logger that all sessions of a library share.
//!
//! The library finds a handle's logger by the handle's number, and gives out freed numbers again.
//! Freeing a logger can so silence another thread's session, whose compile then counts no traffic.
//! This one is never freed.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

use super::{Library, call, lock, log};
use crate::{CallError, sys};

struct Logger {
    handle: usize,
    level: u32,
}

/// By the address of each library's provider.
static LOGGERS: Mutex<BTreeMap<usize, Logger>> = Mutex::new(BTreeMap::new());

/// The logger of `library`, which from now on reports at least down to `level`.
pub(super) fn at_level(library: &Library, level: u32) -> Result<sys::Handle, CallError> {
    let htp = &library.htp;
    let mut loggers = lock(&LOGGERS);
    let logger = match loggers.entry(library.provider) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(place) => {
            let mut handle = null_mut();
            // SAFETY: the call gets a place for its handle.
            unsafe {
                call!(
                    CREATE_LOG,
                    htp.log_create,
                    log::callback,
                    level,
                    &mut handle
                )
            }?;
            let handle = handle.expose_provenance();
            place.insert(Logger { handle, level })
        }
    };
    let handle = with_exposed_provenance_mut(logger.handle);
    if logger.level < level {
        // SAFETY: the handle is never freed.
        unsafe { call!(CREATE_LOG, htp.log_set_level, handle, level) }?;
        logger.level = level;
    }
    Ok(handle)
}
