//! The options that travel with a QNN delegate.

use ptero_backend_qnn::{Soc, Spec};

use crate::{accepted, foreign_programs};

/// Whether the input is a spec.
pub fn run(input: &[u8]) -> bool {
    let Some(spec) = accepted(Spec::parse(input)) else {
        return false;
    };
    let copy = Spec::parse(&spec.to_bytes()).expect("what we write, we read");
    assert_eq!((copy.soc, copy.dlbc), (spec.soc, spec.dlbc));
    true
}

/// Our own specs, and those of the foreign programs.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut shared = Spec::new(Soc::all()[0]);
    (shared.weight_sharing, shared.spill_fill_bytes) = (true, 4096);
    let mut seeds = vec![Spec::new(Soc::all()[9]).to_bytes(), shared.to_bytes()];
    for program in foreign_programs() {
        let delegates = program.methods().iter().flat_map(|plan| &plan.delegates);
        let specs = delegates.flat_map(|delegate| &delegate.compile_specs);
        seeds.extend(specs.map(|spec| spec.value.clone()));
    }
    seeds
}
