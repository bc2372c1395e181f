//! The objects that Java knows by number.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ptero_runner_llama::ErrorKind;

use crate::failure::Failure;

/// Never used twice, so one that was freed stays unknown.
pub type Handle = u64;
type Objects = BTreeMap<Handle, Arc<dyn Any + Send + Sync>>;

fn objects() -> MutexGuard<'static, Objects> {
    static OBJECTS: Mutex<Objects> = Mutex::new(BTreeMap::new());
    OBJECTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn insert<T: Send + 'static>(object: T) -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let handle = NEXT.fetch_add(1, Ordering::Relaxed);
    objects().insert(handle, Arc::new(Mutex::new(object)));
    handle
}

/// An object that is in use lives until that use ends.
pub fn free(handle: Handle) {
    let object = objects().remove(&handle);
    // Releasing a model takes time, in which the table must not be locked.
    drop(object);
}

/// Runs `work` on an object, after any other thread has finished with it.
pub fn with<T: Send + 'static, R>(
    handle: Handle,
    work: impl FnOnce(&mut T) -> Result<R, Failure>,
) -> Result<R, Failure> {
    let object = objects().get(&handle).cloned();
    let object = object.and_then(|it| it.downcast::<Mutex<T>>().ok());
    let object = object.ok_or(Failure::Closed)?;
    let broken = |_| {
        Failure::new(
            ErrorKind::Other,
            "an earlier call hit a bug; load the model again",
        )
    };
    work(&mut *object.lock().map_err(broken)?)
}
