//! Graphs compiled by Qualcomm's library, and run on its emulator.

mod decoder;
mod net;
mod probe;

use net::Case;
use ptero_backend_qnn::export::{Compiler, Options};
use ptero_backend_qnn::{Sdk, Soc};
use ptero_exir::{Data, Graph, Target, Tensor};
use ptero_runtime::{Backend, Hints, Method, Program};

use crate::{emulator, required};

/// Options whose binaries the emulator can load.
fn options(soc: &str) -> Options {
    let mut options = Options::new(Soc::named(soc).unwrap());
    options.share_weights = false;
    options
}

fn compiler(options: Options) -> Compiler {
    Compiler::new(&Sdk::find(Some(&required("QNN_SDK_ROOT"))).unwrap(), options).unwrap()
}

fn lower(graphs: &[Graph], target: &dyn Target) -> Result<Vec<u8>, ptero_exir::Error> {
    let work = tempfile::tempdir().unwrap();
    Ok(ptero_exir::lower(graphs, &[target], work.path())?.to_vec().unwrap())
}

fn bytes(tensor: &Tensor) -> &[u8] {
    match tensor.data() {
        Data::U8(codes) => codes,
        Data::U16(codes) => bytemuck::cast_slice(codes),
        Data::I32(values) => bytemuck::cast_slice(values),
        Data::F32(values) => bytemuck::cast_slice(values),
        Data::Weight(_) => panic!("a weight is no argument"),
    }
}

/// Codes, or for a float tensor its values.
fn numbers(bytes: &[u8], width: u64) -> Vec<f32> {
    match width {
        1 => bytes.iter().map(|&code| code.into()).collect(),
        2 => bytes.as_chunks().0.iter().map(|code| u16::from_le_bytes(*code).into()).collect(),
        _ => bytes.as_chunks().0.iter().map(|value| f32::from_le_bytes(*value)).collect(),
    }
}

impl Case {
    fn run(&self, file: &[u8], backend: &dyn Backend) -> Vec<Vec<f32>> {
        let mut method = Method::load(&Program::from_bytes(file).unwrap(), self.graph.name(), &[backend]).unwrap();
        let mut outputs: Vec<_> = method.meta().outputs.iter().map(|info| vec![0; info.byte_len()]).collect();
        method.execute(self.inputs.iter().map(bytes), outputs.iter_mut().map(|output| &mut output[..]), &Hints::default()).unwrap();
        outputs.iter().zip(self.graph.outputs()).map(|(output, id)| numbers(output, self.graph[*id].ty.element.byte_size())).collect()
    }

    fn on_emulator(&self, options: Options) -> Vec<Vec<f32>> {
        self.run(&lower(std::slice::from_ref(&self.graph), &compiler(options)).unwrap(), &emulator())
    }

    fn exact(&self) -> Vec<Vec<f32>> {
        let outputs = ptero_exir::execute(&self.graph, self.inputs.clone()).unwrap();
        outputs.iter().map(|output| numbers(bytes(output), output.ty().element.byte_size())).collect()
    }
}
