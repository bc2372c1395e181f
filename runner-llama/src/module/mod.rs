//! Runs the methods of any program on tensors.

pub(crate) mod convert;

use std::collections::hash_map::{Entry, HashMap};
use std::fmt;
use std::path::Path;

use ptero_runtime::{Method, MethodMeta, OwnedTensor, Program, TensorInfo};

use crate::doctor::Finding;
use crate::model::Backends;
use crate::{BackendKind, Error, LoadOptions, inspect};
pub use convert::reals;
pub use convert::tensor_from_bytes;

/// Any `.pte` file, whose methods take and give tensors. Floats go in and come out as floats, even
/// where a method works on integer codes.
///
/// ```no_run
/// use ptero_runner_llama::{Module, OwnedTensor};
///
/// let mut module = Module::open("square.pte")?;
/// let x = OwnedTensor::new([1, 4], &[1.0_f32, 2.0, 3.0, 4.0])?;
/// let outputs = module.call("forward", &[x])?;
/// println!("{:?}", outputs[0].as_slice::<f32>()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A method is loaded by its first call, and keeps its state from one call to the next.
pub struct Module {
    methods: HashMap<String, Method>,
    backends: Backends,
    program: Program,
    options: ptero_runtime::LoadOptions,
    findings: Vec<Finding>,
}

impl Module {
    /// Opens a `.pte` file with the default options.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(path, &LoadOptions::default())
    }

    /// Checks a `.pte` file against this machine, and starts the backend that it was made for.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        let program = inspect::with_data(inspect::open_verified(path)?, path, &options.data)?;
        let mut diagnosis = BackendKind::of(&program).check(&program, options)?;
        options.report_decoder_options(&mut diagnosis, "a call of a method");
        let mut method_options = ptero_runtime::LoadOptions::default();
        method_options.profiler.clone_from(&options.profiler);
        Ok(Self {
            methods: HashMap::new(),
            backends: Backends::start(&program, options)?,
            program,
            options: method_options,
            findings: diagnosis.findings,
        })
    }

    /// What runs the methods.
    pub fn backend(&self) -> BackendKind {
        BackendKind::of(&self.program)
    }

    /// The warnings and notes of the checks before loading.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// The names of the methods that compute something.
    pub fn methods(&self) -> impl Iterator<Item = &str> {
        let computing = self
            .program
            .methods()
            .iter()
            .filter(|plan| !plan.is_metadata());
        computing.map(|plan| plan.name.as_str())
    }

    /// The method that is meant if none is named: `forward`, or else the only one.
    pub fn default_method(&self) -> Result<&str, Error> {
        match self.methods().collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            ref names if names.contains(&"forward") => Ok("forward"),
            _ => Err(self.no_such_method("forward")),
        }
    }

    /// Runs a method.
    ///
    /// An input of another type is converted if no value is lost, other than by rounding. Where
    /// the method takes codes, an input of their type holds codes, and any other real numbers.
    /// Outputs that are codes or 16-bit floats come as `f32`.
    pub fn call(
        &mut self,
        method: &str,
        inputs: &[OwnedTensor],
    ) -> Result<Vec<OwnedTensor>, Error> {
        let meta =
            MethodMeta::new(&self.program, method).map_err(|_| self.no_such_method(method))?;
        if inputs.len() != meta.inputs.len() {
            return Err(wrong_count(&meta, inputs.len()));
        }
        let loaded = match self.methods.entry(method.into()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let backends = self.backends.list();
                entry.insert(Method::load_with(
                    &self.program,
                    method,
                    &backends,
                    &self.options,
                )?)
            }
        };
        let mut converted = Vec::new();
        for (index, (given, declared)) in inputs.iter().zip(&meta.inputs).enumerate() {
            let scalar_type = loaded.input_type(index).unwrap_or(declared.scalar_type);
            let tensor = convert::input(given, scalar_type, loaded.input_quantization(index));
            converted.push(tensor.map_err(|why| {
                Error::Setting(format!("input {index} of method `{method}` {why}"))
            })?);
        }
        let outputs = loaded.run(&converted).map_err(|error| match error {
            ptero_runtime::Error::Binding { .. } => Error::Setting(error.to_string()),
            error => error.into(),
        })?;
        let outputs = outputs.into_iter().enumerate();
        outputs
            .map(|(index, it)| convert::output(it, loaded.output_quantization(index)))
            .collect()
    }

    fn no_such_method(&self, name: &str) -> Error {
        let names: Vec<_> = self.methods().take(32).collect();
        Error::Setting(format!(
            "the program has no method `{name}`; name one of [{}]",
            names.join(", ")
        ))
    }
}

fn wrong_count(meta: &MethodMeta, given: usize) -> Error {
    const MOST_SHOWN: usize = 8;
    let count = meta.inputs.len();
    let shown = meta
        .inputs
        .iter()
        .take(MOST_SHOWN)
        .map(TensorInfo::to_string);
    let shown: Vec<_> = shown
        .chain((count > MOST_SHOWN).then(|| "...".into()))
        .collect();
    Error::Setting(format!(
        "method `{}` takes {count} inputs ({}) and got {given}; give each of them, in that order",
        meta.name,
        shown.join(", ")
    ))
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module")
            .field("program", &self.program)
            .finish_non_exhaustive()
    }
}
