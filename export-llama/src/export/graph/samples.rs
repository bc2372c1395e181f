//! A network's samples, from NumPy's files.

use std::collections::BTreeMap;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use ptero_exir::{Element, Op, Tensor};
use ptero_pipeline::Log;
use ptero_problem::{Problem, problem};
use ptero_pt2::{Imported, Input, Kind};
use ptero_runner_llama::{OwnedTensor, npy};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::error::Error;

/// Of a file, and of all its arrays once they are unpacked.
const MAX_BYTES: u64 = 4 << 30;
const MAX_SAMPLES: usize = 1 << 16;
const RANDOM_SAMPLES: usize = 8;
const SAVE_THEM: &str = "save an array for each input with `numpy.savez`";

/// For each input that has any, the shape of a sample and the values of each.
#[derive(Default)]
pub(super) struct Arrays(BTreeMap<String, (Vec<usize>, Vec<Vec<f32>>)>);

impl Arrays {
    pub fn read(paths: &[PathBuf], inputs: &[Input], log: &Log) -> Result<Self, Error> {
        let mut all = Self::default();
        for path in paths {
            let in_file = |problem: Problem| Error::Mismatch(problem.within(path.display()));
            let arrays = read_file(path).map_err(in_file)?;
            let is_alone = arrays.len() == 1 && inputs.len() == 1;
            for (name, array) in arrays {
                // `numpy.savez` numbers the arrays that it gets without a name.
                let is_meant = |(index, input): &(usize, &Input)| {
                    is_alone
                        || input.name.eq_ignore_ascii_case(&name)
                        || name == format!("arr_{index}")
                };
                match inputs.iter().enumerate().find(is_meant) {
                    Some((_, input)) => all.add(input, &array).map_err(in_file)?,
                    None => log.warn(format!(
                        "the array `{}` of {} is not used, as the model has no such input",
                        name.escape_debug(),
                        path.display()
                    )),
                }
            }
        }
        Ok(all)
    }

    fn add(&mut self, input: &Input, array: &OwnedTensor) -> Result<(), Problem> {
        let name = &input.name;
        let given = &array.info().shape;
        let example = &input.shape;
        let takes_one = example.first() == Some(&1) || input.is_dynamic;
        let (count, shape) = match given.split_first() {
            Some((&count, shape)) if shape.len() == example.len() => (count, shape.to_vec()),
            // The samples lie along the model's own batch axis.
            Some((&count, rest)) if given.len() == example.len() && takes_one => {
                (count, [&[1], rest].concat())
            }
            _ => {
                return Err(problem!(
                    "the array for `{name}` is {given:?}, and the input is {example:?}";
                    "stack the samples along a new first axis, with `numpy.stack`"
                ));
            }
        };
        let (known, samples) = self
            .0
            .entry(name.clone())
            .or_insert((shape.clone(), Vec::new()));
        if *known != shape {
            return Err(problem!(
                "its samples of `{name}` are {shape:?}, and earlier ones {known:?}"
            ));
        } else if given.contains(&0) || samples.len() + count > MAX_SAMPLES {
            return Err(problem!(
                "the array for `{name}` must hold from 1 to {MAX_SAMPLES} samples"
            ));
        }
        let values = npy::reals(array);
        samples.extend(values.chunks(values.len() / count).map(<[f32]>::to_vec));
        Ok(())
    }

    pub fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let shapes = self.0.iter();
        BTreeMap::from_iter(shapes.map(|(name, (shape, _))| (name.clone(), shape.clone())))
    }

    /// The inputs of each call.
    pub fn into_samples(mut self, imported: &Imported) -> Result<Vec<Vec<Tensor>>, Error> {
        let graph = &imported.graph;
        let mut samples: Vec<Vec<Tensor>> = Vec::new();
        for (input, &id) in imported.inputs.iter().zip(graph.inputs()) {
            let name = &input.name;
            let ty = &graph[id].ty;
            let wanted = &ty.shape;
            let misfit = |problem| Err(Error::Mismatch(problem));
            let Some((shape, all)) = self.0.remove(name) else {
                return misfit(
                    problem!("the samples have no array `{name}`"; SAVE_THEM, ", under its name"),
                );
            };
            let count = all.len();
            if shape != *wanted {
                return misfit(problem!(
                    "the samples of `{name}` are {shape:?}, and the shape that was asked for is {wanted:?}";
                    "give samples of that shape"
                ));
            } else if !samples.is_empty() && count != samples.len() {
                let others = samples.len();
                return misfit(problem!(
                    "there are {count} samples of `{name}`, and {others} of the inputs before it";
                    "give as many of each"
                ));
            }
            samples.resize(count, Vec::new());
            for (sample, values) in samples.iter_mut().zip(all) {
                let fits = |value: &&f32| match input.kind {
                    Kind::Boolean => [0.0, 1.0].contains(value),
                    Kind::Integer => value.fract() == 0.0,
                    Kind::Real => value.is_finite(),
                };
                if let Some(value) = values.iter().find(|it| !fits(it)) {
                    return misfit(problem!(
                        "the samples of `{name}` hold {value}, which that input cannot take"
                    ));
                }
                sample.push(imported.input_tensor(sample.len(), values)?);
            }
        }
        Ok(samples)
    }
}

/// The arrays of a `.npz` file with their names, or the one of a `.npy` file.
fn read_file(path: &Path) -> Result<Vec<(String, OwnedTensor)>, Problem> {
    let bytes =
        ptero_files::read(path, MAX_BYTES).map_err(|error| problem!("cannot read it: {error}"))?;
    if bytes.starts_with(npy::MAGIC) {
        return Ok(vec![(
            "arr_0".into(),
            npy::parse(&bytes).map_err(Problem::new)?,
        )]);
    } else if !bytes.starts_with(b"PK") {
        return Err(problem!("it is no .npz file"; SAVE_THEM));
    }
    let damaged = |error: &dyn std::error::Error| problem!("it is damaged ({error})"; SAVE_THEM);
    let mut zip = zip::ZipArchive::new(Cursor::new(bytes)).map_err(|it| damaged(&it))?;
    let mut room = MAX_BYTES;
    let mut arrays = Vec::new();
    for index in 0..zip.len() {
        let entry = zip.by_index(index).map_err(|it| damaged(&it))?;
        let Some(name) = entry.name().strip_suffix(".npy").map(str::to_owned) else {
            return Err(problem!("it is a zip archive of other things than arrays"; SAVE_THEM));
        };
        let size = entry.size();
        let too_large = || problem!("its arrays take more than 4 GiB"; "give fewer samples");
        room = room.checked_sub(size).ok_or_else(too_large)?;
        let bytes = ptero_files::read_from(entry, size).map_err(|it| damaged(&it))?;
        let shown = name.escape_debug().to_string();
        let array = npy::parse(&bytes).map_err(|why| problem!("the array `{shown}`: {why}"))?;
        arrays.push((name, array));
    }
    Ok(arrays)
}

/// Inputs for a check of fp16, which is not calibrated: noise, valid indices, and masks of ones.
pub(super) fn random(imported: &Imported) -> Result<Vec<Vec<Tensor>>, Error> {
    let graph = &imported.graph;
    let gathers = graph.nodes().filter(|(_, node)| node.op == Op::Gather);
    let rows = gathers
        .map(|(_, node)| graph[node.inputs[0]].ty.shape[0])
        .min();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut samples = vec![Vec::new(); RANDOM_SAMPLES];
    for sample in &mut samples {
        for (input, &id) in imported.inputs.iter().zip(graph.inputs()) {
            let ty = &graph[id].ty;
            let draw = |_| match (ty.element, input.kind) {
                (Element::I32, _) => random.random_range(0..rows.unwrap_or(1)) as f32,
                (_, Kind::Real) => random.random(),
                _ => 1.0,
            };
            let values = (0..ty.element_count()).map(draw).collect();
            sample.push(imported.input_tensor(sample.len(), values)?);
        }
    }
    Ok(samples)
}
