//! The Snapdragon chips that we know, and what their NPUs can do.

mod names;
mod phones;

use std::fmt;

use crate::{Error, Result};

/// A generation of the Hexagon NPU, such as v75.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Arch(pub u32);

#[allow(missing_docs)]
impl Arch {
    pub const V68: Self = Self(68);
    pub const V69: Self = Self(69);
    pub const V73: Self = Self(73);
    pub const V75: Self = Self(75);
    pub const V79: Self = Self(79);
    pub const V81: Self = Self(81);
    pub const V85: Self = Self(85);
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.0)
    }
}

/// A system on a chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Soc {
    /// The part number, such as `SM8650`; `unknown` for a chip that is not in the table.
    pub name: &'static str,
    /// QNN's number for the chip. The kernel's `soc_id` is another numbering.
    pub id: u32,
    /// The generation of its NPU.
    pub arch: Arch,
    /// The NPU's on-chip memory, in MB.
    pub vtcm_mb: u32,
}

const fn soc(name: &'static str, id: u32, arch: Arch, vtcm_mb: u32) -> Soc {
    Soc {
        name,
        id,
        arch,
        vtcm_mb,
    }
}

const UNKNOWN: &str = "unknown";

/// QNN's ids of the chips whose NPU does not compute in floats.
const WITHOUT_FP16: &[u32] = &[
    30, 35, 45, 46, 50, 54, 58, 61, 64, 68, 70, 73, 74, 76, 78, 85, 86, 93, 95, 96,
];

static SOCS: &[Soc] = &[
    soc("SA8295", 39, Arch::V68, 8),
    soc("SM8350", 30, Arch::V68, 4),
    soc("QCM6490", 93, Arch::V68, 2),
    soc("SA8540", 62, Arch::V68, 8),
    soc("SM7325", 35, Arch::V68, 2),
    soc("SM8450", 36, Arch::V69, 8),
    soc("SM8475", 42, Arch::V69, 8),
    soc("SM7475", 54, Arch::V69, 4),
    soc("SM7450", 41, Arch::V69, 2),
    soc("SXR2230P", 53, Arch::V69, 8),
    soc("SM8550", 43, Arch::V73, 8),
    soc("SM8635", 68, Arch::V73, 4),
    soc("SM8735", 85, Arch::V73, 8),
    soc("SM7550", 64, Arch::V73, 2),
    soc("SM7635", 73, Arch::V73, 2),
    soc("SM7675", 70, Arch::V73, 4),
    soc("SM7750", 86, Arch::V73, 4),
    soc("SM7435", 61, Arch::V73, 2),
    soc("SM6450", 50, Arch::V73, 2),
    soc("SM6475", 76, Arch::V73, 2),
    soc("SM6650", 74, Arch::V73, 2),
    soc("QCM6690", 78, Arch::V73, 2),
    soc("SA8255", 52, Arch::V73, 8),
    soc("QCS9100", 77, Arch::V73, 8),
    soc("SC8380XP", 60, Arch::V73, 8),
    soc("SXR1230P", 45, Arch::V73, 2),
    soc("SSG2115P", 46, Arch::V73, 2),
    soc("SSG2125P", 58, Arch::V73, 2),
    soc("SM8650", 57, Arch::V75, 8),
    soc("QCS8275", 82, Arch::V75, 8),
    soc("SA7255P", 67, Arch::V75, 8),
    soc("SM8750", 69, Arch::V79, 8),
    soc("SXR2330P", 75, Arch::V79, 8),
    soc("SM8850", 87, Arch::V81, 8),
    soc("SM8845", 97, Arch::V81, 8),
    soc("SC8480XP", 88, Arch::V81, 8),
    soc("SA8797", 72, Arch::V81, 16),
    soc("SAR2230P", 95, Arch::V81, 4),
    soc("SW6100", 96, Arch::V81, 4),
    soc("SM8950", 113, Arch::V85, 8),
    soc("SM8975", 103, Arch::V85, 12),
];

/// Why a binary compiled for one chip does not load on another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Mismatch {
    /// The binary uses instructions that the device lacks.
    #[error("it needs a {binary} NPU, and the device's is {device}")]
    ArchTooNew { binary: Arch, device: Arch },
    /// The device no longer runs that generation's code.
    #[error("code for a {binary} NPU does not run on v73 or later, and the device's is {device}")]
    ArchTooOld { binary: Arch, device: Arch },
    /// The binary was planned for more on-chip memory than there is.
    #[error("it needs {binary} MB of VTCM, and the device has {device} MB")]
    Vtcm { binary: u32, device: u32 },
}

impl Soc {
    /// One context binary must stay below this size.
    pub const MAX_CONTEXT_BYTES: u64 = 4_000_000_000;
    /// About what one process can map on the DSP, all contexts together.
    pub const MAX_SESSION_BYTES: u64 = 3_500_000_000;
    /// Single mappings of about this size have been reported to fail on some devices.
    pub const RISKY_MAPPING_BYTES: u64 = 470_000_000;

    /// Every chip in the table, oldest NPU first.
    pub fn all() -> &'static [Soc] {
        SOCS
    }

    /// A chip as a file or the library reports it, which need not be in the table.
    pub(crate) fn reported(id: u32, arch: Arch, vtcm_mb: u32) -> Soc {
        let name = SOCS
            .iter()
            .find(|soc| soc.id == id)
            .map_or(UNKNOWN, |soc| soc.name);
        Soc {
            name,
            id,
            arch,
            vtcm_mb,
        }
    }

    /// Whether weights may have one scale for each block of input channels.
    pub fn supports_lpbq(&self) -> bool {
        self.arch >= Arch::V69
    }

    /// Whether both operands of a product may have 16 bits, as a 16-bit KV cache needs.
    pub fn supports_16x16(&self) -> bool {
        self.arch >= Arch::V73
    }

    /// Whether the NPU computes in floats. That does not follow from its generation.
    pub fn supports_fp16(&self) -> bool {
        !WITHOUT_FP16.contains(&self.id)
    }

    /// Whether the graphs of one context can share one copy of their weights.
    pub fn supports_weight_sharing(&self) -> bool {
        self.arch >= Arch::V73 || self.name == "SA8295"
    }

    /// The largest graph that the chip loads.
    pub fn max_graph_bytes(&self) -> u64 {
        if self.arch == Arch::V68 {
            1 << 31
        } else {
            Self::MAX_CONTEXT_BYTES
        }
    }

    /// Whether a binary compiled for this chip loads on `device`.
    pub fn runs_on(&self, device: &Soc) -> Result<(), Mismatch> {
        if self.arch > device.arch {
            Err(Mismatch::ArchTooNew {
                binary: self.arch,
                device: device.arch,
            })
        } else if self.arch < Arch::V73 && device.arch >= Arch::V73 {
            Err(Mismatch::ArchTooOld {
                binary: self.arch,
                device: device.arch,
            })
        } else if self.vtcm_mb > device.vtcm_mb {
            Err(Mismatch::Vtcm {
                binary: self.vtcm_mb,
                device: device.vtcm_mb,
            })
        } else {
            Ok(())
        }
    }
}

/// Prints what [`Soc::named`] reads.
impl fmt::Display for Soc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            UNKNOWN => write!(f, "id{}-{}-{}mb", self.id, self.arch, self.vtcm_mb),
            name => f.pad(name),
        }
    }
}

impl std::str::FromStr for Soc {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::named(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn binaries_run_on_later_chips_of_the_same_line() {
        let runs = |a, b| Soc::named(a).unwrap().runs_on(&Soc::named(b).unwrap());
        assert_eq!(runs("SM8550", "SM8750"), Ok(()));
        assert_eq!(runs("SA8295", "SM8450"), Ok(()));
        assert!(matches!(
            runs("SM8750", "SM8650"),
            Err(Mismatch::ArchTooNew { .. })
        ));
        assert!(matches!(
            runs("SM8450", "SM8550"),
            Err(Mismatch::ArchTooOld { .. })
        ));
        assert_eq!(
            runs("SM8550", "SXR1230P"),
            Err(Mismatch::Vtcm {
                binary: 8,
                device: 2
            })
        );
    }
}
