//! What the fuzz targets do with an input, and the valid inputs that they start from.
//!
//! Each module has `run`, which says whether the input was accepted and must never panic, and
//! `seeds`. Plain `cargo test` runs the seeds, seeded mutants of them, and the inputs in `findings/`.

pub mod catalog;
pub mod chat_template;
pub mod checkpoint;
pub mod compile_spec;
pub mod data_file;
pub mod ir_text;
pub mod picture;
pub mod program;
pub mod pt2;
pub mod qnn_blob;
pub mod samples;
pub mod sentence_files;
#[cfg(test)]
mod tests;
pub mod tokenizer;
pub mod tool_calls;
pub mod twin_blob;
pub mod xnnpack_blob;

use std::path::{Path, PathBuf};
use std::{env, fs};

use ptero_runtime::Program;

/// The entry point of a target. Built without `cargo fuzz`, it runs the files that it is given.
#[macro_export]
macro_rules! main {
    ($target:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: $crate::seed_corpus($crate::$target::seeds), |input: &[u8]| {
            $crate::$target::run(input);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args().skip(1) {
                let accepted = $crate::$target::run(&std::fs::read(&path)?);
                println!("{path}: {}", if accepted { "accepted" } else { "refused" });
            }
            Ok(())
        }
    };
}

/// Writes the seeds into the corpus, which is the first folder on libFuzzer's command line.
pub fn seed_corpus(seeds: fn() -> Vec<Vec<u8>>) {
    let mut arguments = env::args_os().skip(1).map(PathBuf::from);
    if let Some(corpus) = arguments.find(|path| path.is_dir()) {
        for (index, seed) in seeds().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).expect("a writable corpus");
        }
    }
}

/// The `.pte` files in the folder `PTERO_FUZZ_PROGRAMS`, which add other exporters' layouts to
/// the seeds.
fn foreign_programs() -> Vec<Program> {
    let folder = env::var_os("PTERO_FUZZ_PROGRAMS");
    let files = folder.map_or_else(Vec::new, |folder| files_in(Path::new(&folder)));
    (files.iter().filter_map(|file| Program::open(file).ok())).collect()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Formats an error, as a user would have it formatted, and says whether there was none.
fn accepted<T>(result: Result<T, impl ToString>) -> Option<T> {
    result
        .map_err(|error| {
            let message = error.to_string();
            assert!(!message.is_empty());
            if cfg!(test) {
                println!("{message}");
            }
        })
        .ok()
}
