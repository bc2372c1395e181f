//! Sends each of the quantizer's large tensors to disk, so that a network is never in memory.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ptero_exir::{Constant, Tensor, TensorType, store};
use ptero_quantizer::Monitor;

use crate::log::Log;

pub(super) struct Spill<'a> {
    log: &'a Log<'a>,
    folder: &'a Path,
    matches: BTreeMap<String, usize>,
    is_resumed: bool,
}

impl<'a> Spill<'a> {
    pub fn new(log: &'a Log<'a>, folder: &'a Path) -> Self {
        Self {
            log,
            folder,
            matches: BTreeMap::new(),
            is_resumed: false,
        }
    }

    /// The number of places in which each pass applied.
    pub fn into_matches(self) -> BTreeMap<String, usize> {
        self.matches
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.tensor"))
    }
}

impl Monitor for Spill<'_> {
    fn progress(&mut self, done: f64) {
        self.log.progress(done);
    }

    fn matched(&mut self, pattern: &'static str, count: usize) {
        self.matches.insert(pattern.into(), count);
    }

    fn keep(&mut self, name: &str, weight: Tensor) -> Result<Constant, ptero_exir::Error> {
        store::write_tensor(&self.path(name), &weight)
    }

    fn recall(&mut self, name: &str, ty: &TensorType) -> Option<Constant> {
        let found = store::open_tensor(&self.path(name)).ok();
        let found = found.filter(|it| it.ty() == ty && it.load().is_ok())?;
        if !std::mem::replace(&mut self.is_resumed, true) {
            let text = "quantization resumes with the layers that an earlier export finished";
            self.log.note(text);
        }
        Some(found)
    }
}
