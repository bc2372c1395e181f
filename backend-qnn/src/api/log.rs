//! Keeps the last lines that the library logged or printed during the current call.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::Mutex;

use super::lock;
use crate::{diagnostics, sys};

const KEPT_LINES: usize = 6;
const LINE_BYTES: usize = 400;

/// The compiler's count of the DDR traffic of one call, which it reports only in its log.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub read: Option<u64>,
    pub write: Option<u64>,
    pub spill: Option<u64>,
    pub fill: Option<u64>,
}

/// A ring of fixed size, so that a library that logs on every call costs no allocation.
struct Log {
    lines: [([u8; LINE_BYTES], usize); KEPT_LINES],
    count: usize,
    traffic: Traffic,
}

static LOG: Mutex<Log> = Mutex::new(Log {
    lines: [([0; LINE_BYTES], 0); KEPT_LINES],
    count: 0,
    traffic: Traffic {
        read: None,
        write: None,
        spill: None,
        fill: None,
    },
});

pub fn clear() {
    let mut log = lock(&LOG);
    log.count = 0;
    log.traffic = Traffic::default();
}

pub fn last_lines() -> Vec<String> {
    let log = lock(&LOG);
    let line = |n: usize| {
        let (bytes, len) = &log.lines[n % KEPT_LINES];
        String::from_utf8_lossy(&bytes[..*len]).replace(char::is_control, " ")
    };
    let mut lines: Vec<_> = (log.count.saturating_sub(KEPT_LINES)..log.count)
        .map(line)
        .collect();
    lines.dedup();
    lines
}

#[cfg(feature = "export")]
pub fn traffic() -> Traffic {
    lock(&LOG).traffic
}

/// Takes in some lines. Those that are `notable` are kept for an error message.
pub fn record(text: &[u8], notable: bool) {
    let mut log = lock(&LOG);
    for line in text
        .split(|byte| b"\r\n".contains(byte))
        .map(<[u8]>::trim_ascii)
    {
        if line.is_empty() {
            continue;
        }
        if diagnostics::is_verbose() {
            // A closed stderr is no reason to fail.
            let _ = writeln!(std::io::stderr(), "QNN: {}", String::from_utf8_lossy(line));
        }
        log.traffic.scan(line);
        if notable && !is_noise(line) {
            let len = line.len().min(LINE_BYTES);
            let slot = log.count % KEPT_LINES;
            log.lines[slot].0[..len].copy_from_slice(&line[..len]);
            log.lines[slot].1 = len;
            log.count += 1;
        }
    }
}

/// Lines that also appear when all is well, and would mislead beside an error.
fn is_noise(line: &[u8]) -> bool {
    str::from_utf8(line).is_ok_and(|line| line.contains("unexpected GraphHtpSettings option"))
}

impl Traffic {
    fn scan(&mut self, line: &[u8]) {
        let Some((key, value)) = str::from_utf8(line)
            .ok()
            .and_then(|line| line.split_once('='))
        else {
            return;
        };
        let count = match key.rsplit(' ').next() {
            Some("read_total_bytes") => &mut self.read,
            Some("write_total_bytes") => &mut self.write,
            Some("spill_bytes") => &mut self.spill,
            Some("fill_bytes") => &mut self.fill,
            _ => return,
        };
        *count = value.trim().parse().ok().or(*count);
    }
}

unsafe extern "C" {
    fn vsnprintf(
        buffer: *mut c_char,
        size: usize,
        format: *const c_char,
        arguments: sys::VaList,
    ) -> c_int;
}

/// # Safety
/// `format` and `arguments` must be a valid `printf` format and its arguments.
pub unsafe extern "C" fn callback(
    format: *const c_char,
    level: u32,
    _time: u64,
    arguments: sys::VaList,
) {
    let mut buffer = [0u8; 2048];
    if !format.is_null()
        // SAFETY: the caller vouches for the format, and the size is the buffer's.
        && unsafe { vsnprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, arguments) } > 0
    {
        let text = CStr::from_bytes_until_nul(&buffer).map_or(&buffer[..], CStr::to_bytes);
        record(text, level <= sys::LOG_WARN);
    }
}
