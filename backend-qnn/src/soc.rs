//! The Snapdragon chips that we know, and what their NPUs can do.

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

static SOCS: &[Soc] = &[
    soc("SA8295", 39, Arch::V68, 8),
    soc("SM8350", 30, Arch::V68, 4),
    soc("QCM6490", 93, Arch::V68, 2),
    soc("SM8450", 36, Arch::V69, 8),
    soc("SM8475", 42, Arch::V69, 8),
    soc("SXR2230P", 53, Arch::V69, 8),
    soc("SM8550", 43, Arch::V73, 8),
    soc("SA8255", 52, Arch::V73, 8),
    soc("QCS9100", 77, Arch::V73, 8),
    soc("SC8380XP", 60, Arch::V73, 8),
    soc("SXR1230P", 45, Arch::V73, 2),
    soc("SSG2115P", 46, Arch::V73, 2),
    soc("SSG2125P", 58, Arch::V73, 2),
    soc("SM8650", 57, Arch::V75, 8),
    soc("SM8750", 69, Arch::V79, 8),
    soc("SXR2330P", 75, Arch::V79, 8),
    soc("SM8850", 87, Arch::V81, 8),
    soc("SM8845", 97, Arch::V81, 8),
    soc("SA8797", 72, Arch::V81, 16),
    soc("SAR2230P", 95, Arch::V81, 4),
    soc("SW6100", 96, Arch::V81, 4),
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

    /// Looks a chip up by part number, ignoring case and a variant's suffix (`sm8650-ac`,
    /// `SM8750P`). The error for an unknown one lists the nearest names.
    pub fn named(name: &str) -> Result<Soc> {
        let wanted = part_number(name);
        if let Some(soc) = SOCS.iter().find(|soc| part_number(soc.name) == wanted) {
            return Ok(*soc);
        }
        let distance = |soc: &Soc| strsim::damerau_levenshtein(&part_number(soc.name), &wanted);
        let mut near: Vec<_> = SOCS.iter().filter(|soc| distance(soc) <= 2).collect();
        near.sort_by_key(|soc| distance(soc));
        near.truncate(4);
        Err(Error::UnknownSoc {
            name: name.into(),
            near: near.iter().map(|soc| soc.name).collect(),
        })
    }

    /// A chip as a file or the library reports it, which need not be in the table.
    pub(crate) fn reported(id: u32, arch: Arch, vtcm_mb: u32) -> Soc {
        let name = SOCS
            .iter()
            .find(|soc| soc.id == id)
            .map_or("unknown", |soc| soc.name);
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
        !matches!(
            self.name,
            "SM8350" | "QCM6490" | "SXR1230P" | "SSG2115P" | "SSG2125P" | "SAR2230P" | "SW6100"
        )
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

impl fmt::Display for Soc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            "unknown" => write!(f, "SoC number {}", self.id),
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

/// The letters and digits that identify a part, without what follows them.
fn part_number(name: &str) -> String {
    let name = name.trim();
    let digits = name
        .find(|c: char| c.is_ascii_digit())
        .unwrap_or(name.len());
    let end = name[digits..]
        .find(|c: char| !c.is_ascii_digit())
        .map_or(name.len(), |n| digits + n);
    name[..end].to_ascii_uppercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_found_by_its_own_name_and_id() {
        for soc in Soc::all() {
            assert_eq!(Soc::named(soc.name).unwrap(), *soc);
            assert_eq!(Soc::reported(soc.id, soc.arch, soc.vtcm_mb), *soc);
        }
    }

    #[test]
    fn case_and_suffixes_are_ignored() {
        for (typed, name) in [
            ("sm8650-AC", "SM8650"),
            (" SM8750P\n", "SM8750"),
            ("sa8295p", "SA8295"),
            ("SXR2230", "SXR2230P"),
        ] {
            assert_eq!(Soc::named(typed).unwrap().name, name);
        }
    }

    #[test]
    fn an_unknown_chip_gets_near_names_or_the_whole_table() {
        let message = Soc::named("SM8560").unwrap_err().to_string();
        assert!(
            message.contains("SM8650") && !message.contains("QCM6490"),
            "{message}"
        );
        assert!(Soc::named("SM86500").is_err());
        assert!(
            Soc::named("тензор")
                .unwrap_err()
                .to_string()
                .contains("QCM6490")
        );
    }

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
