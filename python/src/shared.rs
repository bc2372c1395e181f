//! A loaded model that Python's threads take turns on.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::Error;

/// `None` once it is closed.
pub struct Shared<M>(Mutex<Option<M>>);

impl<M: Send> Shared<M> {
    pub fn new(model: M) -> Self {
        Self(Mutex::new(Some(model)))
    }

    /// Waits for the model and works on it, while other Python threads run.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut M) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| match self.0.lock().as_deref_mut() {
            Ok(Some(model)) => work(model),
            Ok(None) => Err(Error::new_err("the model is closed")),
            Err(_) => Err(Error::new_err(
                "an earlier call met a bug in ptero; load the model again",
            )),
        })
    }

    pub fn close(&self, py: Python<'_>) {
        py.detach(|| *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None);
    }
}
