//! Each composite on the twin against the emulator. `docs/qnn.md` lists the same tolerances.

use ptero_exir::{Composite, execute};
use ptero_tests::graphs::Codes::{F32, U8, U16};
use ptero_tests::graphs::{Case, Codes, Net};

use super::{CHIPS, Gap, compiler, on_twin, options, run_on};

/// Inputs in an encoding up to `bounds[0]`, and outputs in one up to `bounds[1]`.
fn case(composite: Composite, codes: Codes, deviation: f32, bounds: [f32; 2]) -> Case {
    let mut net = Net::new("forward");
    let x = net.input(&[1, 8, 256], deviation, codes.within(bounds[0]));
    let y = net.composite(composite, x, codes.within(bounds[1]));
    net.finish(&[y])
}

/// The emulator is within `tolerance` output codes of the twin.
#[track_caller]
fn agree(case: Case, tolerance: f32) {
    let twin = on_twin(&case);
    for soc in CHIPS {
        let gap = Gap::between(&run_on(&compiler(options(soc)), &case)[0], &twin[0]);
        assert!(gap.largest <= tolerance, "{soc}: {gap:?}\n{}", case.graph);
    }
}

#[track_caller]
fn agrees_in_fp16(composite: Composite, deviation: f32) {
    let case = case(composite, F32, deviation, [1.0; 2]);
    let exact = execute(&case.graph, case.inputs.clone()).unwrap();
    let npu = run_on(&compiler(options(CHIPS[0])), &case);
    let gap = Gap::between(&npu[0], &exact[0].to_real());
    assert!(gap.largest < 0.004 * deviation, "{gap:?}");
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn gelu() {
    for gelu in [Composite::Gelu, Composite::GeluTanh] {
        agree(case(gelu, U16, 2.0, [8.0; 2]), 6.0);
        agree(case(gelu, U16, 2.0, [30.0; 2]), 6.0);
        agree(case(gelu, U16, 2.0, [300.0; 2]), 6.0);
        agree(case(gelu, U8, 2.0, [8.0; 2]), 1.0);
        agrees_in_fp16(gelu, 2.0);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn soft_cap() {
    let cap = Composite::SoftCap { cap: 30.0 };
    agree(case(cap, U16, 20.0, [80.0, 30.0]), 4.0);
    agree(case(cap, U16, 20.0, [2000.0, 30.0]), 4.0);
    agree(case(cap, U8, 20.0, [80.0, 30.0]), 1.0);
    agrees_in_fp16(cap, 20.0);
}
