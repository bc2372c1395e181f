//! Speed of the passes, the executor and the linear algebra, at the sizes of a small decoder.

#[cfg(target_arch = "x86_64")]
mod benches;

fn main() {
    // Criterion compiles C, so it is left out of cross builds.
    #[cfg(target_arch = "x86_64")]
    benches::run();
}
