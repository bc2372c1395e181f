//! Rows and ranges that are far smaller than usual, on every generation of the NPU.

use std::collections::BTreeMap;

use ptero_backend_qnn::Soc;
use ptero_exir::{Op, WeightFormat};
use ptero_tests::graphs::Codes::{U8, U16};
use ptero_tests::graphs::Net;

use super::{Gap, compiler, on_twin, options, run_on};

/// Three rows in four are half the size of the row before, so all multipliers from the usual ones
/// down to 2^-70 occur. In a second output of a far wider range, all of them are small.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn rows_of_any_size_agree_on_every_generation() {
    let generations: BTreeMap<_, _> = Soc::all().iter().map(|soc| (soc.arch, *soc)).collect();
    for soc in generations.into_values() {
        let per_channel = |bits| WeightFormat::PerChannel { bits };
        let mut forms = [4, 8]
            .map(|bits| [U16, U8].map(|it| (per_channel(bits), it)))
            .concat();
        forms.extend(soc.supports_16x16().then_some((per_channel(16), U16)));
        forms.push((WeightFormat::Lattice(ptero_exir::Lattice::Fours), U16));
        for size in [16, 32].into_iter().filter(|_| soc.supports_lpbq()) {
            forms.push((WeightFormat::Block { size }, U16));
        }
        for (format, codes) in forms {
            let mut net = Net::new("forward");
            let outputs = [4.0, 4e4].map(|bound| {
                let x = net.input(&[1, 8, 256], 1.0, codes.within(4.0));
                let halving = |row| 0.5_f32.powi(row as i32 * 3 / 4);
                let weight = net.weight_with_rows(&[64, 256], format, halving);
                net.op(Op::Linear, &[x, weight], codes.between(-2.0 * bound, bound))
            });
            let case = net.finish(&outputs);
            let emulator = run_on(&compiler(options(soc.name)), &case);
            let gap = Gap::between(&on_twin(&case).concat(), &emulator.concat());
            // Rows of the usual size are this far apart before v73.
            assert!(gap.largest <= 8.0, "{soc} {format} {codes:?}: {gap:?}");
        }
    }
}
