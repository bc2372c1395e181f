//! Gives the library a name of its own, so that an app does not record the path it was linked from.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if matches!(
        std::env::var("CARGO_CFG_TARGET_OS").as_deref(),
        Ok("linux" | "android")
    ) {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libptero.so");
        // `llguidance` has a C interface of its own, which is no part of ours.
        println!("cargo::rustc-link-arg-cdylib=-Wl,--exclude-libs,ALL");
    }
}
