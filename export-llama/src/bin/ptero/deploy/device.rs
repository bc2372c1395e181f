//! Asks a device what it is.

use anyhow::{Context, Result, bail};
use ptero_backend_qnn::{DeviceOs, Soc};

use super::adb::Adb;

/// Prints the system, then what Android and the kernel call the chip. Android has had the
/// property only since version 12.
const PROBE: &str = "if command -v getprop >/dev/null; then echo android; getprop ro.soc.model; \
    else echo linux; fi; \
    cat /sys/devices/soc0/machine /sys/firmware/devicetree/base/compatible 2>/dev/null; true";

pub struct Device {
    pub os: DeviceOs,
    /// Words that may name the chip, the most reliable first.
    names: Vec<String>,
}

impl Device {
    pub fn probe(adb: &Adb) -> Result<Self> {
        let answer = adb.shell(PROBE).context("the device does not answer")?;
        let words = answer.split(|c: char| c.is_whitespace() || c == '\0' || c == ',');
        let mut words = words.filter(|word| !word.is_empty());
        Ok(Self {
            os: match words.next() {
                Some("linux") => DeviceOs::Linux,
                _ => DeviceOs::Android,
            },
            names: words.map(Into::into).collect(),
        })
    }

    pub fn soc(&self) -> Result<Soc> {
        match (
            self.names.iter().find_map(|it| Soc::named(it).ok()),
            self.names.first(),
        ) {
            (Some(soc), _) => Ok(soc),
            (None, Some(name)) => bail!(
                "the device's chip is {name}, which is no Snapdragon that ptero knows; give \
                 --soc one with the same NPU (`ptero chips` lists them) or its idN-vNN-Nmb, or \
                 use a file for the CPU"
            ),
            (None, None) => bail!("the device does not name its chip; name it with --soc"),
        }
    }
}
