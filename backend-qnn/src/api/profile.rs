//! Reads the time that each operator took.

#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::library::{slice, string};
use super::{Session, call};
use crate::{CallError, sys};

/// What the library measured for one operator: cycles on a device, as a rule.
#[derive(Debug, PartialEq)]
pub enum Sample {
    Cycles(u64),
    Microseconds(u64),
}

pub struct Profiler {
    session: Arc<Session>,
    handle: sys::Handle,
}

// SAFETY: QNN's handles are not tied to a thread, and `enter` lets one thread use them at a time.
unsafe impl Send for Profiler {}

impl Profiler {
    pub fn new(session: Arc<Session>) -> Result<Self, CallError> {
        let mut handle = null_mut();
        // SAFETY: the backend is alive, and the handle has a place.
        unsafe {
            call!(
                PROFILE,
                session.library.htp.profile_create,
                session.backend,
                sys::PROFILE_DETAILED,
                &mut handle
            )?
        };
        Ok(Self { session, handle })
    }

    pub(super) fn handle(&self) -> sys::Handle {
        self.handle
    }

    /// The operators of the last execution, in order.
    pub fn operators(&self) -> Result<Vec<(String, Sample)>, CallError> {
        let htp = &self.session.library.htp;
        let mut operators = Vec::new();
        let (mut ids, mut count) = (null(), 0);
        // SAFETY: the lists and names that the library returns live as long as the profile's data,
        // which only the next execution replaces.
        unsafe {
            call!(
                PROFILE,
                htp.profile_events,
                self.handle,
                &mut ids,
                &mut count
            )?;
            for &parent in slice(ids, count) {
                let (mut ids, mut count) = (null(), 0);
                call!(
                    PROFILE,
                    htp.profile_sub_events,
                    parent,
                    &mut ids,
                    &mut count
                )?;
                for &id in slice(ids, count) {
                    let mut event = sys::ProfileEvent {
                        kind: 0,
                        unit: 0,
                        value: 0,
                        name: null(),
                    };
                    call!(PROFILE, htp.profile_event, id, &mut event)?;
                    let sample = match (event.kind, event.unit) {
                        (sys::EVENT_OPERATOR, sys::UNIT_CYCLES) => Sample::Cycles(event.value),
                        (sys::EVENT_OPERATOR, sys::UNIT_MICROSECONDS) => {
                            Sample::Microseconds(event.value)
                        }
                        _ => continue,
                    };
                    operators.push((string(event.name), sample));
                }
            }
        }
        Ok(operators)
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and its backend is alive.
        let _ = unsafe { call!(RELEASE, self.session.library.htp.profile_free, self.handle) };
    }
}
