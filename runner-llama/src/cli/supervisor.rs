//! Runs a binary's work in a child process, so that a crash becomes a message.
//!
//! Qualcomm's library can crash or call `exit`. The parent does nothing but listen to the child,
//! so it is always there to say which step failed and to remove unfinished files.

#![allow(unsafe_code)]

use std::ffi::{OsStr, c_int, c_void};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::library_call::LibraryCall;
use crate::Cancel;

const STOP_SIGNALS: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP];

/// The status of a child that aborted because an allocation failed.
const OUT_OF_MEMORY: c_int = 100 + libc::ENOMEM;

// A record is one of these tags, then its text, then a zero byte.
const STEP: u8 = b'S';
const TEMPORARY: u8 = b'T';
const FINISHED: u8 = b'F';

static CHILD: AtomicI32 = AtomicI32::new(0);
static LINK: Mutex<Option<Link>> = Mutex::new(None);

/// The child's end of the connection.
struct Link {
    parent: UnixStream,
    temporaries: Vec<PathBuf>,
}

/// Runs `work` in a child process and returns the status for `main` to exit with.
///
/// The child is a fork, which also works under `qemu-user`, where a foreign binary cannot execute
/// itself. So call this once, after parsing the arguments and **before any thread starts**. `work`
/// must return its status: a call to `exit` is taken for the library's, and reported as a crash.
///
/// A crash or a panic gives one message and status 1. Ctrl-C, `SIGTERM` and `SIGHUP` give one
/// message and 128 plus the signal's number. The child ends when the parent does.
pub fn supervise(work: impl FnOnce() -> ExitCode) -> ExitCode {
    let forked = UnixStream::pair().and_then(|ends| Ok((LibraryCall::shared()?, fork()?, ends)));
    let outcome = forked.and_then(|(call, pid, (parent_end, child_end))| {
        if pid == 0 {
            drop(parent_end);
            be_child(child_end, call, work)
        } else {
            drop(child_end);
            be_parent(parent_end, call, pid)
        }
    });
    outcome.unwrap_or_else(|error| {
        say(&format!("error: cannot run a child process: {error}"));
        ExitCode::FAILURE
    })
}

/// Names what the process is about to do, to follow "while" in a crash message.
pub fn step(doing: impl AsRef<str>) {
    if let Some(link) = link().as_mut() {
        link.send(STEP, doing.as_ref().as_bytes());
    }
}

/// Has a file or folder removed when the supervised process ends, whichever way it ends.
///
/// Register the path before creating it. What has been renamed by then is left alone. This does
/// nothing outside [`supervise`].
pub fn remove_at_exit(path: impl AsRef<Path>) {
    let path = path.as_ref();
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    if let Some(link) = link().as_mut() {
        link.send(TEMPORARY, path.as_os_str().as_bytes());
        link.temporaries.push(path);
    }
}

/// Runs `work` in a process of its own, and again in a new one whenever that one ends.
///
/// `ended` is told how it ended, and returns whether to go on. It runs in a third process, which
/// does nothing else and so can always fork. Call this before any thread starts. Both new processes
/// first drop their copies of `private`, which is returned to the caller.
pub(super) fn keep_running<T>(
    private: T,
    work: impl Fn(),
    ended: impl Fn(String) -> bool,
) -> io::Result<T> {
    let call = LibraryCall::shared()?;
    // SAFETY: the only other thread is the watcher, which waits in `read` and holds no lock.
    let fork = || match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid),
    };
    if fork()? > 0 {
        return Ok(private);
    }
    drop(private);
    while let Ok(pid) = fork() {
        if pid == 0 {
            ptero_backend_qnn::diagnostics::observe_steps(|step| call.set(step));
            end_now(catch_unwind(AssertUnwindSafe(&work)).is_err().into());
        }
        let Ok(status) = wait(pid) else { break };
        if !ended(describe_crash(
            status,
            "loading or running the model",
            &call.get(),
        )) {
            break;
        }
        call.set(None);
    }
    end_now(0)
}

/// Ends this process without running a destructor.
pub(super) fn end_now(status: c_int) -> ! {
    // SAFETY: `_exit` runs no destructor, so other threads cannot see a half-ended process.
    unsafe { libc::_exit(status) }
}

/// While this lives, Ctrl-C cancels a generation and no longer ends the process.
pub(super) struct Interrupt(libc::sighandler_t);

impl Interrupt {
    /// Returns the guard, and the flag that Ctrl-C sets from now on.
    pub fn catch() -> (Self, Cancel) {
        static CANCEL: OnceLock<Cancel> = OnceLock::new();
        extern "C" fn cancel(_: c_int) {
            CANCEL.get().inspect(|flag| flag.cancel());
        }
        let flag = CANCEL.get_or_init(Cancel::default).clone();
        flag.clear();
        (Self(handle(libc::SIGINT, cancel)), flag)
    }
}

impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: this puts back the disposition that `signal` returned.
        unsafe { libc::signal(libc::SIGINT, self.0) };
    }
}

impl Link {
    fn send(&mut self, tag: u8, text: &[u8]) {
        let text = text.iter().copied().filter(|&byte| byte != 0);
        let record: Vec<u8> = [tag].into_iter().chain(text).chain([0]).collect();
        // This fails only once the parent is gone, and then the watcher ends the process.
        let _ = self.parent.write_all(&record);
    }
}

fn link() -> MutexGuard<'static, Option<Link>> {
    LINK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Forks, and has the parent pass the stop signals on.
fn fork() -> io::Result<libc::pid_t> {
    extern "C" fn forward(signal: c_int, info: &libc::siginfo_t, _: *mut c_void) {
        /// Linux's `SI_KERNEL`.
        const SENT_BY_TERMINAL: c_int = 0x80;
        let child = CHILD.load(Ordering::Relaxed);
        // The child has had a terminal's Ctrl-C too, and a late copy would stop its next answer.
        if child > 0 && (signal, info.si_code) != (libc::SIGINT, SENT_BY_TERMINAL) {
            // SAFETY: `kill` is async-signal-safe and takes no pointer.
            unsafe { libc::kill(child, signal) };
        }
    }
    // SAFETY: the signal sets are plain data that outlive the calls. The process has one thread,
    // so the child inherits no lock that is held. The handler is async-signal-safe.
    unsafe {
        let (mut blocked, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigemptyset(&mut blocked);
        for signal in STOP_SIGNALS {
            libc::sigaddset(&mut blocked, signal);
        }
        // An inherited `SIG_IGN` would discard the child's status.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &blocked, &mut before);
        let pid = libc::fork();
        let error = io::Error::last_os_error();
        if pid > 0 {
            CHILD.store(pid, Ordering::Relaxed);
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = forward as *const () as libc::sighandler_t;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            for signal in STOP_SIGNALS {
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
        libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        if pid < 0 { Err(error) } else { Ok(pid) }
    }
}

fn handle(signal: c_int, handler: extern "C" fn(c_int)) -> libc::sighandler_t {
    // SAFETY: the handler of this module does only what is async-signal-safe.
    unsafe { libc::signal(signal, handler as libc::sighandler_t) }
}

/// Rust and C++ both abort when an allocation fails, which leaves its cause in `errno`.
extern "C" fn on_abort(signal: c_int) {
    let is_out_of_memory = io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM);
    // SAFETY: these calls are async-signal-safe and take no pointer.
    unsafe {
        if is_out_of_memory {
            libc::_exit(OUT_OF_MEMORY);
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

fn be_child(
    parent: UnixStream,
    call: &'static LibraryCall,
    work: impl FnOnce() -> ExitCode,
) -> io::Result<ExitCode> {
    // SAFETY: ignoring a signal has no precondition. A file size limit is now a write error.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    handle(libc::SIGABRT, on_abort);
    let mut watched = parent.try_clone()?;
    *link() = Some(Link {
        parent,
        temporaries: Vec::new(),
    });
    let (is_watching, await_watcher) = std::sync::mpsc::channel::<()>();
    std::thread::Builder::new().spawn(move || {
        drop(is_watching);
        // The parent never writes, so this returns when it dies.
        let _ = watched.read_to_end(&mut Vec::new());
        let link = link();
        link.iter().for_each(|link| remove(&link.temporaries));
        end_now(1)
    })?;
    // A thread holds locks while it starts, which a fork in `keep_running` must not inherit.
    let _ = await_watcher.recv();
    ptero_backend_qnn::diagnostics::observe_steps(|step| call.set(step));
    let status = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        say("error: this is a bug in ptero; please report it with the lines above");
        ExitCode::FAILURE
    });
    if let Some(link) = link().as_mut() {
        link.send(FINISHED, &[]);
    }
    Ok(status)
}

fn be_parent(child: UnixStream, call: &LibraryCall, pid: libc::pid_t) -> io::Result<ExitCode> {
    let mut step = String::from("starting");
    let mut temporaries = Vec::new();
    let mut finished = false;
    for record in BufReader::new(&child).split(0).map_while(Result::ok) {
        match record.split_first() {
            Some((&STEP, text)) => step = String::from_utf8_lossy(text).into_owned(),
            Some((&TEMPORARY, path)) => temporaries.push(OsStr::from_bytes(path).into()),
            Some((&FINISHED, _)) => (finished, step) = (true, "shutting down".into()),
            _ => {}
        }
    }
    let status = wait(pid);
    remove(&temporaries);
    let status = status?;
    Ok(match (status.code(), status.signal()) {
        (Some(code), _) if finished => ExitCode::from(code as u8),
        (_, Some(signal)) if STOP_SIGNALS.contains(&signal) => {
            say(&format!("\ninterrupted while {step}"));
            ExitCode::from(128 + signal as u8)
        }
        _ => {
            let crash = describe_crash(status, &step, &call.get());
            say(&format!("error: {crash}"));
            ExitCode::FAILURE
        }
    })
}

fn wait(pid: libc::pid_t) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    while unsafe { libc::waitpid(pid, &mut status, 0) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    CHILD.store(0, Ordering::Relaxed);
    Ok(ExitStatus::from_raw(status))
}

fn describe_crash(status: ExitStatus, step: &str, library_call: &str) -> String {
    match status.signal() {
        None if status.code() == Some(OUT_OF_MEMORY) => format!(
            "the process ran out of memory while {step}; \
             close other programs, or use a smaller model or context"
        ),
        Some(libc::SIGKILL) => format!(
            "the process was killed while {step}, most likely for lack of memory; \
             close other programs, or use a smaller model or context"
        ),
        Some(libc::SIGBUS) => format!(
            "the process crashed while {step} ({status}); \
             a file may have shrunk while it was in use, or the disk may be full"
        ),
        _ if library_call.is_empty() => format!(
            "the process crashed while {step} ({status}); if `doctor` finds nothing wrong with the \
             file or the libraries, please report this as a bug"
        ),
        _ => format!(
            "Qualcomm's library crashed while {step}, in the step of {library_call}, with \
             {status}; a damaged file or libraries from different releases can cause this, so run \
             `doctor`, and add -v to see the library's log"
        ),
    }
}

fn remove(paths: &[PathBuf]) {
    for path in paths {
        // Most are gone already, and nothing more can be done for the rest.
        let _ = std::fs::remove_file(path).or_else(|_| std::fs::remove_dir_all(path));
    }
}

/// Unlike `eprintln!`, survives a closed stderr.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}
