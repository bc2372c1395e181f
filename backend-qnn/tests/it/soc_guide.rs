//! What `docs/contributing/soc.md` promises: a line in the table is all that a chip needs.

use ptero_backend_qnn::{Soc, describe};

use crate::emulator;
use crate::layer::Layer;

fn document(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[test]
fn the_docs_show_the_table() {
    let guide = document("contributing/soc.md");
    let line = guide.lines().find(|line| line.starts_with("soc(")).unwrap();
    assert!(include_str!("../../src/soc.rs").contains(line), "{line}");
    let manual = document("qnn.md");
    for soc in Soc::all() {
        let fp16 = if soc.supports_fp16() { "yes" } else { "no" };
        let (arch, vtcm, names) = (soc.arch, soc.vtcm_mb, soc.other_names().join(", "));
        let row = format!("| {soc} | {arch} | {vtcm} | {fp16} | {names} |");
        assert!(manual.contains(&row), "add to docs/qnn.md: {row}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn every_chip_quantizes_compiles_and_runs() {
    // QCS8550 has an id of its own, which the table lacks.
    let described = Soc::named("id66-v73-8mb").unwrap();
    for &soc in Soc::all().iter().chain([&described]) {
        let layer = Layer::compile(soc);
        let delegate = &layer.program.methods()[0].delegates[0];
        let found = describe(&layer.program.data(delegate.blob), &delegate.compile_specs);
        let spec = found.unwrap().spec;
        assert_eq!((spec.soc, spec.shared_buffer), (soc, true));
        layer.check(&mut layer.load(&emulator()));
    }
}
