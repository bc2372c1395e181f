//! Outages of the NPU.
//!
//! A restart of the DSP voids every handle. The call that notices it frees them all, loads its
//! graph again and repeats itself. If the DSP is not back by then, the call fails, and the outage
//! lasts until a later call or [`retry`] gets through.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::residence::Residence;
use crate::api::lock;
use crate::{Error, Result};

/// The pause before each attempt to load, as the DSP takes a moment to come back.
const PAUSES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_millis(250),
    Duration::from_secs(1),
];

type Observer = Box<dyn Fn(bool) + Send>;

/// The graph whose call began the outage.
static LOST: Mutex<Option<Weak<Residence>>> = Mutex::new(None);
static OBSERVER: Mutex<Option<Observer>> = Mutex::new(None);

/// Calls `observer` with true when an outage begins, and with false when it ends. It must not
/// call this crate.
pub fn observe(observer: impl Fn(bool) + Send + 'static) {
    *lock(&OBSERVER) = Some(Box::new(observer));
}

/// During an outage, tries once to reach the NPU again. Otherwise it does nothing.
pub fn retry() {
    let lost = lock(&LOST).as_ref().and_then(Weak::upgrade);
    if let Some(residence) = lost
        && reload(&residence).is_ok()
    {
        end(&residence);
    }
}

/// Runs `call`, and once more if the DSP turns out to have restarted and `call` is `repeatable`.
pub(super) fn surviving_restart(
    residence: &Arc<Residence>,
    repeatable: bool,
    mut call: impl FnMut() -> Result<()>,
) -> Result<()> {
    let cause = match call() {
        Ok(()) => {
            end(residence);
            return Ok(());
        }
        Err(error) if means_restart(&error) || is_lost(residence) => error,
        Err(other) => return Err(other),
    };
    begin(residence, &cause);
    let mut outcome = Err(cause);
    for pause in PAUSES {
        std::thread::sleep(pause);
        outcome = reload(residence);
        if outcome.is_ok() {
            break;
        }
    }
    let lost = |cause| Error::NpuLost(Box::new(cause));
    outcome.map_err(lost)?;
    let outcome = match repeatable {
        true => call(),
        false => Err(Error::StateLost),
    };
    match outcome {
        Err(error) if means_restart(&error) => Err(lost(error)),
        outcome => {
            end(residence);
            outcome
        }
    }
}

fn means_restart(error: &Error) -> bool {
    const LINK_BROKEN: u16 = 1007;
    const LINK_BROKEN_FOR_GOOD: u16 = 1011;
    let code = error.call().map(|call| call.code);
    matches!(code, Some(LINK_BROKEN | LINK_BROKEN_FOR_GOOD))
}

fn reload(residence: &Residence) -> Result<()> {
    residence.loader.release_all();
    residence.with_graph(|_| Ok(()))
}

/// Whether the outage is that of this graph's backend.
fn is_lost(residence: &Residence) -> bool {
    let lost = lock(&LOST).as_ref().and_then(Weak::upgrade);
    lost.is_some_and(|it| Arc::ptr_eq(&it.loader.state, &residence.loader.state))
}

fn begin(residence: &Arc<Residence>, cause: &Error) {
    if !is_lost(residence) {
        *lock(&LOST) = Some(Arc::downgrade(residence));
        (residence.loader.warn)(&format!(
            "the DSP restarted, so the model is loaded again: {cause}"
        ));
        lock(&OBSERVER).iter().for_each(|observer| observer(true));
    }
}

fn end(residence: &Residence) {
    if is_lost(residence) {
        *lock(&LOST) = None;
        lock(&OBSERVER).iter().for_each(|observer| observer(false));
    }
}
