//! The instruction sets that have kernels, and the choice between them at run time.

use std::fmt;

/// An instruction set with its own kernels. All of them give the same results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Isa {
    /// Portable code, the reference for the others.
    Scalar,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// x86-64 with AVX-512 F, BW, DQ, VL and VNNI.
    Avx512Vnni,
    /// Any 64-bit Arm CPU.
    Neon,
    /// Arm with the dot product extension.
    NeonDot,
    /// Arm with the dot product and 8-bit matrix extensions.
    NeonI8mm,
    /// x86-64 with AVX2 and AVX-VNNI.
    AvxVnni,
}

impl Isa {
    const SLOWEST_FIRST: [Isa; 7] = [
        Isa::Scalar,
        Isa::Avx2,
        Isa::AvxVnni,
        Isa::Avx512Vnni,
        Isa::Neon,
        Isa::NeonDot,
        Isa::NeonI8mm,
    ];

    /// The sets that this CPU has, slowest first.
    pub fn available() -> impl Iterator<Item = Isa> {
        Self::SLOWEST_FIRST
            .into_iter()
            .filter(|isa| isa.is_available())
    }

    /// The fastest set that this CPU has.
    pub fn best() -> Isa {
        Self::available().last().unwrap_or(Isa::Scalar)
    }

    /// The set that the variable `PTERO_ISA` names, or else the best.
    pub(crate) fn from_env() -> Result<Isa, crate::Error> {
        let Some(name) = std::env::var_os("PTERO_ISA").filter(|name| !name.is_empty()) else {
            return Ok(Self::best());
        };
        let found = Self::available().find(|isa| *name == *isa.to_string());
        let name = name.display().to_string();
        found.ok_or(crate::Error::UnknownIsa { name })
    }

    fn is_available(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        use std::arch::is_aarch64_feature_detected as has;
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Isa::Scalar => true,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => has!("avx2") && has!("fma"),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => Isa::Avx2.is_available() && has!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Vnni => {
                Isa::Avx2.is_available()
                    && has!("avx512f")
                    && has!("avx512bw")
                    && has!("avx512dq")
                    && has!("avx512vl")
                    && has!("avx512vnni")
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => has!("neon"),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonDot => has!("dotprod"),
            #[cfg(target_arch = "aarch64")]
            Isa::NeonI8mm => has!("dotprod") && has!("i8mm"),
            _ => false,
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Isa::Scalar => "scalar",
            Isa::Avx2 => "avx2",
            Isa::AvxVnni => "avx-vnni",
            Isa::Avx512Vnni => "avx512-vnni",
            Isa::Neon => "neon",
            Isa::NeonDot => "neon-dot",
            Isa::NeonI8mm => "neon-i8mm",
        })
    }
}

/// Proof that this CPU has an instruction set: what makes calling its kernels safe.
#[derive(Clone, Copy, Debug)]
pub struct Cpu(Isa);

impl Cpu {
    /// `None` if this CPU lacks the set.
    pub fn new(isa: Isa) -> Option<Cpu> {
        isa.is_available().then_some(Cpu(isa))
    }

    /// The instruction set.
    #[inline]
    pub fn isa(self) -> Isa {
        self.0
    }
}

/// Compiles a plain loop once for each vector width, and adds a leading [`Cpu`] argument that
/// picks the copy. Rust neither reorders nor fuses float operations, so the copies agree.
#[macro_export]
macro_rules! vectorized {
    (
        $(#[$meta:meta])*
        $vis:vis fn $name:ident $(<$($ty:ident: $bound:path),+>)?
            ($($arg:ident: $arg_ty:ty),* $(,)?) $(-> $ret:ty)? $body:block
    ) => {
        $(#[$meta])*
        #[inline]
        $vis fn $name $(<$($ty: $bound),+>)? (cpu: impl Into<$crate::Cpu>, $($arg: $arg_ty),*) $(-> $ret)? {
            #[inline(always)]
            fn body $(<$($ty: $bound),+>)? ($($arg: $arg_ty),*) $(-> $ret)? $body

            #[inline(never)]
            fn baseline $(<$($ty: $bound),+>)? ($($arg: $arg_ty),*) $(-> $ret)? {
                body($($arg),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2 $(<$($ty: $bound),+>)? ($($arg: $arg_ty),*) $(-> $ret)? {
                body($($arg),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
            fn avx512 $(<$($ty: $bound),+>)? ($($arg: $arg_ty),*) $(-> $ret)? {
                body($($arg),*)
            }

            match cpu.into().isa() {
                #[cfg(target_arch = "x86_64")]
                // SAFETY: a `Cpu` names only an instruction set that was detected.
                $crate::Isa::Avx2 | $crate::Isa::AvxVnni => unsafe { avx2($($arg),*) },
                #[cfg(target_arch = "x86_64")]
                // SAFETY: as above.
                $crate::Isa::Avx512Vnni => unsafe { avx512($($arg),*) },
                _ => baseline($($arg),*),
            }
        }
    };
}
