//! Which values are views of which, so that a change in place reaches all that see it.

use crate::emit::{Emitter, Tensor};
use crate::error::Result;
use crate::operators::View;

/// A value of the program.
#[derive(Clone, Copy, Debug)]
pub struct ValueId(usize);

/// Whose memory a value is.
#[derive(Clone, Debug)]
pub enum Owner {
    Program,
    Caller,
    /// A parameter or a buffer of this name.
    Model(String),
}

struct Value {
    tensor: Tensor,
    storage: usize,
    /// The version of the storage that `tensor` shows.
    version: usize,
    /// The value that it is a view of, and the steps from that.
    base: Option<(ValueId, Vec<View>)>,
}

struct Storage {
    owner: Owner,
    version: usize,
    /// Whether a node that could not be imported has changed it.
    is_lost: bool,
}

#[derive(Default)]
pub struct Memory {
    values: Vec<Value>,
    storages: Vec<Storage>,
}

impl Memory {
    pub fn add(&mut self, tensor: Tensor, owner: Owner) -> ValueId {
        self.storages.push(Storage {
            owner,
            version: 0,
            is_lost: false,
        });
        self.push(tensor, self.storages.len() - 1, None)
    }

    /// Adds `tensor`, which `steps` made of `base`.
    pub fn add_view(&mut self, tensor: Tensor, base: ValueId, steps: Vec<View>) -> ValueId {
        self.push(tensor, self.values[base.0].storage, Some((base, steps)))
    }

    fn push(
        &mut self,
        tensor: Tensor,
        storage: usize,
        base: Option<(ValueId, Vec<View>)>,
    ) -> ValueId {
        self.values.push(Value {
            tensor,
            storage,
            version: self.storages[storage].version,
            base,
        });
        ValueId(self.values.len() - 1)
    }

    pub fn owner(&self, id: ValueId) -> &Owner {
        &self.storages[self.values[id.0].storage].owner
    }

    pub fn is_lost(&self, id: ValueId) -> bool {
        self.storages[self.values[id.0].storage].is_lost
    }

    pub fn lose(&mut self, id: ValueId) {
        self.storages[self.values[id.0].storage].is_lost = true;
    }

    /// The value as it is now.
    pub fn read(&mut self, g: &mut Emitter, id: ValueId) -> Result<Tensor> {
        let version = self.storages[self.values[id.0].storage].version;
        let mut stale = Vec::new();
        let mut current = &self.values[id.0];
        let mut current_id = id;
        while let Some((base, steps)) = current.base.as_ref().filter(|_| current.version != version)
        {
            stale.push((current_id, steps.clone()));
            current_id = *base;
            current = &self.values[base.0];
        }
        let mut tensor = current.tensor.clone();
        for (view, steps) in stale.into_iter().rev() {
            tensor = View::apply_all(g, &steps, &tensor)?;
            tensor.holds_booleans = self.values[view.0].tensor.holds_booleans;
            self.values[view.0].tensor = tensor.clone();
            self.values[view.0].version = version;
        }
        Ok(tensor)
    }

    /// Replaces the value's elements, in each value that it is a view of too.
    pub fn write(&mut self, g: &mut Emitter, id: ValueId, tensor: Tensor) -> Result<()> {
        self.read(g, id)?;
        let storage = &mut self.storages[self.values[id.0].storage];
        storage.version += 1;
        let mut next = Some((id, tensor));
        while let Some((id, mut tensor)) = next.take() {
            if let Some((base, steps)) = &self.values[id.0].base {
                let whole = View::write_back(g, steps, &self.values[base.0].tensor, &tensor)?;
                next = Some((*base, whole));
            }
            tensor.holds_booleans = self.values[id.0].tensor.holds_booleans;
            self.values[id.0].tensor = tensor;
            self.values[id.0].version = storage.version;
        }
        Ok(())
    }
}
