//! The speed of matrix products and factors.

#[cfg(target_arch = "x86_64")]
mod benches;

fn main() {
    // Criterion compiles C, so it is left out of cross builds.
    #[cfg(target_arch = "x86_64")]
    benches::run();
}
