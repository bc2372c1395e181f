//! Compiles a DLC, Qualcomm's container for a graph that is not bound to a chip.

#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::{null, null_mut, with_exposed_provenance};
use std::sync::Arc;

use super::library::{slice, string};
use super::{Context, Session, call, with_configs};
use crate::{CallError, Error, Result, sys};

/// The version of [`sys::GraphInfo`] to ask for. Only the names are read.
const GRAPH_INFO_VERSION: u32 = 1;

/// Gives the context binary of the graphs in `dlc`, compiled for the session's chip.
pub fn compile(session: Arc<Session>, dlc: &[u8], options: &[sys::Custom]) -> Result<Vec<u8>> {
    if session.library.dlc.compose.is_none() {
        return Err(Error::CannotPrepare);
    }
    let reader = Reader::open(&session, dlc)?;
    let context = Context::create(session.clone(), false)?;
    session.compiling(|| {
        let names = reader.compose(&context)?;
        names
            .into_iter()
            .try_for_each(|name| finalize(&context, name, options))
    })?;
    Ok(context.serialize()?)
}

fn finalize(context: &Context, name: String, options: &[sys::Custom]) -> Result<(), CallError> {
    let htp = &context.session.library.htp;
    let name = CString::new(name).unwrap_or_default();
    let mut graph = null_mut();
    // SAFETY: the context is alive, and the name and the options outlive the calls.
    with_configs(options, None, |configs| unsafe {
        call!(
            RETRIEVE_GRAPH,
            htp.graph_retrieve,
            context.handle,
            name.as_ptr(),
            &mut graph
        )?;
        call!(CONFIGURE_GRAPH, htp.graph_configure, graph, configs)?;
        call!(FINALIZE, htp.graph_finalize, graph, null_mut(), null_mut())
    })
}

/// An open DLC. The library reads the bytes for as long as this lives.
struct Reader<'a> {
    session: &'a Session,
    handle: sys::Handle,
}

impl<'a> Reader<'a> {
    fn open(session: &'a Session, dlc: &'a [u8]) -> Result<Self, CallError> {
        let open = session.library.dlc.from_binary;
        let mut handle = null_mut();
        // SAFETY: the library only reads the bytes, which outlive the handle. A log is optional.
        unsafe {
            call!(
                READ_DLC,
                open,
                null_mut(),
                dlc.as_ptr(),
                dlc.len() as u64,
                &mut handle
            )?
        };
        Ok(Self { session, handle })
    }

    /// Adds the graphs to `context`, and gives their names.
    fn compose(&self, context: &Context) -> Result<Vec<String>, CallError> {
        let (graphs, count) = self.call_compose(context)?;
        // SAFETY: the library made this list for its caller to free.
        unsafe {
            let names = slice(graphs, count).iter().map(|graph| string(graph.name));
            let names = names.collect();
            libc::free(graphs.cast());
            Ok(names)
        }
    }

    /// On Arm, a large structure that is passed by value is passed as its address.
    #[cfg(not(target_arch = "x86_64"))]
    fn call_compose(&self, context: &Context) -> Result<(*mut sys::GraphInfo, u32), CallError> {
        let Session {
            library, backend, ..
        } = self.session;
        let mut graphs = null_mut();
        let mut count = 0;
        // SAFETY: the handles are alive, and the provider is a static of a library that stays.
        unsafe {
            call!(
                COMPOSE_DLC,
                library.dlc.compose,
                self.handle,
                null(),
                0,
                *backend,
                context.handle,
                with_exposed_provenance(library.provider),
                GRAPH_INFO_VERSION,
                &mut graphs,
                &mut count
            )?;
        }
        Ok((graphs, count))
    }

    /// On x86-64 the provider lies on the stack, and the addresses for the two results follow it.
    /// It grows from release to release, so every word after its known part is the address of a
    /// cell of its own, and the results are in the first two cells that were written.
    #[cfg(target_arch = "x86_64")]
    fn call_compose(&self, context: &Context) -> Result<(*mut sys::GraphInfo, u32), CallError> {
        let Session {
            library, backend, ..
        } = self.session;
        let mut cells = [0_usize; sys::PROVIDER_GROWTH];
        // SAFETY: the handles are alive. Every release that has this function has a provider of
        // at least the known size, and composing calls none of the functions that came later.
        unsafe {
            let provider = sys::ProviderByValue {
                known: with_exposed_provenance::<[usize; _]>(library.provider).read(),
                rest: cells.each_mut().map(std::ptr::from_mut),
            };
            call!(
                COMPOSE_DLC,
                library.dlc.compose,
                self.handle,
                null(),
                0,
                *backend,
                context.handle,
                provider,
                GRAPH_INFO_VERSION
            )?;
        }
        let written = cells
            .windows(2)
            .find(|pair| pair[0] != 0)
            .unwrap_or(&[0, 0]);
        Ok((
            std::ptr::with_exposed_provenance_mut(written[0]),
            written[1] as u32,
        ))
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        let _ = unsafe { call!(READ_DLC, self.session.library.dlc.free, self.handle) };
    }
}
