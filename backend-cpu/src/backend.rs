//! The backend as the runtime sees it.

use std::fmt;

use ptero_cpu::{Options, Processor};
use ptero_runtime::{
    Backend, BackendError, Bytes, Call, Delegate, DelegateRequest, Outputs, Quantization,
    ScalarType,
};

use crate::machine::{Machine, Setting};
use crate::net::{Element, blob};
use crate::plan::Plan;
use crate::simd::Cpu;
use crate::{BACKEND_ID, Error, Isa};

/// Runs the delegates that were exported for the CPU.
///
/// All of them, and all clones of the backend, share one set of threads and take turns on it.
#[derive(Clone)]
pub struct CpuBackend {
    processor: Processor,
}

impl CpuBackend {
    /// Starts the threads. They sleep while there is no work.
    pub fn new(options: Options) -> Result<Self, Error> {
        let processor = Processor::new(options)?;
        Ok(Self { processor })
    }

    /// The instruction set in use.
    pub fn isa(&self) -> Isa {
        self.processor.cpu().isa()
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.processor.pool().threads()
    }
}

impl fmt::Debug for CpuBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuBackend({}, {} threads)", self.isa(), self.threads())
    }
}

impl Backend for CpuBackend {
    fn id(&self) -> &str {
        BACKEND_ID
    }

    fn init(&self, request: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        let (net, constants_start) = blob::decode(&request.blob, request.method)?;
        let arguments: Vec<_> = net
            .arguments()
            .map(|node| (node.element, node.bytes()))
            .collect();
        let declared = request.arguments.iter().map(|argument| argument.byte_len());
        if !declared.eq(arguments.iter().map(|&(_, bytes)| bytes)) {
            return Err(
                Error::damaged("the delegate's arguments are not those of its graph").into(),
            );
        }
        if !request.blob.as_ptr().cast::<u32>().is_aligned() {
            return Err(Error::damaged("its CPU blob is not aligned").into());
        }
        let inputs = net.inputs().count();
        let logits = request
            .logits_argument
            .and_then(|argument| argument.checked_sub(inputs));
        Ok(Box::new(CpuDelegate {
            machine: Machine::new(
                Plan::new(&net, logits),
                Cpu(self.processor.cpu()),
                self.threads(),
            )?,
            processor: self.processor.clone(),
            blob: request.blob.clone(),
            constants_start,
            arguments,
            inputs,
        }))
    }
}

struct CpuDelegate {
    machine: Machine,
    processor: Processor,
    blob: Bytes,
    constants_start: usize,
    /// The element and the bytes of each input, then of each output.
    arguments: Vec<(Element, usize)>,
    inputs: usize,
}

impl Delegate for CpuDelegate {
    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let (inputs, mut outputs) = call.arguments.split(self.inputs)?;
        for (index, &(element, bytes)) in self.arguments.iter().enumerate() {
            let alignment = element.size();
            let fits = |buffer: &[u8]| {
                buffer.len() >= bytes
                    && (bytes == 0 || buffer.as_ptr().addr().is_multiple_of(alignment))
            };
            let buffer = inputs
                .get(index)
                .or_else(|| outputs.get(index - self.inputs));
            if !buffer.is_some_and(fits) {
                return Err(Error::Argument {
                    index,
                    bytes,
                    alignment,
                }
                .into());
            }
        }
        let setting = Setting {
            pool: self.processor.pool(),
            constants: &self.blob[self.constants_start..],
            hints: call.hints,
        };
        let input = |index| inputs.get(index).unwrap_or_default();
        Ok(self
            .machine
            .run(&setting, input, &mut outputs, call.operator_log)?)
    }

    fn scalar_type(&self, argument: usize) -> Option<ScalarType> {
        Some(match self.arguments.get(argument)?.0 {
            Element::F32 => ScalarType::F32,
            Element::I32 => ScalarType::I32,
            element if element.size() == 1 => ScalarType::U8,
            _ => ScalarType::U16,
        })
    }

    fn quantization(&self, argument: usize) -> Option<Quantization> {
        match self.arguments.get(argument)?.0 {
            Element::Code(encoding) => Some(Quantization {
                scale: encoding.scale,
                zero_point: encoding.zero.into(),
            }),
            _ => None,
        }
    }
}

impl crate::machine::Outputs for Outputs<'_> {
    fn output(&mut self, index: usize) -> &mut [u8] {
        self.get_mut(index).unwrap_or_default()
    }
}
