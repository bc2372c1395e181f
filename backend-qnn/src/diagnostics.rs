//! Watching Qualcomm's library: its log, the warnings about it, and the call that is under way.
//!
//! The library has one log callback and can crash the whole process, so these settings are
//! process-wide.

use std::fmt;
use std::io::Write;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// A call into Qualcomm's library. It displays as `running a graph (QnnGraph_execute)`.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// What the call is for.
    pub doing: &'static str,
    /// The name of the C function.
    pub function: &'static str,
}

macro_rules! steps {
    ($($name:ident = $doing:literal, $function:literal;)*) => {
        #[allow(dead_code)] // Some are taken only by the `export` feature.
        impl Step {
            $(pub(crate) const $name: Step = Step { doing: $doing, function: $function };)*
        }
    };
}

steps! {
    LOAD_LIBRARY = "loading Qualcomm's libraries", "dlopen";
    BUILD_ID = "asking for the SDK version", "QnnBackend_getBuildId";
    CREATE_LOG = "starting the log", "QnnLog_create";
    CREATE_BACKEND = "starting the HTP backend", "QnnBackend_create";
    PLATFORM_INFO = "asking for the chip", "QnnDevice_getPlatformInfo";
    CREATE_DEVICE = "opening the NPU", "QnnDevice_create";
    VOTE = "setting the NPU's clocks", "QnnHtpPerfInfrastructure_setPowerConfig";
    READ_METADATA = "reading a context binary's metadata", "QnnSystemContext_getBinaryInfo";
    LOAD_CONTEXT = "loading a context binary", "QnnContext_createFromBinary";
    RETRIEVE_GRAPH = "looking up a graph", "QnnGraph_retrieve";
    REGISTER_MEMORY = "sharing a buffer with the NPU", "QnnMem_register";
    EXECUTE = "running a graph", "QnnGraph_execute";
    PROFILE = "profiling a graph", "QnnProfile_getEvents";
    RELEASE = "releasing the NPU", "QnnContext_free";
    VALIDATE = "validating an operator", "QnnBackend_validateOpConfig";
    CREATE_CONTEXT = "creating a context", "QnnContext_create";
    CREATE_GRAPH = "creating a graph", "QnnGraph_create";
    ADD_TENSOR = "adding a tensor", "QnnTensor_createGraphTensor";
    ADD_OPERATOR = "adding an operator", "QnnGraph_addNode";
    READ_DLC = "reading a DLC", "QnnSystemDlc_createFromBinary";
    COMPOSE_DLC = "building the graphs of a DLC", "QnnSystemDlc_composeGraphs";
    CONFIGURE_GRAPH = "setting a graph's options", "QnnGraph_setConfig";
    FINALIZE = "compiling a graph", "QnnGraph_finalize";
    SERIALIZE = "writing a context binary", "QnnContext_getBinary";
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.doing, self.function)
    }
}

type Observer = Box<dyn Fn(Option<&'static Step>) + Send + Sync>;

static OBSERVER: RwLock<Option<Observer>> = RwLock::new(None);
static WARNINGS: RwLock<Option<fn(&str)>> = RwLock::new(None);
static VERBOSE: AtomicBool = AtomicBool::new(false);

/// Calls `observer` with each step just before the library is entered, and with `None` once it has
/// returned, so that a supervising process can name the step in which the library crashed.
///
/// It runs twice for every graph execution, so keep it cheap, and it must not call this crate.
pub fn observe_steps(observer: impl Fn(Option<&'static Step>) + Send + Sync + 'static) {
    *OBSERVER
        .write()
        .unwrap_or_else(|poison| poison.into_inner()) = Some(Box::new(observer));
}

/// Sends the warnings of every backend that has [no receiver](crate::QnnBackend::with_warnings) of
/// its own to `receiver`, instead of stderr. It runs on the thread whose call met the problem.
pub fn observe_warnings(receiver: fn(&str)) {
    *WARNINGS
        .write()
        .unwrap_or_else(|poison| poison.into_inner()) = Some(receiver);
}

/// Passes a warning to the [receiver](observe_warnings), or else to stderr.
pub fn warn(warning: &str) {
    match WARNINGS.read().as_deref() {
        Ok(Some(receiver)) => receiver(warning),
        // A closed stderr is no reason to fail.
        _ => drop(writeln!(std::io::stderr(), "warning: {warning}")),
    }
}

/// Copies the library's log, and whatever it prints, to stderr. Off by default. Set it before
/// opening the NPU.
pub fn set_verbose(verbose: bool) {
    VERBOSE.store(verbose, Ordering::Relaxed);
}

pub(crate) fn is_verbose() -> bool {
    VERBOSE.load(Ordering::Relaxed)
}

pub(crate) fn announce(step: Option<&'static Step>) {
    if let Ok(Some(observer)) = OBSERVER.read().as_deref() {
        observer(step);
    }
}
