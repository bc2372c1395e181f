//! Links for Android without an NDK.
//!
//! An NDK gives the linker stubs of the system's libraries, a program's entry point, and an
//! unwinder. This makes all three with Rust alone, and drives the `rust-lld` that comes with it.

mod run;
mod symbols;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub use self::run::check_under_qemu;
pub use self::symbols::{API_LEVEL, Import, check_imports};
use self::symbols::{LIBRARIES, Symbol};
use super::cross::Target;
use crate::workspace::target_dir;

/// Set, it makes this program the linker, with the files of the folder that it names.
pub const SYSROOT_VARIABLE: &str = "PTERO_LINK_SYSROOT";
const TRIPLE: &str = Target::Android.triple();

/// Hands the stack, which holds the arguments, to Bionic with `main` and an empty table of
/// destructors. The loader has run the constructors.
const START: &str = "
    .text
    .globl _start
    _start:
        mov x29, #0
        mov x30, #0
        mov x0, sp
        mov x1, #0
        adrp x2, main
        add x2, x2, :lo12:main
        adrp x3, destructors
        add x3, x3, :lo12:destructors
        b __libc_init
    .bss
    .balign 8
    destructors: .zero 48";

/// Builds the folder that [`link`] needs.
pub fn build_sysroot(sh: &Shell) -> Result<PathBuf> {
    let folder = sh.create_dir(target_dir().join("device/sysroot"))?;
    let host_libraries = PathBuf::from(cmd!(sh, "rustc --print target-libdir").read()?);
    let lld = host_libraries.with_file_name("bin").join("rust-lld");
    sh.write_file(folder.join("lld-path"), lld.as_os_str().as_encoded_bytes())?;

    for library in LIBRARIES {
        let symbols: Vec<_> = symbols::allowed()
            .filter(|it| it.library == library)
            .collect();
        let source: String = symbols.iter().map(definition).collect();
        let object = assemble(sh, &folder, library.trim_end_matches(".so"), &source)?;
        let (versions, stub) = (object.with_extension("map"), folder.join(library));
        sh.write_file(&versions, version_script(&symbols))?;
        let link = cmd!(sh, "{lld} -flavor gnu -shared -soname {library} -o {stub}");
        link.arg("--version-script")
            .args([versions, object])
            .quiet()
            .run()?;
    }
    // Rust asks for this library, and calls nothing in it.
    sh.write_file(folder.join("liblog.a"), "!<arch>\n")?;
    assemble(sh, &folder, "start", START)?;
    // Android's tools read the API level from this note.
    let note = format!(
        ".section .note.android.ident, \"a\", %note\n.balign 4\n.long 8, 4, 1\n.asciz \"Android\"\n.long {API_LEVEL}"
    );
    assemble(sh, &folder, "note", &note)?;

    let build = folder.join("unwinder");
    cmd!(
        sh,
        "cargo rustc --quiet --locked --release -p ptero-unwinder --crate-type staticlib"
    )
    .args(["--target", TRIPLE, "--target-dir"])
    .arg(&build)
    .env("CARGO_PROFILE_RELEASE_LTO", "true")
    .env("CARGO_PROFILE_RELEASE_PANIC", "abort")
    .run()?;
    let unwinder = build.join(TRIPLE).join("release/libptero_unwinder.a");
    sh.copy_file(unwinder, folder.join("libunwind.a"))?;
    Ok(folder)
}

fn definition(symbol: &Symbol) -> String {
    let name = symbol.name;
    match symbol.kind {
        "data" => format!(".data\n.globl {name}\n.type {name}, %object\n{name}: .zero 8\n"),
        _ => format!(".text\n.globl {name}\n.type {name}, %function\n{name}: ret\n"),
    }
}

fn version_script(symbols: &[Symbol]) -> String {
    let mut versions = std::collections::BTreeMap::<_, String>::new();
    for symbol in symbols {
        *versions.entry(symbol.version).or_default() += &format!("{}; ", symbol.name);
    }
    (versions.iter())
        .map(|(version, names)| format!("{version} {{ global: {names}}};\n"))
        .collect()
}

fn assemble(sh: &Shell, folder: &Path, name: &str, assembly: &str) -> Result<PathBuf> {
    let object = folder.join(format!("{name}.o"));
    cmd!(
        sh,
        "rustc - --edition 2024 --crate-type lib --emit obj --target {TRIPLE} -o {object}"
    )
    .stdin(format!("#![no_std] core::arch::global_asm!({assembly:?});"))
    .quiet()
    .run()?;
    Ok(object)
}

/// Becomes `rust-lld`. rustc and build scripts write their arguments as for a C compiler.
pub fn link(sysroot: &Path) -> Result<()> {
    let lld = std::fs::read_to_string(sysroot.join("lld-path"))?;
    let mut command = Command::new(&lld);
    command
        .args(["-flavor", "gnu", "--error-limit=0", "-L"])
        .arg(sysroot);
    command.arg(sysroot.join("note.o"));
    if !env::args().any(|argument| argument == "-shared") {
        command.arg("--dynamic-linker=/system/bin/linker64");
        command.arg(sysroot.join("start.o"));
    }
    for argument in env::args().skip(1).filter(|it| it != "-nodefaultlibs") {
        match argument.strip_prefix("-Wl,") {
            Some(arguments) => command.args(arguments.split(',')),
            None => command.arg(argument),
        };
    }
    Err(command.exec()).with_context(|| format!("{lld} does not start"))
}
