//! Lets ExecuTorch's runners call methods that keep only a window of their caches.
//!
//! Those runners give every layer a cache for the whole context, filled from the left. So the
//! methods that they call take such caches, cut the latest entries out of them with portable
//! operators, and run the same compiled graphs on those. ptero's runner calls a copy without these
//! steps, whose caches are rings.

use ptero_backend_qnn::export::graph_spec;
use ptero_runner_llama::{MethodRoles, Role};
use ptero_runtime::schema::{
    Allocation, ExecutionPlan, ProgramBuilder, ScalarType, Storage, Tensor, Value,
};

/// The axis of a mask that has a column for each slot, and then for each token.
const COLUMNS: usize = 3;
const ALIGNMENT: u64 = 64;

/// Makes the method of `roles` take whole caches, if it has a shorter one. Gives the roles of what
/// `program` then holds of it.
pub(crate) fn accept(program: &mut ProgramBuilder, roles: MethodRoles) -> Vec<MethodRoles> {
    let plan = program.method(&roles.name).expect("it was emitted");
    let Some(sizes) = Sizes::of(plan, &roles).filter(|it| it.kept < it.slots) else {
        return vec![roles];
    };
    let mut with_rings = plan.clone();
    let whole = Cutter::new(program, with_rings.clone()).cut_inputs(&roles, sizes);
    program.add_method(whole);

    with_rings.name = MethodRoles::ring_name(&roles.name);
    for delegate in &mut with_rings.delegates {
        let graph = graph_spec(&roles.name);
        if delegate.compile_specs.iter().all(|it| it.key != graph.key) {
            delegate.compile_specs.push(graph);
        }
    }
    let mut ring_roles = roles.clone();
    ring_roles.name.clone_from(&with_rings.name);
    program.add_method(with_rings);

    let mut whole_roles = roles;
    for role in whole_roles
        .inputs
        .iter_mut()
        .chain(&mut whole_roles.outputs)
    {
        if let Role::Keys { window, .. } | Role::Values { window, .. } = role {
            *window = None;
        }
    }
    vec![whole_roles, ring_roles]
}

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    /// The slots of a whole cache.
    slots: usize,
    /// The slots of a ring.
    kept: usize,
    /// The value that holds the positions.
    positions: usize,
}

impl Sizes {
    /// `None` for a method that has no window.
    fn of(plan: &ExecutionPlan, roles: &MethodRoles) -> Option<Self> {
        let input = |is_wanted: fn(&Role) -> bool| {
            let index = roles.inputs.iter().position(is_wanted)?;
            Some(plan.inputs[index])
        };
        let whole = plan.tensor(input(|it| *it == Role::Mask { window: None })?)?;
        let sliding = plan.tensor(input(|it| matches!(it, Role::Mask { window: Some(_) }))?)?;
        let tokens = whole.shape[COLUMNS - 1];
        Some(Self {
            tokens,
            slots: whole.shape[COLUMNS] - tokens,
            kept: sliding.shape[COLUMNS] - tokens,
            positions: input(|it| *it == Role::Positions)?,
        })
    }
}

/// Adds steps to the start of a method. Their results lie in an arena of their own.
struct Cutter<'a> {
    program: &'a mut ProgramBuilder,
    plan: ExecutionPlan,
    arena: usize,
}

impl<'a> Cutter<'a> {
    fn new(program: &'a mut ProgramBuilder, mut plan: ExecutionPlan) -> Self {
        let arena = plan.arena_sizes.len();
        plan.arena_sizes.push(0);
        Self {
            program,
            plan,
            arena,
        }
    }

    fn cut_inputs(mut self, roles: &MethodRoles, sizes: Sizes) -> ExecutionPlan {
        let later = std::mem::take(&mut self.plan.instructions);
        let start = self.first_kept_slot(sizes);
        let columns = self.kept_columns(start, sizes);
        let [first, end, step] = [0, 0, 1].map(|it| self.int(it));
        let kept = self.int(sizes.kept);
        self.call("aten::_local_scalar_dense", "", &[start, first]);
        self.call("executorch_prim::add", "Scalar", &[first, kept, end]);
        for (index, role) in roles.inputs.iter().enumerate() {
            let (axis, size) = match role {
                Role::Mask { window: Some(_) } => (COLUMNS, sizes.slots + sizes.tokens),
                Role::Keys {
                    window: Some(_), ..
                } => (3, sizes.slots),
                Role::Values {
                    window: Some(_), ..
                } => (2, sizes.slots),
                _ => continue,
            };
            let [whole, part] = self.widen_input(index, axis, size);
            let axis = self.int(axis);
            if role.is_cache() {
                let args = [whole, axis, first, end, step, part, part];
                self.call("aten::slice_copy", "Tensor_out", &args);
            } else {
                self.call(
                    "aten::index_select",
                    "out",
                    &[whole, axis, columns, part, part],
                );
            }
        }
        self.plan.instructions.extend(later);
        self.plan
    }

    /// The first token's position is the number of cached ones, and picks the slot from a table.
    fn first_kept_slot(&mut self, sizes: Sizes) -> usize {
        let [zero, one] = [0, 1].map(|it| self.int(it));
        let cached = self.temporary(ScalarType::I32, &[1]);
        let args = [sizes.positions, one, zero, cached, cached];
        self.call("aten::select_copy", "int_out", &args);
        let starts = self.constant((0..=sizes.slots).map(|it| it.saturating_sub(sizes.kept)));
        let start = self.temporary(ScalarType::I64, &[1]);
        self.call(
            "aten::index_select",
            "out",
            &[starts, zero, cached, start, start],
        );
        start
    }

    /// The mask's columns for the slots from `start` on, and for the call's own tokens.
    fn kept_columns(&mut self, start: usize, sizes: Sizes) -> usize {
        let count = sizes.kept + sizes.tokens;
        let moves = self.constant((0..count).map(|it| usize::from(it < sizes.kept)));
        let unmoved = self.constant((0..sizes.kept).chain(sizes.slots..sizes.slots + sizes.tokens));
        let [shifts, columns] = [(); 2].map(|()| self.temporary(ScalarType::I64, &[count]));
        let one = self.int(1);
        self.call("aten::mul", "out", &[moves, start, shifts, shifts]);
        self.call(
            "aten::add",
            "out",
            &[unmoved, shifts, one, columns, columns],
        );
        columns
    }

    /// Gives the input `index` this `size` on `axis`. Returns the new input, and the value that the
    /// delegates read, which is now the method's own.
    fn widen_input(&mut self, index: usize, axis: usize, size: usize) -> [usize; 2] {
        let part = self.plan.inputs[index];
        let mut tensor = self.plan.tensor(part).expect("an input").clone();
        self.plan.values[part] = self.planned(tensor.clone()).into();
        tensor.shape[axis] = size;
        self.plan.inputs[index] = self.plan.add_value(tensor);
        [self.plan.inputs[index], part]
    }

    fn planned(&mut self, mut tensor: Tensor) -> Tensor {
        let arena = self.arena;
        let offset = self.plan.arena_sizes[arena];
        self.plan.arena_sizes[arena] += tensor.byte_len().next_multiple_of(ALIGNMENT);
        tensor.storage = Storage::Planned(Allocation { arena, offset });
        tensor
    }

    fn temporary(&mut self, scalar: ScalarType, shape: &[usize]) -> usize {
        let tensor = self.planned(Tensor::new(scalar, shape, Storage::Unplanned));
        self.plan.add_value(tensor)
    }

    fn constant(&mut self, values: impl Iterator<Item = usize>) -> usize {
        let bytes = Vec::from_iter(values.flat_map(|it| (it as i64).to_le_bytes()));
        let shape = [bytes.len() / size_of::<i64>()];
        let storage = Storage::Constant(self.program.add_data(bytes));
        self.plan
            .add_value(Tensor::new(ScalarType::I64, shape, storage))
    }

    fn int(&mut self, value: usize) -> usize {
        self.plan.add_value(Value::Int(value as i64))
    }

    fn call(&mut self, name: &str, overload: &str, args: &[usize]) {
        self.plan.add_kernel_call(name, overload, args.to_vec());
    }
}
