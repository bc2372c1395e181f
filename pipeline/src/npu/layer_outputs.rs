//! Finds where the emulator leaves the twin, by running a method with each block's output exposed.

use super::{Subject, recompile};
use crate::error::Error;
use crate::kind::Case;
use crate::network::Network;
use crate::npy;
use crate::report::LayerDifference;
use crate::worker::{Emulator, PROGRAM_FILE};

/// Makes the first call of `case` on both. Writes the outputs to the user's folder, if any.
pub(super) fn compare(
    subject: Subject,
    method: &Network,
    case: &Case,
) -> Result<Vec<LayerDifference>, Error> {
    let results = Vec::from_iter(method.results().map(|id| method.graph()[id].name.clone()));
    let body = method.blocks().iter().filter(|block| block.kind.is_body());
    let mut names = Vec::from_iter(body.map(|block| block.end.clone()));
    names.retain(|name| !results.contains(name));
    names.extend(results);
    let exposed = method.exposing(&names)?;
    let graph = exposed.graph();

    let folder = subject.context.folder("layers")?;
    let inputs = [case.calls.first_inputs(&exposed)?];
    let emulator = Emulator {
        worker: &subject.npu.worker,
        folder: &folder,
        graph,
        name: graph.name(),
    };
    let run = |on_npu| {
        let lowered = recompile::lower(subject, &exposed, on_npu)?;
        lowered.write_alone(&folder.join(PROGRAM_FILE), |_, _| {})?;
        Ok::<_, Error>(emulator.call(&inputs)?.remove(0))
    };
    let on_twin = run(0..0)?;
    let on_emulator = run(0..graph.len())?;
    let mut differences = Vec::new();
    for ((name, twin), emulator) in names.into_iter().zip(on_twin).zip(on_emulator) {
        if let Some(folder) = &subject.context.options.dump_layers {
            let stem = subject.context.file_prefix.to_owned() + &name;
            npy::write(&folder.join(format!("{stem}.twin.npy")), &twin)?;
            npy::write(&folder.join(format!("{stem}.emulator.npy")), &emulator)?;
        }
        let error = relative_distance(&twin.into_real(), &emulator.into_real());
        differences.push(LayerDifference { name, error });
    }
    Ok(differences)
}

fn relative_distance(reference: &[f32], other: &[f32]) -> f64 {
    let pairs = reference.iter().zip(other);
    let apart: f64 = pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = reference.iter().map(|&it| f64::from(it).powi(2)).sum();
    (apart / size.max(f64::MIN_POSITIVE)).sqrt().min(f64::MAX)
}
