//! Everyday networks from `torch.export`, and two of them beside ExecuTorch's own export.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use xshell::cmd;

use super::export::{Export, Exporter};
use super::measure::measure;
use super::rows::print;
use super::{Args, executorch, number};
use crate::workspace::{root, work_dir};

/// The cheapest first.
const NETWORKS: [&str; 7] = [
    "unet",
    "mobilenet",
    "resnet18",
    "distilbert",
    "dinov2",
    "vit",
    "whisper",
];
const WITH_PEER: [&str; 2] = ["resnet18", "vit"];

pub fn run(args: &Args, exporter: &Exporter) -> Result<()> {
    let sh = &exporter.sh;
    let folder = sh.create_dir(work_dir().join("bench/networks"))?;
    let python = crate::python::environment("oracles")?;
    let script = root().join("xtask/peers/networks.py");
    {
        let _inside = sh.push_dir(&folder);
        cmd!(
            sh,
            "{python} -m pip download --quiet --no-deps scikit-image==0.26.0"
        )
        .run()?;
        cmd!(sh, "apt-get download pocketsphinx-testdata").run()?;
        let mut files = sh.read_dir(".")?.into_iter();
        let package = files.find(|it| it.extension().is_some_and(|it| it == "deb"));
        let package = package.context("no package of speech")?;
        cmd!(sh, "dpkg -x {package} speech").run()?;
        cmd!(sh, "{python} {script} prepare {NETWORKS...}").run()?;
    }
    for name in NETWORKS {
        let archive = folder.join(format!("{name}.pt2"));
        let arrays = folder.join(name);
        let example = cmd!(
            sh,
            "cargo run --quiet --release -p ptero-pt2 --example float_error"
        );
        let error = example.args([&archive, &arrays]).read()?;
        println!("| {name}: largest difference from PyTorch, in floats | {error} | | | |");
        let options = format!("--soc SM8650 --calibration networks/{name}.npz");
        let export = exporter.export(&archive, &options)?;
        for (what, key) in [("twin", "/cosine"), ("emulator", "/emulator_float_cosine")] {
            let cosine = number(&export.report, key)?;
            println!("| {name}: the {what}'s cosine | {cosine:.5} | | | |");
        }
        let parts = export.report["shards"].as_array().map_or(0, Vec::len);
        println!("| {name}: partitions on the NPU | {parts} | | | |");
        if WITH_PEER.contains(&name) && !args.no_peers {
            beside_executorch(exporter, &python, &folder, name, &export)?;
        }
    }
    Ok(())
}

fn beside_executorch(
    exporter: &Exporter,
    python: &Path,
    folder: &Path,
    name: &str,
    ours: &Export,
) -> Result<()> {
    let sdk = exporter.sdk()?;
    let file = |ending: &str| folder.join(format!("{name}.{ending}"));
    let step = |step: &str| {
        let log = File::create(file(&format!("{step}.log")))?;
        let mut command = Command::new(python);
        command
            .arg(root().join("xtask/peers/networks.py"))
            .args([step, name])
            .current_dir(folder)
            .env("QNN_SDK_ROOT", &sdk)
            .env("LD_LIBRARY_PATH", sdk.join("lib/x86_64-linux-clang"))
            .stdout(log.try_clone()?)
            .stderr(log);
        measure(command).with_context(|| format!("see the logs in {}", folder.display()))
    };
    let cost = step("export")?;
    std::fs::copy(&ours.file, file("pte"))?;
    std::fs::write(file("report.json"), ours.report.to_string())?;
    step("evaluate")?;

    let line = |what: &str, unit, ours, theirs| {
        print(
            &format!("{name}: {what}"),
            unit,
            ours,
            Some((executorch::NAME, theirs)),
        );
    };
    line("export", "s", ours.cost.seconds, cost.seconds);
    line(
        "export, CPU time",
        "s",
        ours.cost.cpu_seconds,
        cost.cpu_seconds,
    );
    let log = String::from_utf8_lossy(&std::fs::read(file("export.log"))?).into_owned();
    let read = executorch::ddr_read_bytes(&log).context("its log has no count")?;
    let own_read = number(&ours.report, "/ddr_read_bytes/forward")?;
    line("DDR reads", "MB", own_read / 1e6, read / 1e6);
    let cosines = serde_json::from_slice(&std::fs::read(file("cosines.json"))?)?;
    let distance = |tool| number(&cosines, tool).map(|cosine| 1e6 * (1.0 - cosine));
    let what = "1 - cosine, on ExecuTorch's runtime";
    line(
        what,
        "millionths",
        distance("/ptero")?,
        distance("/executorch")?,
    );
    Ok(())
}
