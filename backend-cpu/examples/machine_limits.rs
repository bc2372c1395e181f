//! Prints what bounds the twin on this machine, as JSON: memory bandwidth, and the peak rate of
//! products of a 16-bit code and a weight. `PTERO_ISA` picks the instruction set.
//!
//! Usage: `machine_limits THREADS BYTES`, where the bytes are those of the model.

#[cfg(target_arch = "x86_64")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let numbers = std::env::args().skip(1).map(|it| it.parse());
    let [threads, bytes] = numbers.collect::<Result<Vec<usize>, _>>()?[..] else {
        return Err("usage: machine_limits THREADS BYTES".into());
    };
    let isa = ptero_backend_cpu::CpuBackend::new(Default::default())?.isa();
    let (bandwidth, peak) = (simd::bandwidth(threads, bytes), simd::peak(threads, isa));
    let (bandwidth, peak) = bandwidth.zip(peak).ok_or("this needs AVX2")?;
    println!(r#"{{"bytes_per_s": {bandwidth}, "products_per_s": {peak}}}"#);
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() {
    eprintln!("only x86-64 is measured");
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod simd {
    use std::arch::x86_64::*;
    use std::hint::black_box;
    use std::time::Instant;

    use ptero_backend_cpu::Isa;

    const REPEATS: usize = 50;
    const STEPS: usize = 1 << 26;
    const SUMS: usize = 12;

    /// The best rate of a few runs, in each of which every thread does `work` units.
    fn best_rate(threads: usize, work: usize, run: impl Fn(usize) + Sync) -> f64 {
        let once = |_| {
            let start = Instant::now();
            std::thread::scope(|scope| {
                for thread in 0..threads {
                    let run = &run;
                    scope.spawn(move || run(thread));
                }
            });
            (threads * work) as f64 / start.elapsed().as_secs_f64()
        };
        (0..5).map(once).fold(0.0, f64::max)
    }

    pub fn bandwidth(threads: usize, bytes: usize) -> Option<f64> {
        is_x86_feature_detected!("avx2").then_some(())?;
        let share = bytes / threads / 64;
        let lines = vec![[1_u64; 8]; threads * share];
        let read = |thread: usize| {
            for _ in 0..REPEATS {
                // SAFETY: AVX2 was detected.
                black_box(unsafe { sum(black_box(&lines[thread * share..][..share])) });
            }
        };
        Some(best_rate(threads, REPEATS * share * 64, read))
    }

    #[target_feature(enable = "avx2")]
    fn sum(lines: &[[u64; 8]]) -> [__m256i; 2] {
        let mut sums = [_mm256_setzero_si256(); 2];
        for line in lines {
            _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().wrapping_add(1024).cast());
            let halves: [__m256i; 2] = bytemuck::cast(*line);
            sums = [0, 1].map(|half| _mm256_add_epi64(sums[half], halves[half]));
        }
        sums
    }

    /// A loop of the one instruction, or pair of them, that `isa` multiplies with.
    macro_rules! products {
        ($name:ident, $features:literal, $vector:ty, $step:expr) => {
            #[target_feature(enable = $features)]
            fn $name() {
                let mut sums: [$vector; SUMS] = black_box(bytemuck::Zeroable::zeroed());
                let other = black_box(sums[0]);
                for _ in 0..STEPS {
                    for sum in &mut sums {
                        *sum = $step(*sum, other);
                    }
                }
                black_box(sums);
            }
        };
    }
    products!(avx2, "avx2", __m256i, |sum, other| _mm256_add_epi32(
        sum,
        _mm256_madd_epi16(sum, other)
    ));
    products!(avx_vnni, "avxvnni", __m256i, |sum, other| {
        _mm256_dpbusd_avx_epi32(sum, other, other)
    });
    products!(avx512, "avx512vnni", __m512i, |sum, other| {
        _mm512_dpbusd_epi32(sum, other, other)
    });

    pub fn peak(threads: usize, isa: Isa) -> Option<f64> {
        let (products, run): (usize, unsafe fn()) = match isa {
            Isa::Avx2 => (16, avx2),
            Isa::AvxVnni => (16, avx_vnni),
            Isa::Avx512Vnni => (32, avx512),
            _ => return None,
        };
        // SAFETY: the backend takes only an instruction set that this CPU has.
        Some(best_rate(threads, STEPS * SUMS * products, |_| unsafe {
            run()
        }))
    }
}
