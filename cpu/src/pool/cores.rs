//! How many threads suit this machine.

use std::num::NonZeroUsize;

/// The implementer and part of Cortex-A35, A53, A55, A510 and A520, and of Qualcomm's Kryo Silver.
const LITTLE_CORES: [(&str, &str); 8] = [
    ("0x41", "0xd04"),
    ("0x41", "0xd03"),
    ("0x41", "0xd05"),
    ("0x41", "0xd46"),
    ("0x41", "0xd80"),
    ("0x51", "0x801"),
    ("0x51", "0x803"),
    ("0x51", "0x805"),
];

/// One for each core but the little ones, because a step ends with its slowest thread.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let cpuinfo = cfg!(target_arch = "aarch64").then(|| std::fs::read_to_string("/proc/cpuinfo"));
    let big = cpuinfo.and_then(|text| big_cores(&text.ok()?));
    big.map_or(allowed, |big| big.min(allowed))
}

/// `None` if all cores are little, or their parts are not given.
fn big_cores(cpuinfo: &str) -> Option<usize> {
    let values = |name| {
        let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        let fields = fields.filter(move |(key, _)| key.trim() == name);
        fields.map(|(_, value)| value.trim())
    };
    let cores = values("CPU implementer").zip(values("CPU part"));
    Some(cores.filter(|core| !LITTLE_CORES.contains(core)).count()).filter(|&count| count > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn little_cores_are_left_out_unless_there_are_no_others() {
        let count = |clusters: &[(usize, &str, &str)]| {
            let cluster = |&(cores, implementer, part)| {
                format!("processor\t: 0\nCPU implementer\t: {implementer}\nCPU part\t: {part}\n\n")
                    .repeat(cores)
            };
            big_cores(&clusters.iter().map(cluster).collect::<String>())
        };
        // Snapdragon 8 Gen 3, 8 Elite, and a board with four Cortex-A55.
        let mixed = [
            (2, "0x41", "0xd80"),
            (5, "0x41", "0xd81"),
            (1, "0x41", "0xd82"),
        ];
        assert_eq!(count(&mixed), Some(6));
        assert_eq!(count(&[(8, "0x51", "0x001")]), Some(8));
        assert_eq!(count(&[(4, "0x41", "0xd05")]), None);
        assert_eq!(big_cores("processor\t: 0\nmodel name\t: x86\n"), None);
    }
}
