//! Shares the emulator's on-chip memory (VTCM), of which a process has one.
//!
//! Compiling or loading a graph for another size replaces that memory. Contexts that were loaded
//! before then point to the old one, and fail with error 1100 until they are loaded again.

use std::sync::{Condvar, Mutex};

use super::{Library, lock};

struct State {
    mb: u32,
    replacements: u64,
    leases: usize,
}

static STATE: Mutex<State> = Mutex::new(State {
    mb: 0,
    replacements: 0,
    leases: 0,
});
static UNUSED: Condvar = Condvar::new();

/// The memory that a context was loaded into.
#[derive(Clone, Copy)]
pub enum Vtcm {
    OnChip,
    Emulated { replacements: u64 },
}

impl Vtcm {
    /// `None` if the memory has been replaced.
    pub fn lease(self) -> Option<VtcmLease> {
        if let Self::Emulated { replacements } = self {
            let mut state = lock(&STATE);
            if state.replacements != replacements {
                return None;
            }
            state.leases += 1;
        }
        Some(VtcmLease(self))
    }
}

/// Keeps the memory from being replaced.
pub struct VtcmLease(Vtcm);

impl VtcmLease {
    /// Waits until nobody uses another size, so a thread that holds a lease must not call this.
    pub fn of_size(library: &Library, mb: u32) -> Self {
        if !library.is_emulator {
            return Self(Vtcm::OnChip);
        }
        let mut state = UNUSED
            .wait_while(lock(&STATE), |state| state.mb != mb && state.leases > 0)
            .unwrap_or_else(|poison| poison.into_inner());
        state.replacements += u64::from(state.mb != mb);
        state.mb = mb;
        state.leases += 1;
        Self(Vtcm::Emulated {
            replacements: state.replacements,
        })
    }

    pub fn vtcm(&self) -> Vtcm {
        self.0
    }
}

impl Drop for VtcmLease {
    fn drop(&mut self) {
        if let Vtcm::Emulated { .. } = self.0 {
            let mut state = lock(&STATE);
            state.leases -= 1;
            if state.leases == 0 {
                UNUSED.notify_all();
            }
        }
    }
}
