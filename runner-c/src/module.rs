//! Calls the methods of any file on tensors.

use std::ffi::{CString, c_char, c_void};
use std::ptr;
use std::sync::Mutex;

use ptero_runner_llama::{Module, OwnedTensor, Severity, tensor_from_bytes};

use crate::model::{required, try_lock};
use crate::options::{self, PteroLoadOptions, list};
use crate::status::{Failure, PteroStatus, c_string, guard};

/// Any `.pte` file, loaded. Any thread may use it, one call at a time.
#[derive(Debug)]
pub struct PteroModule {
    session: Mutex<Session>,
    backend: CString,
    warnings: CString,
}

#[derive(Debug)]
struct Session {
    module: Module,
    /// The last call's outputs with the names of their types, and what C sees of them.
    outputs: Vec<(OwnedTensor, CString)>,
    views: Vec<PteroTensor>,
}

/// An input or an output, in row-major order.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PteroTensor {
    /// The elements' type: `f32`, `f64`, `f16`, `bf16`, `i8` to `i64`, `u8` to `u64`, or `bool`.
    pub dtype: *const c_char,
    /// The number of dimensions.
    pub rank: usize,
    /// The size of each.
    pub shape: *const usize,
    /// The elements.
    pub data: *const c_void,
    /// Their size in bytes.
    pub bytes: usize,
}

impl PteroTensor {
    /// # Safety
    ///
    /// Each pointer is null or points to as much as the other fields say.
    unsafe fn copy(&self) -> Result<OwnedTensor, Failure> {
        // SAFETY: the caller's promise.
        unsafe {
            let dtype = required(options::text(self.dtype, "dtype")?, "dtype")?;
            let shape = list(self.shape, self.rank, "shape")?;
            let bytes = list(self.data.cast(), self.bytes, "data")?;
            Ok(tensor_from_bytes(dtype, shape, bytes)?)
        }
    }

    fn view((tensor, dtype): &(OwnedTensor, CString)) -> Self {
        Self {
            dtype: dtype.as_ptr(),
            rank: tensor.info().shape.len(),
            shape: tensor.info().shape.as_ptr(),
            data: tensor.bytes().as_ptr().cast(),
            bytes: tensor.bytes().len(),
        }
    }
}

/// Opens any `.pte` file on the backend that it was made for. On failure `*module` is null.
///
/// # Safety
///
/// `path` is a C string, `options` is null or valid, and `module` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_module_load(
    path: *const c_char,
    options: *const PteroLoadOptions,
    module: *mut *mut PteroModule,
) -> PteroStatus {
    guard(|| {
        // SAFETY: the caller's promises.
        let (path, options, result) = unsafe {
            let result = required(module.as_mut(), "module")?;
            *result = ptr::null_mut();
            let options = options::read(options)?;
            if !options.system_prompt.is_null() {
                return Err(Failure::invalid("a module takes no system_prompt"));
            }
            (
                required(options::path(path), "path")?,
                options.convert()?,
                result,
            )
        };
        let module = Module::load(path, &options)?;
        let warnings = module
            .findings()
            .iter()
            .filter(|it| it.severity > Severity::Note);
        let warnings: String = warnings.map(|it| format!("{it}\n")).collect();
        *result = Box::into_raw(Box::new(PteroModule {
            backend: c_string(&module.backend().to_string()),
            warnings: c_string(&warnings),
            session: Mutex::new(Session {
                module,
                outputs: Vec::new(),
                views: Vec::new(),
            }),
        }));
        Ok(())
    })
}

/// Runs a method, or with a null `method`, `forward` or the only one. Floats go in and come out as
/// floats, even where the method works on integer codes.
///
/// `*outputs` gets a list of `*output_count` tensors. They are valid until the module's next call,
/// or until it is freed.
///
/// # Safety
///
/// `module` is from `ptero_module_load`, `method` is null or a C string, `inputs` points to
/// `input_count` valid tensors, and `outputs` and `output_count` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_module_call(
    module: *const PteroModule,
    method: *const c_char,
    inputs: *const PteroTensor,
    input_count: usize,
    outputs: *mut *const PteroTensor,
    output_count: *mut usize,
) -> PteroStatus {
    // SAFETY: the caller's promises.
    guard(|| unsafe {
        let outputs = required(outputs.as_mut(), "outputs")?;
        let output_count = required(output_count.as_mut(), "output_count")?;
        let inputs = list(inputs, input_count, "inputs")?
            .iter()
            .map(|it| it.copy());
        let inputs = inputs.collect::<Result<Vec<_>, _>>();
        *outputs = ptr::null();
        *output_count = 0;
        let session = &required(module.as_ref(), "module")?.session;
        let session = &mut *try_lock(session, "module", "wait for the other call")?;
        let method = match options::text(method, "method")? {
            Some(name) => name.to_owned(),
            None => session.module.default_method()?.to_owned(),
        };
        let results = session
            .module
            .call(&method, &inputs?)?
            .into_iter()
            .map(|tensor| {
                let dtype = c_string(tensor.info().scalar_type.name());
                (tensor, dtype)
            });
        session.outputs = results.collect();
        session.views = session.outputs.iter().map(PteroTensor::view).collect();
        *outputs = session.views.as_ptr();
        *output_count = session.views.len();
        Ok(())
    })
}

/// `cpu`, `qnn` or `qnn-emulator`, valid until the module is freed. Empty for a null module.
///
/// # Safety
///
/// `module` is null or from `ptero_module_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_module_backend(module: *const PteroModule) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe { module.as_ref() }.map_or(c"".as_ptr(), |it| it.backend.as_ptr())
}

/// The warnings of loading, one on each line, valid until the module is freed.
///
/// # Safety
///
/// `module` is null or from `ptero_module_load`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_module_warnings(module: *const PteroModule) -> *const c_char {
    // SAFETY: the caller's promise.
    unsafe { module.as_ref() }.map_or(c"".as_ptr(), |it| it.warnings.as_ptr())
}

/// Releases a module and its outputs. Null is ignored.
///
/// # Safety
///
/// `module` is null or from `ptero_module_load`, and nothing uses it now or later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_module_free(module: *mut PteroModule) {
    guard(|| {
        // SAFETY: the caller's promise.
        drop((!module.is_null()).then(|| unsafe { Box::from_raw(module) }));
        Ok(())
    });
}
