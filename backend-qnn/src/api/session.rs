//! The backend and the device, which together make an open NPU.

#![allow(unsafe_code)]

use std::ptr::{from_ref, null, null_mut};
use std::sync::Mutex;
use std::time::Duration;

use super::library::slice;
use super::vote::{Busy, Vote};
use super::{Library, Performance, call, lock, logger, with_configs};
use crate::sys::{self, Custom, device_option};
use crate::{Arch, CallError, Soc, diagnostics};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SessionConfig {
    /// The chip to compile for or to emulate. `None` opens the chip that we run on.
    pub target: Option<Soc>,
    pub signed_process: bool,
    /// The compiler reports DDR traffic only at this level.
    pub log_info: bool,
}

/// The target that the library was last told about.
static NEWEST: Mutex<Option<Soc>> = Mutex::new(None);

pub struct Session {
    pub library: Library,
    pub(super) backend: sys::Handle,
    pub(super) device: sys::Handle,
    logger: sys::Handle,
    vote: Option<Vote>,
    target: Option<Soc>,
    /// The target, or the chip that the library found.
    pub chip: Option<Soc>,
    /// The cores of the NPU that the library found.
    pub(super) cores: u32,
}

// SAFETY: QNN's handles are not tied to a thread, and `enter` lets one thread use them at a time.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    pub fn open(library: Library, config: SessionConfig) -> Result<Self, CallError> {
        Self::open_as_newest(library, config, &mut lock(&NEWEST))
    }

    fn open_as_newest(
        library: Library,
        config: SessionConfig,
        newest: &mut Option<Soc>,
    ) -> Result<Self, CallError> {
        let level = if config.log_info || diagnostics::is_verbose() {
            sys::LOG_INFO
        } else {
            sys::LOG_WARN
        };
        let mut session = Self {
            library,
            backend: null_mut(),
            device: null_mut(),
            logger: logger::at_level(&library, level)?,
            vote: None,
            target: config.target,
            chip: None,
            cores: 1,
        };
        // SAFETY: the call gets a place for its handle, and a logger that is never freed.
        unsafe {
            call!(
                CREATE_BACKEND,
                library.htp.backend_create,
                session.logger,
                null(),
                &mut session.backend
            )?;
        }
        session.chip = config.target.or_else(|| session.find_chip());
        *newest = None;
        session.create_device(config)?;
        *newest = config.target;
        Ok(session)
    }

    /// The validator and the compiler take a chip's features from the one that the process opened
    /// last. If that was another, this opens ours once more before `work`.
    pub(super) fn for_own_chip<T>(
        &self,
        work: impl FnOnce() -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let mut newest = lock(&NEWEST);
        if self.target.is_some() && *newest != self.target {
            let config = SessionConfig {
                target: self.target,
                signed_process: false,
                log_info: true,
            };
            Self::open_as_newest(self.library, config, &mut newest)?;
        }
        work()
    }

    /// Runs calls that plan the chip's memory. The lease ends with them, because the user's code
    /// runs next, and may wait for a thread that needs another size.
    pub(super) fn compiling<T>(
        &self,
        work: impl FnOnce() -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        // The lease comes first: a thread that holds one may be about to open a chip.
        let _lease = (self.chip).map(|chip| super::VtcmLease::of_size(&self.library, chip.vtcm_mb));
        self.for_own_chip(work)
    }

    fn create_device(&mut self, config: SessionConfig) -> Result<(), CallError> {
        let mut custom = Vec::new();
        if config.signed_process {
            // Device 0, and true. The union is known to start at byte 8 from API 2.36 on.
            let option = if self.library.api_minor >= 36 {
                Custom::aligned
            } else {
                Custom::packed
            };
            custom.push(option(device_option::SIGNED_PROCESS, &[0, 1]));
        }
        let mut create = |custom: &[Custom], platform| {
            // SAFETY: the options outlive the call.
            with_configs(custom, platform, |configs| unsafe {
                call!(
                    CREATE_DEVICE,
                    self.library.htp.device_create,
                    self.logger,
                    configs,
                    &mut self.device
                )
            })
        };
        let Some(soc) = config.target else {
            return create(&custom, None);
        };

        // Older releases read the id at byte 4, and newer ones at byte 8.
        custom.push(Custom::packed(device_option::SOC, &[soc.id, soc.id]));
        #[repr(C)]
        struct Padded(sys::ChipInfo, [u64; 16]);
        let chip = sys::ChipInfo {
            kind: sys::DEVICE_ON_CHIP,
            vtcm_mb: soc.vtcm_mb as usize,
            soc_id: soc.id,
            signed_process: config.signed_process.into(),
            dlbc: 1,
            arch: soc.arch.0,
        };
        let chip = Padded(chip, [0; 16]);
        let core = sys::Core {
            version: 1,
            padding: 0,
            id: 0,
            kind: 0,
            extension: null(),
        };
        let device = sys::HardwareDevice {
            version: 1,
            padding: 0,
            id: 0,
            kind: 0,
            core_count: 1,
            cores: &core,
            chip: from_ref(&chip).cast(),
        };
        let platform = sys::PlatformInfo {
            version: 1,
            padding: 0,
            device_count: 1,
            devices: &device,
        };
        create(
            &custom,
            Some(sys::Config {
                kind: sys::CONFIG_PLATFORM_INFO,
                value: from_ref(&platform).cast(),
            }),
        )
    }

    fn find_chip(&mut self) -> Option<Soc> {
        let htp = &self.library.htp;
        let mut info = null();
        // SAFETY: the library fills in a description that stays valid until we hand it back.
        unsafe {
            call!(PLATFORM_INFO, htp.platform_info, self.logger, &mut info).ok()?;
            let platform = info.as_ref()?;
            let devices = slice(platform.devices, platform.device_count);
            self.cores = devices.first().map_or(1, |device| device.core_count);
            let chip = (devices.iter())
                .filter_map(|device| device.chip.as_ref())
                .find(|chip| {
                    chip.kind == sys::DEVICE_ON_CHIP && chip.arch >= Arch::V68.0 && chip.vtcm_mb > 0
                })
                .map(|chip| Soc::reported(chip.soc_id, Arch(chip.arch), chip.vtcm_mb as u32));
            let _ = call!(PLATFORM_INFO, htp.platform_info_free, self.logger, info);
            chip
        }
    }

    /// Holds the NPU's clocks at `performance`, but for when it has been idle for `idle_time`.
    pub fn vote(
        &mut self,
        performance: Performance,
        arch: Arch,
        idle_time: Duration,
    ) -> Result<(), CallError> {
        self.vote = None;
        self.vote = Vote::cast(&self.library, performance, arch, idle_time)?;
        Ok(())
    }

    /// The NPU does not count as idle while the result lives.
    pub(super) fn busy(&self) -> Option<Busy<'_>> {
        self.vote.as_ref().map(Vote::busy)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.vote = None;
        let htp = &self.library.htp;
        let handles = [
            (htp.device_free, self.device),
            (htp.backend_free, self.backend),
        ];
        for (free, handle) in handles.into_iter().filter(|it| !it.1.is_null()) {
            // SAFETY: contexts keep their session alive, so nothing uses the handle any more.
            _ = unsafe { call!(RELEASE, free, handle) };
        }
    }
}
