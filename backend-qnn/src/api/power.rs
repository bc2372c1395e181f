//! The NPU's clocks, and the calls that set them.

#![allow(unsafe_code)]

use std::ptr::null;

use super::{ENTRY, Library, call, check, lock};
use crate::diagnostics::Step;
use crate::sys::{self, Custom, power_option, voltage};
use crate::{Arch, CallError};

/// How fast the NPU is asked to run. The numbers are those of the compile spec.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Performance {
    /// No vote: the system decides.
    System = 0,
    /// Turbo clocks, meant for long runs.
    SustainedHigh = 1,
    /// The highest clocks.
    #[default]
    Burst = 2,
    /// Turbo clocks.
    High = 3,
    /// Low clocks.
    PowerSaver = 4,
    /// The lowest clocks.
    LowPowerSaver = 5,
    /// Between `PowerSaver` and `LowBalanced`.
    HighPowerSaver = 6,
    /// Nominal clocks.
    LowBalanced = 7,
    /// Just above nominal clocks.
    Balanced = 8,
}

impl Performance {
    /// Every mode with its name on a command line, in the order of their numbers.
    pub const ALL: [(Self, &'static str); 9] = [
        (Self::System, "system"),
        (Self::SustainedHigh, "sustained-high"),
        (Self::Burst, "burst"),
        (Self::High, "high"),
        (Self::PowerSaver, "power-saver"),
        (Self::LowPowerSaver, "low-power-saver"),
        (Self::HighPowerSaver, "high-power-saver"),
        (Self::LowBalanced, "low-balanced"),
        (Self::Balanced, "balanced"),
    ];

    /// The voltage corner, and how many microseconds the DSP may take to wake.
    fn clocks(self) -> Option<(u32, u32)> {
        Some(match self {
            Self::System => return None,
            Self::Burst => (voltage::MAX, 40),
            Self::SustainedHigh | Self::High => (voltage::TURBO, 100),
            Self::Balanced => (voltage::NOMINAL_PLUS, 1000),
            Self::LowBalanced => (voltage::NOMINAL, 1000),
            Self::HighPowerSaver => (voltage::SVS_PLUS, 1000),
            Self::PowerSaver => (voltage::SVS, 1000),
            Self::LowPowerSaver => (voltage::SVS2, 1000),
        })
    }
}

impl std::fmt::Display for Performance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(Self::ALL[*self as usize].1)
    }
}

/// Takes a mode's name, or its number as ExecuTorch's flags give it.
impl std::str::FromStr for Performance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = text.to_ascii_lowercase().replace('_', "-");
        let found = Self::ALL
            .iter()
            .find(|(mode, name)| *name == wanted || wanted.parse() == Ok(*mode as u32));
        found.map(|(mode, _)| *mode).ok_or_else(|| {
            format!(
                "unknown performance mode `{text}`; choose from {}",
                Self::ALL.map(|(_, name)| name).join(", ")
            )
        })
    }
}

const RPC_LATENCY_MICROSECONDS: u32 = 100;
const RPC_POLLING_MICROSECONDS: u32 = 9999;
const IDLE_WAKE_MICROSECONDS: u32 = 2000;

/// Asks for clocks. What it asked for is withdrawn on drop.
pub(super) struct Voter {
    functions: sys::Infrastructure,
    id: u32,
    corner: u32,
    wake: u32,
    arch: Arch,
}

impl Voter {
    /// `None` if `performance` leaves the clocks to the system.
    pub fn new(
        library: &Library,
        performance: Performance,
        arch: Arch,
    ) -> Result<Option<Self>, CallError> {
        let Some((corner, wake)) = performance.clocks() else {
            return Ok(None);
        };
        let mut infrastructure = null();
        let mut id = 0;
        // SAFETY: the library stores the address of a table of its own, which we copy.
        let functions = unsafe {
            call!(VOTE, library.htp.device_infrastructure, &mut infrastructure)?;
            match infrastructure
                .as_ref()
                .filter(|table| table.kind == sys::INFRASTRUCTURE_PERFORMANCE)
            {
                Some(table) => *table,
                None => return check(&Step::VOTE, None).map(|()| None),
            }
        };
        // SAFETY: device 0 and core 0 always exist, and the id has a place.
        unsafe { call!(VOTE, functions.create_voter, 0, 0, &mut id)? };
        Ok(Some(Self {
            functions,
            id,
            corner,
            wake,
            arch,
        }))
    }

    pub fn raise(&self) -> Result<(), CallError> {
        self.send(&[self.clocks(power_option::MODE_PERFORMANCE, self.corner, self.wake)])?;
        let mut rpc = vec![Custom::packed(
            power_option::RPC_LATENCY,
            &[RPC_LATENCY_MICROSECONDS],
        )];
        // v68 rejects polling. It rejects HMX settings too, which we never send.
        if self.corner >= voltage::TURBO && self.arch > Arch::V68 {
            rpc.push(Custom::packed(
                power_option::RPC_POLLING,
                &[RPC_POLLING_MICROSECONDS],
            ));
        }
        // The clocks matter most, so a device that refuses the RPC settings keeps its vote.
        let _ = self.send(&rpc);
        if self.uses_ddr_mode() {
            let _ = self.send(&[Custom::packed(power_option::DDR_PERFORMANCE, &[1])]);
        }
        Ok(())
    }

    /// Leaves the clocks to the system. Nothing can be done if it refuses.
    pub fn lower(&self) {
        if self.uses_ddr_mode() {
            let _ = self.send(&[Custom::packed(power_option::DDR_PERFORMANCE, &[0])]);
        }
        let _ = self.send(&[self.clocks(
            power_option::MODE_POWER_SAVER,
            voltage::SVS2,
            IDLE_WAKE_MICROSECONDS,
        )]);
    }

    /// Decode is bound by memory. The mode needs the highest bus corner, in a vote made before it.
    fn uses_ddr_mode(&self) -> bool {
        self.corner == voltage::MAX && self.arch >= Arch::V81
    }

    /// Pins the bus and the core to one corner. Each setting follows a flag that says it is given.
    fn clocks(&self, mode: u32, corner: u32, wake: u32) -> Custom {
        let scaling = [1, u32::from(mode == power_option::MODE_POWER_SAVER), mode];
        let sleep = [1, wake, 0, 0];
        let min_target_max = [1, corner, corner, corner];
        let words = [
            &[self.id][..],
            &scaling,
            &sleep,
            &min_target_max,
            &min_target_max,
        ]
        .concat();
        Custom::packed(power_option::DCVS, &words)
    }

    fn send(&self, options: &[Custom]) -> Result<(), CallError> {
        let list: Vec<_> = options
            .iter()
            .map(std::ptr::from_ref)
            .chain([null()])
            .collect();
        // The idle timer votes while the program goes on, so C's output must not be captured.
        let _entry = lock(&ENTRY);
        super::log::clear();
        // SAFETY: the list ends in null, and outlives the call.
        let status = (self.functions.vote).map(|vote| unsafe { vote(self.id, list.as_ptr()) });
        check(&Step::VOTE, status)
    }
}

impl Drop for Voter {
    fn drop(&mut self) {
        self.lower();
        // SAFETY: the id is ours, and is not used again.
        let _ = unsafe { call!(VOTE, self.functions.destroy_voter, self.id) };
    }
}
