//! The time and memory that a command takes, with all the processes that it starts.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const SAMPLE_PERIOD: Duration = Duration::from_millis(100);
/// Linux counts CPU time in hundredths of a second.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    /// The most that all the processes had resident at once, mapped files included.
    pub peak_gib: f64,
}

pub fn measure(command: impl Into<Command>) -> Result<Cost> {
    let mut command = command.into();
    let (start, cpu_before) = (Instant::now(), children_cpu_seconds()?);
    let (mut child, mut peak_kib) = (command.spawn()?, 0);
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        let family = family(child.id());
        let sizes = |field| {
            family
                .iter()
                .filter_map(move |&id| kib(&format!("/proc/{id}/status"), field))
        };
        // A process's own high-water mark catches a peak between two samples.
        peak_kib = sizes("VmHWM:").fold(peak_kib.max(sizes("VmRSS:").sum()), u64::max);
        std::thread::sleep(SAMPLE_PERIOD);
    };
    ensure!(
        status.success(),
        "{} ended with {status}",
        command.get_program().display()
    );
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        cpu_seconds: children_cpu_seconds()? - cpu_before,
        peak_gib: peak_kib as f64 / f64::from(1 << 20),
    })
}

/// The hardware, in one line.
pub fn machine() -> String {
    let cpus = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = cpus
        .lines()
        .find_map(|line| line.strip_prefix("model name"));
    let name = name
        .unwrap_or("Unknown CPU")
        .trim_start_matches(['\t', ':', ' ']);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = kib("/proc/meminfo", "MemTotal:")
        .unwrap_or(0)
        .div_ceil(1 << 20);
    format!("{name}, {cores} cores, {memory} GiB")
}

/// A process and its descendants.
fn family(root: u32) -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let parents: Vec<(u32, u64)> = names
        .filter_map(|name| Some((name.parse().ok()?, stat(&name, 4)?)))
        .collect();
    let (mut family, mut next) = (vec![root], 0);
    while let Some(&member) = family.get(next) {
        let children = parents
            .iter()
            .filter(|(_, parent)| *parent == u64::from(member));
        family.extend(children.map(|(id, _)| id));
        next += 1;
    }
    family
}

fn children_cpu_seconds() -> Result<f64> {
    let (user, system) =
        (stat("self", 16).zip(stat("self", 17))).context("measuring needs Linux")?;
    Ok((user + system) as f64 / TICKS_PER_SECOND)
}

/// A field of a process's `stat`, numbered as in proc(5). Field 2 is a name that may hold spaces.
fn stat(process: &str, field: usize) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    text.rsplit_once(") ")?
        .1
        .split(' ')
        .nth(field - 3)?
        .parse()
        .ok()
}

fn kib(file: &str, field: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    value.split_whitespace().next()?.parse().ok()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn the_memory_of_grandchildren_is_added_up() {
        // Each `dd` holds 64 MiB while it waits for `sleep` to read.
        let hold = "(dd if=/dev/zero bs=64M count=1 2>/dev/null | sleep 2)";
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{hold} & {hold}; wait")]);
        let peak_mib = measure(shell).unwrap().peak_gib * 1024.0;
        assert!((128.0..160.0).contains(&peak_mib), "{peak_mib}");
        assert!(measure(Command::new("false")).is_err());
    }
}
