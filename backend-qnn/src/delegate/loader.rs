//! Opens the NPU, and loads each context binary once.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ptero_runtime::Bytes;

use super::prepared;
use super::residence::Resident;
use super::shared_memory::{Registry, Warn};
use crate::api::{
    Context, GraphInfo, Library, Metadata, Session, SessionConfig, SpillFillGroup, Vtcm, VtcmLease,
    lock,
};
use crate::blob::Blob;
use crate::{CallError, Error, Performance, Result, Sdk, Soc, Spec};

/// Clones share what is loaded.
#[derive(Clone)]
pub struct Loader {
    pub sdk: Option<PathBuf>,
    pub cache: Option<PathBuf>,
    pub performance: Option<Performance>,
    pub idle_time: Duration,
    pub warn: Warn,
    pub state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub library: Option<(Library, Sdk)>,
    sessions: Vec<(SessionConfig, Weak<Session>)>,
    contexts: Vec<Weak<Loaded>>,
    /// Each blob with a DLC, and the binary that was prepared from it.
    prepared: Vec<(Bytes, Bytes)>,
    /// By the size of the spill-fill buffer, the context that owns it.
    leaders: HashMap<u64, Weak<Context>>,
    residents: Vec<Weak<Mutex<Option<Resident>>>>,
}

/// A context binary that is loaded, and shared by the methods that have a graph in it.
pub struct Loaded {
    pub registry: Mutex<Registry>,
    pub context: Arc<Context>,
    pub graphs: Vec<GraphInfo>,
    pub vtcm: Vtcm,
    /// Holding the blob makes its address an identity. Its pages have been released.
    blob: Bytes,
}

impl Loader {
    /// An empty place for a graph, which [`Self::release_all`] empties again.
    pub fn new_slot(&self) -> Arc<Mutex<Option<Resident>>> {
        let slot = Arc::default();
        let residents = &mut lock(&self.state).residents;
        residents.retain(|slot| slot.strong_count() > 0);
        residents.push(Arc::downgrade(&slot));
        slot
    }

    /// Frees every graph and context, and with the last of them the NPU, which the next load opens
    /// anew. A graph that another thread is running stays, until that call fails by itself.
    pub fn release_all(&self) {
        let mut state = lock(&self.state);
        state.sessions.clear();
        state.contexts.clear();
        state.leaders.clear();
        let slots: Vec<_> = state.residents.iter().filter_map(Weak::upgrade).collect();
        drop(state);
        for slot in slots {
            if let Ok(mut resident) = slot.try_lock() {
                *resident = None;
            }
        }
    }

    /// The context can run for as long as the lease is held. The caller must hold no other.
    pub fn load(&self, bytes: &Bytes, spec: &Spec) -> Result<(Arc<Loaded>, VtcmLease)> {
        let state = &mut *lock(&self.state);
        state.contexts.retain(|loaded| loaded.strong_count() > 0);
        if let Some(usable) = state
            .contexts
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|loaded| std::ptr::eq(&*loaded.blob, &**bytes))
            .find_map(|loaded| loaded.vtcm.lease().map(|lease| (loaded, lease)))
        {
            return Ok(usable);
        }
        let blob = Blob::open(bytes, spec)?;
        if spec.operator_packages {
            return Err(Error::UnsupportedFile("custom QNN operator packages"));
        }
        let session = self.session(state, spec)?;
        let library = session.library;
        let prepare = || self.prepare(state, &session, bytes, blob.binary, spec);
        let prepared = blob.is_dlc().then(prepare).transpose()?;
        let binary = prepared.as_deref().unwrap_or(blob.binary);
        if let Some(device) = session.chip.filter(|_| !blob.is_dlc()) {
            spec.soc
                .runs_on(&device)
                .map_err(|mismatch| Error::WrongChip {
                    file: spec.soc,
                    device,
                    mismatch,
                })?;
        }
        let metadata = Metadata::read(&library, binary)?;
        if let Some((runtime, file)) = library
            .version()
            .zip(metadata.sdk_version)
            .filter(|(runtime, file)| !runtime.loads(*file))
        {
            return Err(Error::RuntimeTooOld { file, runtime });
        }

        // The emulator crashes while it refuses such a binary.
        if library.is_emulator && spec.weight_sharing && metadata.graphs.len() > 1 {
            return Err(Error::SharedWeightsOnEmulator);
        }

        let group_bytes = Some(spec.spill_fill_bytes).filter(|&bytes| {
            spec.multi_contexts
                && !library.is_emulator
                && bytes > 0
                && bytes >= metadata.spill_fill_bytes
        });
        let group = group_bytes.map(|bytes| {
            let leader = state.leaders.get(&bytes).and_then(Weak::upgrade);
            SpillFillGroup {
                leader: leader.filter(|leader| Arc::ptr_eq(&leader.session, &session)),
                bytes,
            }
        });
        let starts_group = group.as_ref().is_some_and(|group| group.leader.is_none());
        let lease = VtcmLease::of_size(&library, metadata.vtcm_mb.unwrap_or(spec.soc.vtcm_mb));
        let context = Context::load(session, binary, group)?;
        bytes.release_pages();
        prepared.iter().for_each(Bytes::release_pages);

        let context = Arc::new(context);
        if starts_group {
            state
                .leaders
                .insert(spec.spill_fill_bytes, Arc::downgrade(&context));
        }
        let loaded = Arc::new(Loaded {
            registry: Mutex::default(),
            context,
            graphs: metadata.graphs,
            vtcm: lease.vtcm(),
            blob: bytes.clone(),
        });
        state.contexts.push(Arc::downgrade(&loaded));
        Ok((loaded, lease))
    }

    fn prepare(
        &self,
        state: &mut State,
        session: &Arc<Session>,
        blob: &Bytes,
        dlc: &[u8],
        spec: &Spec,
    ) -> Result<Bytes> {
        let is_this = |(known, _): &&(Bytes, Bytes)| std::ptr::eq(&**known, &**blob);
        if let Some((_, binary)) = state.prepared.iter().find(is_this) {
            return Ok(binary.clone());
        }
        let folder = self.cache.clone().or_else(prepared::default_folder);
        let binary = prepared::binary(session, dlc, spec, folder.as_deref(), &self.warn);
        // The library's own code does not say that its compiler is missing.
        let lack = || state.library.as_ref()?.1.check_can_prepare().err();
        let binary = binary.map_err(|error| lack().unwrap_or(error))?;
        state.prepared.push((blob.clone(), binary.clone()));
        Ok(binary)
    }

    fn session(&self, state: &mut State, spec: &Spec) -> Result<Arc<Session>> {
        let (library, sdk) = match &mut state.library {
            Some(opened) => opened,
            empty => {
                let sdk = Sdk::find(self.sdk.as_deref())?;
                empty.insert((Library::open(&sdk)?, sdk))
            }
        };
        let target = library.is_emulator.then_some(spec.soc);
        let config = SessionConfig {
            target,
            signed_process: spec.signed_process,
            log_info: false,
        };
        state
            .sessions
            .retain(|(_, session)| session.strong_count() > 0);
        if let Some(session) = state
            .sessions
            .iter()
            .filter(|(other, _)| *other == config)
            .find_map(|(_, session)| session.upgrade())
        {
            return Ok(session);
        }
        let mut session = match Session::open(*library, config) {
            Err(error) if !library.is_emulator => return Err(no_npu(sdk, spec.soc, error)),
            opened => opened?,
        };
        if !library.is_emulator {
            session.chip = session.chip.or_else(Soc::detect);
            let arch = session.chip.unwrap_or(spec.soc).arch;
            let performance = self.performance.unwrap_or(spec.performance);
            if let Err(error) = session.vote(performance, arch, self.idle_time) {
                (self.warn)(&format!(
                    "the NPU runs at the system's clocks, which may be slow: {error}"
                ));
            }
        }
        let session = Arc::new(session);
        state.sessions.push((config, Arc::downgrade(&session)));
        Ok(session)
    }
}

/// The library's codes say little about why it found no NPU, so we look for ourselves.
fn no_npu(sdk: &Sdk, compiled_for: Soc, call: CallError) -> Error {
    let obstacles = sdk.obstacles(Soc::detect().unwrap_or(compiled_for).arch);
    let cause = obstacles.first().map_or_else(
        || "its libraries are in place, so this process may lack permission to use it".into(),
        |first| format!("{}; {}", first.cause, first.mend),
    );
    Error::NoNpu {
        cause,
        call: Box::new(call),
    }
}
