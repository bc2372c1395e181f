//! Tests of the public interface.

mod attention;
mod composites;
mod executor;
mod guides;
mod lowering;
mod passes;
mod random;
mod reference;
mod store;
mod text;
mod verify;

use ptero_exir::{Constant, Error, Graph};

/// Parses graphs. A constant without values fails if it is ever loaded.
fn parse(source: &str) -> Result<Vec<Graph>, Error> {
    ptero_exir::text::parse(source, &mut |_, ty| {
        Ok(Constant::lazy(ty.clone(), || {
            Err(Error::external("loaded"))
        }))
    })
}

fn graph(source: &str) -> Graph {
    parse(source).unwrap().remove(0)
}

/// The same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
