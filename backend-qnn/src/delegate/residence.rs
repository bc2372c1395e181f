//! A graph's place on the NPU, which it can lose and take again.

use std::sync::{Arc, Mutex};

use ptero_runtime::Bytes;

use super::loader::{Loaded, Loader};
use crate::api::{Graph, GraphInfo, Profiler, VtcmLease, lock};
use crate::{Result, Spec};

/// All that it takes to load a graph, and the graph if it is loaded.
pub struct Residence {
    pub loader: Loader,
    pub blob: Bytes,
    pub spec: Spec,
    pub info: GraphInfo,
    pub profiling: bool,
    pub resident: Arc<Mutex<Option<Resident>>>,
}

/// A graph on the NPU.
pub struct Resident {
    pub graph: Graph,
    pub profiler: Option<Profiler>,
    pub loaded: Arc<Loaded>,
}

impl Residence {
    /// Runs `work` on the graph. It is loaded first if it is absent, or if the emulator has served
    /// another size of chip in the meantime.
    pub fn with_graph<T>(&self, work: impl FnOnce(&mut Resident) -> Result<T>) -> Result<T> {
        let mut slot = lock(&self.resident);
        if let Some(resident) = slot.as_mut()
            && let Some(_lease) = resident.loaded.vtcm.lease()
        {
            return work(resident);
        }
        let (resident, _lease) = self.load()?;
        work(slot.insert(resident))
    }

    pub fn unload(&self) {
        *lock(&self.resident) = None;
    }

    fn load(&self) -> Result<(Resident, VtcmLease)> {
        let (loaded, lease) = self.loader.load(&self.blob, &self.spec)?;
        let profiler = || Profiler::new(loaded.context.session.clone());
        let resident = Resident {
            graph: Graph::retrieve(loaded.context.clone(), self.info.clone())?,
            profiler: self.profiling.then(profiler).transpose()?,
            loaded,
        };
        Ok((resident, lease))
    }
}
