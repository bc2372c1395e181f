//! Counts the bytes that a template reads and writes.
//!
//! Fuel bounds how many instructions run, but one instruction can copy or compare a value of any
//! size. So each such instruction pays for its operands here before it runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, Value};

use crate::limits::TEMPLATE_NESTING;

/// What one item of a list or map costs: about its size in memory.
pub(super) const ITEM: usize = 32;

pub(super) fn failure(reason: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.into())
}

/// What is left for one rendering. Clones draw on the same account.
#[derive(Clone, Debug)]
pub(super) struct Budget {
    left: Arc<AtomicUsize>,
    cancel: Option<Arc<AtomicBool>>,
}

impl Budget {
    pub fn new(bytes: usize, cancel: Option<Arc<AtomicBool>>) -> Self {
        let left = Arc::new(AtomicUsize::new(bytes));
        Self { left, cancel }
    }

    pub fn is_cancelled(&self) -> bool {
        (self.cancel.as_ref()).is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    pub fn pay(&self, bytes: usize) -> Result<(), Error> {
        if self.is_cancelled() {
            return Err(failure("it was cancelled"));
        }
        let left = self.left.load(Ordering::Relaxed).checked_sub(bytes);
        let left = left.ok_or_else(|| failure("it works on more data than the limit allows"))?;
        self.left.store(left, Ordering::Relaxed);
        Ok(())
    }

    pub fn pay_each(&self, count: usize, bytes: usize) -> Result<(), Error> {
        self.pay(count.saturating_mul(bytes))
    }

    /// Pays for reading all of `value`, and returns what that cost.
    pub fn read(&self, value: &Value) -> Result<usize, Error> {
        self.walk(value, true, 0)
    }

    pub fn read_all(&self, values: &[Value]) -> Result<usize, Error> {
        values.iter().map(|value| self.read(value)).sum()
    }

    /// Pays for the lists and maps in `value`. Its strings are shared and cost nothing.
    pub fn hold(&self, value: &Value) -> Result<usize, Error> {
        self.walk(value, false, 0)
    }

    fn walk(&self, value: &Value, with_text: bool, depth: usize) -> Result<usize, Error> {
        if depth > TEMPLATE_NESTING {
            return Err(failure(format!(
                "a value is nested over the limit of {TEMPLATE_NESTING}"
            )));
        }
        let mut cost = ITEM + if with_text { text_len(value) } else { 0 };
        self.pay(cost)?;
        if matches!(
            value.kind(),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map
        ) {
            for item in value.try_iter()? {
                let is_key = value.kind() == ValueKind::Map;
                cost += self.walk(&item, with_text || is_key, depth + 1)?;
                if is_key {
                    cost += self.walk(&value.get_item(&item)?, with_text, depth + 1)?;
                }
            }
        }
        Ok(cost)
    }

    /// Pays for a result. A lazy list is collected, as it would hide its size and depth.
    pub fn settle(&self, value: Value) -> Result<Value, Error> {
        self.pay(text_len(&value))?;
        if !matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable) {
            return Ok(value);
        }
        value
            .try_iter()?
            .map(|item| self.pay(ITEM).map(|()| item))
            .collect()
    }
}

pub(super) fn text_len(value: &Value) -> usize {
    value.as_str().map_or(0, str::len)
}
