//! The instruction set as the twin's kernels see it.

pub use ptero_cpu::Isa;
pub(super) use ptero_cpu::vectorized;

/// A detected instruction set, with the twin's kernels as its methods.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cpu(pub ptero_cpu::Cpu);

impl Cpu {
    pub fn isa(self) -> Isa {
        self.0.isa()
    }

    #[cfg(test)]
    pub fn new(isa: Isa) -> Option<Cpu> {
        ptero_cpu::Cpu::new(isa).map(Cpu)
    }

    /// Every set that this CPU has, the scalar reference first.
    #[cfg(test)]
    pub fn all() -> impl Iterator<Item = Cpu> {
        Isa::available().filter_map(Cpu::new)
    }
}

impl From<Cpu> for ptero_cpu::Cpu {
    #[inline]
    fn from(cpu: Cpu) -> Self {
        cpu.0
    }
}
