//! One graph of a loaded context, as a delegate of one method.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use ptero_runtime::{
    BackendError, Buffer, Call, Delegate, DelegateRequest, OperatorLog, Quantization, ScalarType,
};

use super::binding::Binding;
use super::loader::Loader;
use super::recovery::surviving_restart;
use super::residence::{Residence, Resident};
use super::shared_memory::SharedMemory;
use crate::api::{GraphInfo, Memory, Sample, TensorInfo, lock};
use crate::describe::find_spec;
use crate::spec::GRAPH_KEY;
use crate::{Error, Result, SpecLayout};

/// The one graph in a file of ExecuTorch 0.4.
const LEGACY_GRAPH: &str = "executorch";

pub struct GraphDelegate {
    residence: Arc<Residence>,
    /// False if each call loads the graph for itself.
    stays_loaded: bool,
    binding: Binding,
    /// One for each entry of `binding.owned`.
    owned: Vec<Buffer>,
    shared: Option<Arc<SharedMemory>>,
}

impl GraphDelegate {
    pub fn new(
        loader: Loader,
        request: &DelegateRequest<'_>,
        shared: Option<Arc<SharedMemory>>,
    ) -> Result<Self, BackendError> {
        let spec = find_spec(request.compile_specs)?;
        let loaded = loader.load(&request.blob, &spec)?.0;
        let named = request.compile_specs.iter().find(|it| it.key == GRAPH_KEY);
        let name = named.map_or(request.method.into(), |it| {
            String::from_utf8_lossy(&it.value)
        });
        let info = choose_graph(&loaded.graphs, &name, spec.layout)?;
        let misfit = |reason| Error::Binding {
            graph: info.name.clone(),
            reason,
        };
        let binding = Binding::of(info, spec.from_context_binary).map_err(misfit)?;
        if binding.arguments.len() != request.arguments.len() {
            let (taken, given) = (binding.arguments.len(), request.arguments.len());
            return Err(misfit(format!(
                "the graph has {taken} inputs and outputs, and the program passes {given}"
            ))
            .into());
        }
        for (&index, declared) in binding.arguments.iter().zip(request.arguments) {
            let TensorInfo { name, dims, .. } = info.tensor(index);
            if dims.iter().map(|&dim| dim as usize).product::<usize>() != declared.element_count() {
                return Err(misfit(format!(
                    "`{name}` has shape {dims:?}, and the program passes {:?}",
                    declared.shape
                ))
                .into());
            }
        }
        let allocate = |tensors: &Vec<usize>| {
            let len = tensors
                .iter()
                .map(|&index| info.tensor(index).bytes as usize)
                .max()
                .unwrap_or(0);
            shared
                .as_ref()
                .and_then(|shared| shared.allocate(len))
                .map_or_else(|| Buffer::zeroed(len), Ok)
        };
        let owned = binding
            .owned
            .iter()
            .map(allocate)
            .collect::<Result<_, _>>()?;
        let residence = Arc::new(Residence {
            resident: loader.new_slot(),
            loader,
            blob: request.blob.clone(),
            spec,
            info: info.clone(),
            profiling: request.profiling,
        });
        residence.with_graph(|_| Ok(()))?;
        Ok(Self {
            residence,
            stays_loaded: true,
            binding,
            owned,
            shared,
        })
    }

    /// From now on the graph is on the NPU only during a call.
    pub fn unload(&mut self) {
        self.stays_loaded = false;
        self.residence.unload();
    }

    /// Whether the graph keeps no state, and gives nothing but logits of which no row is wanted.
    fn is_unwanted(&self, call: &Call<'_>) -> bool {
        let Binding {
            arguments,
            input_count,
            owned,
        } = &self.binding;
        call.hints
            .wanted_rows
            .as_ref()
            .is_some_and(|rows| rows.is_empty())
            && call.logits_argument == Some(*input_count)
            && arguments.len() == input_count + 1
            && owned.is_empty()
    }

    fn argument(&self, argument: usize) -> Option<&TensorInfo> {
        let index = *self.binding.arguments.get(argument)?;
        Some(self.residence.info.tensor(index))
    }

    /// Calls the graph once.
    ///
    /// # Safety
    /// `arguments` must be one live buffer for each of the binding's, and nothing else may use an
    /// output's.
    unsafe fn run(
        &mut self,
        resident: &mut Resident,
        arguments: impl Iterator<Item = (*mut u8, usize)>,
        log: Option<&mut OperatorLog<'_>>,
    ) -> Result<()> {
        let Resident {
            graph,
            profiler,
            loaded,
        } = resident;
        let binding = &self.binding;
        let owned = binding
            .owned
            .iter()
            .zip(&mut self.owned)
            .flat_map(|(tensors, buffer)| {
                let memory = (buffer.as_mut_ptr(), buffer.len());
                tensors.iter().map(move |index| (index, memory))
            });

        let mut registry = lock(&loaded.registry);
        registry.prune();
        for (&index, (data, len)) in binding.arguments.iter().zip(arguments).chain(owned) {
            let tensor = graph.info().tensor(index);
            if len < tensor.bytes as usize {
                let reason = format!(
                    "`{}` takes {} bytes, and its buffer has {len}",
                    tensor.name, tensor.bytes
                );
                return Err(Error::Binding {
                    graph: graph.info().name.clone(),
                    reason,
                });
            }
            let registration = self
                .shared
                .as_ref()
                .and_then(|shared| registry.get(shared, &graph.context, tensor, data.addr()));
            graph.bind(
                index,
                registration.map_or(Memory::Plain(data), Memory::Shared),
            );
        }
        let start = Instant::now();
        // SAFETY: the binding covers every tensor, and each was just bound to enough memory, which
        // is ours or the caller's. The locked registry keeps the registrations alive.
        unsafe { graph.execute(profiler.as_ref()) }?;
        let elapsed = start.elapsed();
        if let (Some(profiler), Some(log)) = (profiler, log) {
            report(&profiler.operators()?, elapsed, log);
        }
        Ok(())
    }
}

fn choose_graph<'a>(
    graphs: &'a [GraphInfo],
    method: &str,
    layout: SpecLayout,
) -> Result<&'a GraphInfo> {
    let named = |name| graphs.iter().find(|graph| graph.name == name);
    named(method)
        .or_else(|| named(LEGACY_GRAPH).filter(|_| layout == SpecLayout::GraphName))
        .ok_or_else(|| {
            let names: Vec<_> = graphs.iter().map(|graph| &graph.name).collect();
            Error::Binding {
                graph: method.into(),
                reason: format!("the binary has no such graph, only {names:?}"),
            }
        })
}

impl Delegate for GraphDelegate {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        if self.is_unwanted(&call) {
            return Ok(());
        }
        if call.arguments.len() != self.binding.arguments.len() {
            let reason = format!(
                "it takes {} arguments, and gets {}",
                self.binding.arguments.len(),
                call.arguments.len()
            );
            let graph = self.residence.info.name.clone();
            return Err(Error::Binding { graph, reason }.into());
        }
        let (inputs, mut outputs) = call.arguments.split(self.binding.input_count)?;
        let mut log = call.operator_log;
        let residence = self.residence.clone();
        // A call that was cut off has left its inputs alone, but not the buffers that it updates.
        let is_repeatable = self.owned.is_empty();
        let outcome = surviving_restart(&residence, is_repeatable, || {
            let inputs = (inputs.iter()).map(|bytes| (bytes.as_ptr().cast_mut(), bytes.len()));
            let outputs = (outputs.iter_mut()).map(|bytes| (bytes.as_mut_ptr(), bytes.len()));
            // SAFETY: the count was checked, and we borrow every buffer: exclusively, for outputs.
            residence.with_graph(|resident| unsafe {
                self.run(resident, inputs.chain(outputs), log.as_mut())
            })
        });
        if !self.stays_loaded {
            residence.unload();
        }
        Ok(outcome?)
    }

    fn scalar_type(&self, argument: usize) -> Option<ScalarType> {
        let data_type = self.argument(argument)?.data_type;
        // The high byte is the kind: signed, unsigned, float, signed and unsigned fixed point, bool.
        Some(
            match (data_type >> 8, crate::sys::data_type::bytes(data_type)?) {
                (0 | 3, 1) => ScalarType::I8,
                (0 | 3, 2) => ScalarType::I16,
                (0 | 3, 4) => ScalarType::I32,
                (0, 8) => ScalarType::I64,
                (1 | 4, 1) => ScalarType::U8,
                (1 | 4, 2) => ScalarType::U16,
                (1 | 4, 4) => ScalarType::U32,
                (1, 8) => ScalarType::U64,
                (2, 2) => ScalarType::F16,
                (2, 4) => ScalarType::F32,
                (2, 8) => ScalarType::F64,
                (5, 1) => ScalarType::Bool,
                _ => return None,
            },
        )
    }

    fn quantization(&self, argument: usize) -> Option<Quantization> {
        let encoding = self.argument(argument)?.encoding?;
        Some(Quantization {
            scale: encoding.scale,
            zero_point: encoding.offset.checked_neg()?,
        })
    }
}

/// The NPU counts cycles at a clock that it does not report, so an operator measured in cycles gets
/// its share of the call's time.
fn report(operators: &[(String, Sample)], elapsed: Duration, log: &mut OperatorLog<'_>) {
    let cycles = |sample: &Sample| {
        if let Sample::Cycles(cycles) = sample {
            *cycles as f64
        } else {
            0.0
        }
    };
    let total = operators
        .iter()
        .map(|(_, sample)| cycles(sample))
        .sum::<f64>()
        .max(1.0);
    for (name, sample) in operators {
        let duration = match sample {
            Sample::Cycles(_) => elapsed.mul_f64(cycles(sample) / total),
            Sample::Microseconds(microseconds) => Duration::from_micros(*microseconds),
        };
        // Names come as `<operator>:OpId_<number> (<unit>)`.
        log.record(
            name.split_once(":OpId_")
                .map_or(name, |(operator, _)| operator),
            duration,
        );
    }
}
