//! `cargo xtask dist`: an archive of the binaries, for people who have no Rust.

use std::env::consts::{ARCH, DLL_SUFFIX, OS};

use anyhow::Result;
use xshell::cmd;

use crate::workspace::{build_binaries, shell, target_dir};

pub fn run() -> Result<()> {
    let sh = &shell()?;
    let built = build_binaries(sh)?;
    let name = format!("ptero-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let staging = sh.create_temp_dir()?;
    let (parent, folder) = (staging.path(), staging.path().join(&name));
    let bin = sh.create_dir(folder.join("bin"))?;
    for program in ["ptero", "ptero-run"] {
        let (from, to) = (built.join(program), bin.join(program));
        cmd!(sh, "strip -o {to} {from}").run()?;
        for (shell, file) in [
            ("bash", format!("bash-completion/completions/{program}")),
            ("fish", format!("fish/vendor_completions.d/{program}.fish")),
            ("zsh", format!("zsh/site-functions/_{program}")),
        ] {
            let script = cmd!(sh, "{to} completions {shell}").output()?.stdout;
            sh.write_file(folder.join("share").join(file), script)?;
        }
    }
    cmd!(sh, "cargo build --locked --release -p ptero-runner-c").run()?;
    let library = format!("libptero{DLL_SUFFIX}");
    sh.copy_file(built.join(library), sh.create_dir(folder.join("lib"))?)?;
    cmd!(
        sh,
        "cp -R runner-c/include ARCHITECTURE.md CHANGELOG.md LICENSE README.md docs {folder}"
    )
    .run()?;

    let archive = (sh.create_dir(target_dir().join("dist"))?).join(format!("{name}.tar.gz"));
    let partial = archive.with_added_extension("partial");
    cmd!(sh, "tar -czf {partial} -C {parent} {name}").run()?;
    std::fs::rename(partial, &archive)?;
    println!("{}", archive.display());
    Ok(())
}
