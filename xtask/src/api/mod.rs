//! `cargo xtask api`: checks that the libraries still offer all that each release offered.
//!
//! A release's interface is a committed listing with one promise a line, made from rustdoc's JSON.
//! cargo-semver-checks has no packaged build, takes minutes to compile, and misses changed types.

mod listing;
mod syntax;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use self::listing::REQUIRED;
use crate::workspace::{all_of, root, shell, target_dir};

/// One folder for each release, with one listing for each library.
const RELEASES: &str = "xtask/released";

#[derive(clap::Args, Default)]
pub struct Args {
    /// The folders of the libraries to check [default: all]
    libraries: Vec<String>,
    /// Write today's listings as those of a new release
    #[arg(long, value_name = "COMMIT", conflicts_with = "libraries")]
    record: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let sh = &shell()?;
    let today = listings(sh, &args.libraries)?;
    if let Some(commit) = &args.record {
        let folder = root().join(RELEASES).join(commit);
        ensure!(!folder.exists(), "{commit} is recorded already");
        for (library, lines) in today {
            let text: String = lines.into_iter().map(|line| line + "\n").collect();
            sh.write_file(folder.join(format!("{library}.txt")), text)?;
        }
        return Ok(());
    }
    let mut results = Vec::new();
    for release in sh.read_dir(RELEASES)? {
        for file in sh.read_dir(release)? {
            let library = file.file_stem().unwrap_or_default().to_string_lossy();
            if args.libraries.is_empty() || args.libraries.iter().any(|it| *it == library) {
                let found = today.iter().find(|(name, _)| *name == library);
                let (_, lines) = found.with_context(|| format!("{library} is gone"))?;
                let breaks = breaks(&sh.read_file(&file)?, lines);
                results.push(report(&file, &breaks));
            }
        }
    }
    all_of(results)
}

fn report(listing: &Path, breaks: &[String]) -> Result<()> {
    ensure!(
        breaks.is_empty(),
        "programs written against {} would break:\n  {}",
        listing.strip_prefix(root())?.display(),
        breaks.join("\n  ")
    );
    Ok(())
}

/// The promises of `released` that `today` does not keep.
fn breaks(released: &str, today: &BTreeSet<String>) -> Vec<String> {
    let released: BTreeSet<_> = released.lines().collect();
    let lost = (released.iter())
        .filter(|line| !line.contains(REQUIRED) && !today.contains(**line))
        .map(|line| format!("no longer true: {line}"));
    // What a trait requires may only shrink.
    let demanded = today.iter().filter(|line| {
        line.split_once(REQUIRED).is_some_and(|(name, _)| {
            let declaration = format!("{name}: trait");
            !released.contains(line.as_str())
                && released.iter().any(|it| it.starts_with(&declaration))
        })
    });
    (lost.chain(demanded.map(|line| format!("new: {line}")))).collect()
}

/// Each published library's folder and listing.
fn listings(sh: &Shell, only: &[String]) -> Result<Vec<(String, BTreeSet<String>)>> {
    let metadata = cmd!(sh, "cargo metadata --no-deps --format-version 1").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut libraries = Vec::new();
    for package in syntax::list(&metadata["packages"]) {
        let is_library = |target: &&Value| {
            (syntax::list(&target["kind"]).iter()).any(|kind| kind == "lib" || kind == "rlib")
        };
        let folder = syntax::text(&package["name"]).trim_start_matches("ptero-");
        if let Some(target) = syntax::list(&package["targets"]).iter().find(is_library)
            && package["publish"].is_null()
            && (only.is_empty() || only.iter().any(|it| it == folder))
        {
            libraries.push((folder, syntax::text(&target["name"]), &package["features"]));
        }
    }
    if let Some(unknown) = (only.iter()).find(|name| libraries.iter().all(|it| it.0 != *name)) {
        anyhow::bail!("{unknown} is not the folder of a published library");
    }
    // The whole workspace has the features of `cargo xtask lint`, and so shares its build.
    let packages: Vec<_> = match only {
        [] => vec!["--workspace".into()],
        _ => only.iter().map(|it| format!("-pptero-{it}")).collect(),
    };
    cmd!(
        sh,
        "cargo doc --quiet --locked {packages...} --all-features --lib --no-deps"
    )
    .env("RUSTDOC", rustdoc())
    .env("RUSTDOCFLAGS", "--cap-lints=allow")
    .run()?;

    let read = |(folder, name, features): (&str, &str, &Value)| {
        let json = sh.read_file(target_dir().join(format!("doc/{name}.json")))?;
        let mut lines = listing::of(&serde_json::from_str(&json)?);
        let names = features.as_object().into_iter().flat_map(|it| it.keys());
        lines.extend(names.map(|name| format!("[features] {name}")));
        let defaults = syntax::list(&features["default"]).iter().map(syntax::text);
        lines.extend(defaults.map(|name| format!("[features] default has {name}")));
        Ok((folder.to_owned(), lines))
    };
    libraries.into_iter().map(read).collect()
}

fn rustdoc() -> PathBuf {
    root().join("xtask/src/api/rustdoc.sh")
}

#[cfg(test)]
mod tests {
    use super::*;

    const RELEASED: &str = "
        mod inner {
            #[derive(Clone, Copy)] pub enum Kind { A, B(u8) }
            #[non_exhaustive] pub enum Open { X { x: u8 } }
        }
        pub use inner::{Kind, Open};
        pub struct Plain { pub a: u8 }
        pub struct Opaque { hidden: u8 }
        impl Opaque { pub const fn get(&self, at: usize) -> Option<Kind> { None } }
        pub trait Backend { fn run(&self); fn name(&self) {} }
        pub fn each<T: Clone>(items: &[T], call: impl Fn(&T) -> u8) {}
    ";

    fn listing_of(source: &str) -> BTreeSet<String> {
        let sh = Shell::new().unwrap();
        let (folder, rustdoc) = (sh.create_temp_dir().unwrap(), rustdoc());
        sh.change_dir(folder.path());
        sh.write_file("sample.rs", source).unwrap();
        let document = cmd!(sh, "{rustdoc} --edition 2024 -A warnings sample.rs");
        document.quiet().run().unwrap();
        listing::of(&serde_json::from_str(&sh.read_file("doc/sample.json").unwrap()).unwrap())
    }

    #[test]
    fn breaks_are_named_and_growth_is_allowed() {
        let released = Vec::from_iter(listing_of(RELEASED)).join("\n");
        let after = |edits: &[(&str, &str)]| {
            let source = edits.iter().fold(RELEASED.to_owned(), |text, (old, new)| {
                assert!(text.contains(old), "{old}");
                text.replace(old, new)
            });
            breaks(&released, &listing_of(&source)).join("\n")
        };
        for (old, new, expected) in [
            ("B(u8)", "B(u8), C", "Kind: exactly A, B"),
            ("x: u8", "x: u8, y: u8", "Open::X: exactly x"),
            ("pub a: u8", "pub a: u8, pub b: u8", "Plain: exactly a"),
            ("pub a: u8", "pub a: u8, b: u8", "Plain: exactly a"),
            ("pub a: u8", "pub a: u16", "Plain.a: u8"),
            ("name(&self) {}", "name(&self);", "Backend requires name"),
            ("fn run", "fn stop(&self); fn run", "Backend requires stop"),
            ("trait Backend", "trait Backend: Send", "Backend: trait"),
            ("at: usize", "at: u32", "Opaque::get: fn"),
            ("const fn", "fn", "Opaque::get: const"),
            ("T: Clone", "T: Copy", "each: fn"),
            ("-> u8", "-> u16", "each: fn"),
            (", Copy", "", "Kind: impl Copy"),
            ("hidden: u8", "hidden: *mut u8", "Opaque: impl Send"),
            ("{Kind, Open}", "Kind", "Open: enum"),
        ] {
            let found = after(&[(old, new)]);
            assert!(found.contains(expected), "{new}: {found}");
        }
        let growth = [
            ("inner", "moved"),
            ("at: usize", "index: usize"),
            ("X { x: u8 }", "X { x: u8 }, Y"),
            ("hidden: u8", "hidden: u8, pub shown: u8"),
            ("fn run(&self);", "fn run(&self) {} fn stop(&self) {}"),
            ("pub fn each", "pub trait New { fn f(); } pub fn each"),
        ];
        assert_eq!(after(&growth), "");
    }
}
