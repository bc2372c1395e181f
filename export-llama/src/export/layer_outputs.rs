//! Finds where the emulator leaves the twin, by running a method with each layer's output exposed.

use std::fs;
use std::path::Path;

use ptero_exir::{Data, Graph, Tensor, TensorType};

use super::emulator::{Check, Subject};
use super::recompile;
use super::worker::PROGRAM_FILE;
use crate::decoder::{self, names};
use crate::window::{self, HIDDEN_IN_CODES, Place};
use crate::{Error, LayerDifference, npy};

/// Makes the first call of `check` on both. Writes the outputs to the user's folder, if any.
pub(super) fn compare(
    subject: &Subject,
    method: &Graph,
    check: &Check,
) -> Result<Vec<LayerDifference>, Error> {
    let residuals = names::residuals(subject.model.checkpoint.config.layers.len());
    let mut exposed: Vec<String> = residuals.into_iter().skip(1).collect();
    exposed.push(method[method.outputs()[0]].name.clone());
    let graph = decoder::with_outputs(method, &exposed)?;
    let folder = subject.scratch.folder("layers")?;
    write_inputs(&graph, check, &folder)?;

    let program = folder.join(PROGRAM_FILE);
    let run = |on_npu| {
        recompile::lower(subject, &graph, on_npu)?.write_to_path(&program)?;
        let outputs = subject
            .npu
            .worker
            .call(&folder, graph.name(), exposed.len())?;
        let real = |(&id, bytes): (_, Vec<u8>)| Ok(tensor(&graph[id].ty, &bytes)?.into_real());
        graph
            .outputs()
            .iter()
            .zip(outputs)
            .map(real)
            .collect::<Result<Vec<_>, Error>>()
    };
    let (twin, emulator) = (run(0..0)?, run(0..graph.len())?);
    let mut differences = Vec::new();
    for ((&id, twin), emulator) in graph.outputs().iter().zip(twin).zip(emulator) {
        let name = graph[id].name.clone();
        if let Some(folder) = &subject.target.options.dump_layers {
            for (source, values) in [("twin", &twin), ("emulator", &emulator)] {
                let path = folder.join(format!("{name}.{source}.npy"));
                let bytes = [
                    &npy::header(&graph[id].ty.shape)[..],
                    bytemuck::cast_slice(values),
                ]
                .concat();
                fs::write(&path, bytes).map_err(Error::io("write", &path))?;
            }
        }
        let squares = twin
            .iter()
            .zip(&emulator)
            .map(|(a, b)| ((a - b).powi(2), a * a));
        let (apart, size) = squares.fold((0.0, f64::MIN_POSITIVE), |sums, (apart, size)| {
            (sums.0 + f64::from(apart), sums.1 + f64::from(size))
        });
        differences.push(LayerDifference {
            name,
            error: (apart / size).sqrt().min(f64::MAX),
        });
    }
    Ok(differences)
}

/// The files `input<N>` that the worker reads.
fn write_inputs(graph: &Graph, check: &Check, folder: &Path) -> Result<(), Error> {
    let new = check.cached..check.cached + check.shape.tokens;
    let mut places = Place::of_text(0, 0..check.cached);
    places.resize(check.shape.past, Place::NOWHERE);
    places.extend(Place::of_text(0, new.clone()));

    let saved = fs::read(&check.cache).map_err(Error::io("read", &check.cache))?;
    let (mut saved, mut caches) = (&saved[..], Vec::new());
    for &id in graph.inputs() {
        let (role, ty) = (decoder::input_role(graph, id), &graph[id].ty);
        if role.is_cache() {
            let cell = window::cell_len(role, &ty.shape) * ty.element.byte_size() as usize;
            let mut bytes = vec![0; ty.byte_size() as usize];
            for row in bytes.chunks_exact_mut(check.shape.past * cell) {
                let used = saved
                    .split_off(..check.cached * cell)
                    .expect("the twin's cache");
                row[..used.len()].copy_from_slice(used);
            }
            caches.push(tensor(ty, &bytes)?);
        }
    }
    let inputs = window::inputs(graph, &check.tokens[new], &places, caches, HIDDEN_IN_CODES)?;
    for (index, (&id, mut input)) in graph.inputs().iter().zip(inputs).enumerate() {
        if *input.ty() != graph[id].ty {
            input = Tensor::from_real(graph[id].ty.clone(), input.into_real())?;
        }
        let bytes: &[u8] = match input.data() {
            Data::U8(codes) => codes,
            Data::U16(codes) => bytemuck::cast_slice(codes),
            Data::I32(indices) => bytemuck::cast_slice(indices),
            Data::F32(_) | Data::Weight(_) => unreachable!("a twin takes codes and indices"),
        };
        let path = folder.join(format!("input{index}"));
        fs::write(&path, bytes).map_err(Error::io("write", &path))?;
    }
    Ok(())
}

/// From 8-bit or 16-bit codes.
fn tensor(ty: &TensorType, bytes: &[u8]) -> Result<Tensor, ptero_exir::Error> {
    let words = || bytes.as_chunks().0.iter().map(|&it| u16::from_le_bytes(it));
    match ty.element.byte_size() {
        1 => Tensor::new(ty.clone(), Data::U8(bytes.to_vec())),
        _ => Tensor::new(ty.clone(), Data::U16(words().collect())),
    }
}
