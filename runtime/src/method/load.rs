//! Loading a method. Everything that can be refused is refused before any backend starts work.

use std::collections::BTreeSet;

use ptero_program_schema::{ExecutionPlan, Instruction, Program, Storage, Value};

use super::placement::Placement;
use super::{Loaded, Method, first_output_among, tail};
use crate::kernels::Tools;
use crate::memory::Memory;
use crate::meta::find_method;
use crate::shapes::ShapeTable;
use crate::values::{Scalar, Slot};
use crate::{
    Backend, Buffer, DelegateRequest, Error, EventKind, MethodMeta, Profiler, TensorInfo, kernels,
};

/// Choices for [`Method::load_with`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Records the time of loading and of every call. Calls then allocate.
    pub profiler: Option<Profiler>,
    /// The most bytes that a method's tensors may need, constants aside. The default is 8 GiB.
    pub memory_limit: u64,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            profiler: None,
            memory_limit: 8 << 30,
        }
    }
}

impl LoadOptions {
    /// Sets the [`profiler`](Self::profiler).
    #[must_use]
    pub fn with_profiler(self, profiler: Profiler) -> Self {
        Self {
            profiler: Some(profiler),
            ..self
        }
    }

    /// Sets the [`memory_limit`](Self::memory_limit).
    #[must_use]
    pub fn with_memory_limit(self, memory_limit: u64) -> Self {
        Self {
            memory_limit,
            ..self
        }
    }
}

impl Method {
    /// Like [`load`](Self::load), with options.
    pub fn load_with(
        program: &Program,
        name: &str,
        backends: &[&dyn Backend],
        options: &LoadOptions,
    ) -> Result<Self, Error> {
        let timer = options
            .profiler
            .as_ref()
            .map(|profiler| profiler.start(name, None));
        let plan_index = find_method(program, name)?;
        let plan = &program.methods()[plan_index];
        let meta = MethodMeta::of(plan);
        let refuse = |problem| Error::Load {
            method: name.into(),
            problem,
        };
        let failed = |backend: &dyn Backend, cause| Error::Backend {
            method: name.into(),
            backend: backend.id().into(),
            cause,
        };

        let processor = backends.iter().find_map(|backend| backend.processor());
        let backends = choose_backends(plan, backends)?;
        let lacking = (plan.delegates.iter().zip(&backends))
            .flat_map(|(it, backend)| backend.missing_operators(&program.data(it.blob)));
        let missing = BTreeSet::from_iter(lacking.chain(meta.unknown_operators.iter().cloned()));
        if !missing.is_empty() {
            return Err(Error::UnknownOperators {
                method: meta.name,
                operators: missing.into_iter().collect(),
            });
        }
        let kernels: Vec<_> = plan.operators.iter().filter_map(kernels::find).collect();
        let calls = first_calls(plan).map_err(refuse)?;
        let placement = Placement::new(program, plan)?;
        check_memory(&meta, &placement, options.memory_limit).map_err(refuse)?;

        let mut delegates = Vec::new();
        for (index, (delegate, args)) in plan.delegates.iter().zip(&calls).enumerate() {
            let arguments: Vec<_> = args
                .iter()
                .map(|&arg| TensorInfo::of(&plan.values[arg]))
                .collect();
            let request = DelegateRequest {
                program,
                method: name,
                index,
                blob: program.data(delegate.blob),
                blob_id: delegate.blob,
                compile_specs: &delegate.compile_specs,
                arguments: &arguments,
                logits_argument: first_output_among(plan, args),
                profiling: options.profiler.is_some(),
            };
            let backend = backends[index];
            delegates.push(
                backend
                    .init(&request)
                    .map_err(|cause| failed(backend, cause))?,
            );
        }
        let allocate = |&len: &usize| match backends.first() {
            Some(&backend) if len > 0 => match backend.allocate(len) {
                Ok(buffer) if buffer.len() >= len => Ok(buffer),
                Ok(buffer) => Err(failed(
                    backend,
                    format!("it allocated {} bytes of {len}", buffer.len()).into(),
                )),
                Err(cause) => Err(failed(backend, cause)),
            },
            _ => Buffer::zeroed(len),
        };
        let arenas = placement
            .arena_lens
            .iter()
            .map(allocate)
            .collect::<Result<_, _>>()?;

        let caller_buffers = plan.inputs.len() + plan.outputs.len();
        let max_arguments = calls.iter().map(|args| args.len()).max().unwrap_or(0);
        let slots: Vec<_> = (plan.values.iter().enumerate())
            .map(|(index, value)| Scalar::of(value).map_or(Slot::Declared(index), Slot::Scalar))
            .collect();
        let mut method = Self {
            delegates,
            memory: Memory::new(caller_buffers, arenas, placement.constants, max_arguments),
            loaded: Loaded {
                program: program.clone(),
                plan_index,
                meta,
                tools: Tools::new(processor, &kernels),
                kernels,
                places: placement.places,
                initial_slots: slots.clone(),
                delegates_only: delegates_only(plan),
                tail_start: tail::start(plan),
                profiler: options.profiler.clone(),
            },
            slots,
            shapes: ShapeTable::new(&plan.values),
            bound: vec![None; caller_buffers],
        };
        method.write_initial_state();
        if let Some(timer) = timer {
            timer.stop(EventKind::Load, name);
        }
        Ok(method)
    }

    pub(super) fn write_initial_state(&mut self) {
        for tensor in self
            .loaded
            .plan()
            .values
            .iter()
            .filter_map(Value::as_tensor)
        {
            if let Storage::Mutable {
                allocation,
                initial,
            } = tensor.storage
            {
                let initial = self.loaded.program.data(initial);
                let arena = &mut self.memory.arenas[allocation.arena];
                arena[allocation.offset as usize..][..initial.len()].copy_from_slice(&initial);
                initial.release_pages();
            }
        }
    }
}

/// The backend of each delegate.
fn choose_backends<'a>(
    plan: &ExecutionPlan,
    backends: &[&'a dyn Backend],
) -> Result<Vec<&'a dyn Backend>, Error> {
    let choose = |id: &String| {
        let found = backends.iter().copied().find(|backend| backend.id() == id);
        found.ok_or_else(|| Error::MissingBackend {
            method: plan.name.clone(),
            backend: id.clone(),
        })
    };
    plan.delegates
        .iter()
        .map(|delegate| choose(&delegate.id))
        .collect()
}

/// The arguments of the first call of each delegate.
fn first_calls(plan: &ExecutionPlan) -> Result<Vec<&[usize]>, String> {
    let mut calls: Vec<Option<&[usize]>> = vec![None; plan.delegates.len()];
    for instruction in &plan.instructions {
        let Instruction::DelegateCall { delegate, args } = instruction else {
            continue;
        };
        // ExecuTorch 0.5 passes the sizes of dynamic dimensions along, and no delegate reads them.
        let is_usable = |&arg: &usize| matches!(plan.values[arg], Value::Tensor(_) | Value::Int(_));
        if let Some(position) = args.iter().position(|arg| !is_usable(arg)) {
            return Err(format!(
                "argument {position} of delegate {delegate} is not a tensor; download or export the file again"
            ));
        }
        if calls[*delegate].get_or_insert(args).len() != args.len() {
            return Err(format!(
                "delegate {delegate} is called with different numbers of arguments; download or export the file again"
            ));
        }
    }
    Ok(calls.into_iter().map(Option::unwrap_or_default).collect())
}

fn check_memory(meta: &MethodMeta, placement: &Placement, limit: u64) -> Result<(), String> {
    let buffers = meta
        .inputs
        .iter()
        .chain(&meta.outputs)
        .map(TensorInfo::byte_len);
    let needed = (buffers.chain(placement.arena_lens.iter().copied()))
        .fold(0_u64, |sum, len| sum.saturating_add(len as u64));
    if needed > limit {
        return Err(format!(
            "its tensors need {needed} bytes, over the limit of {limit}; if the file is not damaged, \
             export it with a shorter context, or raise `LoadOptions::memory_limit`"
        ));
    }
    Ok(())
}

/// For each value, whether delegates use it and nothing else does.
fn delegates_only(plan: &ExecutionPlan) -> Vec<bool> {
    let mut only = vec![false; plan.values.len()];
    for instruction in &plan.instructions {
        if let Instruction::DelegateCall { args, .. } = instruction {
            args.iter().for_each(|&arg| only[arg] = true);
        }
    }
    let mut exclude = |&value: &usize| only[value] = false;
    for instruction in &plan.instructions {
        match instruction {
            Instruction::KernelCall { args, .. } => args.iter().for_each(&mut exclude),
            Instruction::Move { from, to } => [from, to].into_iter().for_each(&mut exclude),
            Instruction::JumpFalse { condition, .. } => exclude(condition),
            _ => {}
        }
    }
    for value in &plan.values {
        match value {
            Value::TensorList(items) => items.iter().for_each(&mut exclude),
            Value::OptionalTensorList(items) => items.iter().flatten().for_each(&mut exclude),
            _ => {}
        }
    }
    only
}
