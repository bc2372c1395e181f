//! Built for Android both as a library and as a program, which opens the libraries that it is given.

use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

static DROPS: AtomicU32 = AtomicU32::new(0);

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        DROPS.fetch_add(1, Ordering::SeqCst);
    }
}

/// Whether a panic runs destructors, and stops at the C boundary.
#[unsafe(no_mangle)]
pub extern "C" fn catches_panics() -> bool {
    let before = DROPS.load(Ordering::SeqCst);
    let caught = std::panic::catch_unwind(|| {
        let _counted = Counted;
        panic!("this panic is the test");
    });
    caught.is_err() && DROPS.load(Ordering::SeqCst) == before + 1
}

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: i32) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<extern "C" fn() -> bool>;
}

pub fn main() {
    const RTLD_NOW: i32 = 2;
    assert!(catches_panics());
    let open = |path: String| {
        // SAFETY: the path is a C string.
        let library = unsafe { dlopen(CString::new(&*path).unwrap().as_ptr(), RTLD_NOW) };
        assert!(!library.is_null(), "{path} does not load");
        library
    };
    let libraries: Vec<_> = std::env::args().skip(1).map(open).collect();
    // SAFETY: the first library is this file.
    let in_library = unsafe { dlsym(libraries[0], c"catches_panics".as_ptr()) }.unwrap();
    assert!(std::thread::spawn(move || in_library()).join().unwrap());
}
