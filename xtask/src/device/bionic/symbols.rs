//! What Android's C library offers.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::inputs::shared_data;

/// Android 11, which the oldest supported chips shipped with.
pub const API_LEVEL: u32 = 30;
pub const LIBRARIES: [&str; 3] = ["libc.so", "libdl.so", "libm.so"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Symbol<'a> {
    pub name: &'a str,
    pub library: &'a str,
    pub version: &'a str,
    /// `code` or `data`.
    pub kind: &'a str,
}

/// A symbol that a linked file needs.
#[derive(Clone, Debug)]
pub struct Import {
    pub name: String,
    pub version: String,
}

/// The symbols of which stubs are made.
pub fn allowed() -> impl Iterator<Item = Symbol<'static>> {
    let lines = include_str!("symbols.txt").lines();
    lines
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| {
            let mut words = line.split(' ');
            let [library, version, kind] = [(); 3].map(|()| words.next().unwrap_or_default());
            words.map(move |name| Symbol {
                name,
                library,
                version,
                kind,
            })
        })
}

/// Holds imports against Bionic's whole list where the shared data is there, and so also tests
/// `symbols.txt`, which serves elsewhere.
pub fn check_imports(imports: &[Import]) -> Result<()> {
    let Some(folder) = shared_data() else {
        return check(imports, &Vec::from_iter(allowed()));
    };
    let path = folder.join("android/bionic-arm64.tsv");
    let table = fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let offered = offered(&table);
    let wrong: Vec<_> = allowed().filter(|it| !offered.contains(it)).collect();
    ensure!(wrong.is_empty(), "symbols.txt is wrong about {wrong:?}");
    check(imports, &offered)
}

fn offered(table: &str) -> Vec<Symbol<'_>> {
    let rows = table.lines().filter_map(|line| {
        let [name, library, version, api, kind] =
            Vec::from_iter(line.split('\t')).try_into().ok()?;
        (api.parse::<u32>().ok()? <= API_LEVEL).then_some(Symbol {
            name,
            library,
            version,
            kind,
        })
    });
    rows.collect()
}

fn check(imports: &[Import], offered: &[Symbol]) -> Result<()> {
    let is_offered = |import: &&Import| {
        (offered.iter()).any(|it| it.name == import.name && it.version == import.version)
    };
    let missing = imports.iter().filter(|it| !is_offered(it));
    let missing: Vec<_> = missing
        .map(|it| format!("{}@{}", it.name, it.version))
        .collect();
    ensure!(
        missing.is_empty(),
        "it imports {}, which API level {API_LEVEL} is not known to have; if it does, add them to \
         xtask/src/device/bionic/symbols.txt",
        missing.join(", ")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_level_another_version_and_glibc_are_refused() {
        let offered = offered(
            "symbol\tlibrary\tversion\tapi\tkind\nold\tlibc.so\tLIBC_R\t30\tcode\nnew\tlibc.so\tLIBC_S\t31\tcode",
        );
        let passes = |name: &str, version: &str| {
            let (name, version) = (name.into(), version.into());
            check(&[Import { name, version }], &offered).is_ok()
        };
        assert!(passes("old", "LIBC_R"));
        assert!(!passes("new", "LIBC_S") && !passes("old", "LIBC") && !passes("old", ""));
        assert!(!passes("__errno_location", "GLIBC_2.17"));
        assert!(allowed().all(|it| LIBRARIES.contains(&it.library) && !it.name.is_empty()));
    }
}
