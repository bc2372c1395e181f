//! Jinja's `namespace()`, the only mutable value in a template.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ValueKind};
use minijinja::{Error, Value};

use super::budget::{Budget, failure};

/// Holds copies of what it is given, so no template can build a cycle or an endless chain.
#[derive(Debug, Default)]
pub(super) struct Namespace(Mutex<BTreeMap<Value, Value>>);

impl Namespace {
    /// A namespace with the entries of each of `maps`.
    pub fn create(budget: &Budget, maps: &[Value]) -> Result<Value, Error> {
        let namespace = Value::from_object(Self::default());
        for map in maps {
            for name in map.try_iter()? {
                Self::assign(budget, &namespace, &name, &map.get_item(&name)?)?;
            }
        }
        Ok(namespace)
    }

    pub fn assign(
        budget: &Budget,
        target: &Value,
        name: &Value,
        value: &Value,
    ) -> Result<Value, Error> {
        let (Some(namespace), Some(_)) = (target.downcast_object_ref::<Self>(), name.as_str())
        else {
            return Err(failure(
                "only the named attributes of a namespace can be assigned",
            ));
        };
        budget.read(name)?;
        budget.hold(value)?;
        let value = copy(value)?;
        namespace.entries().insert(name.clone(), value);
        Ok(Value::UNDEFINED)
    }

    fn entries(&self) -> MutexGuard<'_, BTreeMap<Value, Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn copy(value: &Value) -> Result<Value, Error> {
    match value.kind() {
        _ if value.downcast_object_ref::<Namespace>().is_some() => {
            Err(failure("a namespace inside a namespace is not supported"))
        }
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| copy(&item)).collect(),
        ValueKind::Map => value
            .try_iter()?
            .map(|key| Ok((copy(&key)?, copy(&value.get_item(&key)?)?)))
            .collect(),
        _ => Ok(value.clone()),
    }
}

impl Object for Namespace {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.entries().get(name).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.entries().keys().cloned().collect())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}
