//! Checks that a linked file will load on its device.

use anyhow::{Result, ensure};
use object::LittleEndian as LE;
use object::elf::{DT_NEEDED, EM_AARCH64, ET_DYN, FileHeader64, PT_LOAD, SHT_DYNSYM, SHT_SYMTAB};
use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader, Sym};

use super::bionic::{self, Import};
use super::cross::Target;

/// The largest page that Android devices use.
pub const PAGE_BYTES: u64 = 16 << 10;

#[derive(Clone, Debug)]
struct Facts {
    machine: u16,
    is_position_independent: bool,
    /// The least alignment of a loaded segment.
    alignment: u64,
    has_symbols: bool,
    /// The libraries that it needs, and for a program its loader.
    needs: Vec<String>,
    imports: Vec<Import>,
}

pub fn check(file: &[u8], target: Target) -> Result<()> {
    let facts = Facts::read(file)?;
    facts.check(target)?;
    match target {
        Target::Android => bionic::check_imports(&facts.imports),
        Target::Linux => Ok(()),
    }
}

/// The least alignment of a library's loaded segments.
pub fn alignment(file: &[u8]) -> Result<u64> {
    Ok(Facts::read(file)?.alignment)
}

impl Facts {
    fn read(file: &[u8]) -> Result<Self> {
        let header = FileHeader64::<LE>::parse(file)?;
        let (segments, sections) = (
            header.program_headers(LE, file)?,
            header.sections(LE, file)?,
        );
        let mut needs = Vec::new();
        for segment in segments {
            needs.extend(segment.interpreter(LE, file)?);
        }
        if let Some((entries, names)) = sections.dynamic(LE, file)? {
            let names = sections.strings(LE, file, names)?;
            for entry in entries.iter().filter(|it| it.tag32(LE) == Some(DT_NEEDED)) {
                needs.push(entry.string(LE, names)?);
            }
        }
        let symbols = sections.symbols(LE, file, SHT_DYNSYM)?;
        let versions = sections.versions(LE, file)?.unwrap_or_default();
        let mut imports = Vec::new();
        for (index, symbol) in symbols
            .enumerate()
            .skip(1)
            .filter(|it| it.1.is_undefined(LE))
        {
            let version = versions.version(versions.version_index(LE, index))?;
            imports.push(Import {
                name: String::from_utf8_lossy(symbols.symbol_name(LE, symbol)?).into(),
                version: String::from_utf8_lossy(version.map_or(b"", |it| it.name())).into(),
            });
        }
        let loaded = segments.iter().filter(|it| it.p_type(LE) == PT_LOAD);
        Ok(Self {
            machine: header.e_machine(LE),
            is_position_independent: header.e_type(LE) == ET_DYN,
            alignment: loaded.map(|it| it.p_align(LE)).min().unwrap_or(0),
            has_symbols: sections.iter().any(|it| it.sh_type(LE) == SHT_SYMTAB),
            needs: (needs
                .into_iter()
                .map(|it| String::from_utf8_lossy(it).into()))
            .collect(),
            imports,
        })
    }

    fn check(&self, target: Target) -> Result<()> {
        ensure!(self.machine == EM_AARCH64, "it is not for aarch64");
        ensure!(
            self.is_position_independent,
            "it is not position-independent"
        );
        ensure!(
            self.alignment >= PAGE_BYTES,
            "its segments are aligned to {} bytes, so it would not load with 16 KB pages; unset RUSTFLAGS",
            self.alignment
        );
        ensure!(!self.has_symbols, "it is not stripped");
        let on_every_device: &[&str] = match target {
            Target::Android => &[
                "/system/bin/linker64",
                "libc.so",
                "libdl.so",
                "liblog.so",
                "libm.so",
            ],
            Target::Linux => &[
                "/lib/ld-linux-aarch64.so.1",
                "ld-linux-aarch64.so.1",
                "libc.so.6",
                "libdl.so.2",
                "libgcc_s.so.1",
                "libm.so.6",
                "libpthread.so.0",
            ],
        };
        for name in &self.needs {
            let is_there = on_every_device.contains(&name.as_str());
            ensure!(is_there, "it needs {name}, which the device may lack");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn this_program_is_read_and_refused() {
        let file = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        let facts = Facts::read(&file).unwrap();
        assert!(facts.needs[0].contains("/ld-linux"), "{facts:?}");
        assert!(facts.needs.contains(&"libc.so.6".into()), "{facts:?}");
        assert!(facts.is_position_independent && facts.alignment >= 4096);
        let malloc = facts.imports.iter().find(|it| it.name == "malloc");
        assert!(malloc.unwrap().version.starts_with("GLIBC_"), "{facts:?}");
        assert!(check(&file, Target::Android).is_err());
        assert!(check(b"#!/bin/sh", Target::Android).is_err());
    }

    #[test]
    fn each_fault_is_named() {
        let good = Facts {
            machine: EM_AARCH64,
            is_position_independent: true,
            alignment: PAGE_BYTES,
            has_symbols: false,
            needs: vec!["/system/bin/linker64".into(), "libc.so".into()],
            imports: Vec::new(),
        };
        good.check(Target::Android).unwrap();
        let refused = |damage: fn(&mut Facts), expected| {
            let mut facts = good.clone();
            damage(&mut facts);
            let error = facts.check(Target::Android).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        };
        refused(|it| it.machine = 62, "aarch64");
        refused(|it| it.is_position_independent = false, "position");
        refused(|it| it.alignment = 4096, "16 KB");
        refused(|it| it.has_symbols = true, "stripped");
        refused(
            |it| it.needs.push("libc++_shared.so".into()),
            "libc++_shared",
        );
    }
}
