//! Calls of any file's methods. A tensor's elements cross as a byte array, which has a handle while
//! it is on this side.

use std::path::Path;

use jni::JNIEnv;
use jni::objects::{JByteArray, JObject};
use jni::sys::jlong;
use ptero_runner_llama::{LoadOptions, Module, Severity, tensor_from_bytes};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::handles::{self, Handle, with};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    dtype: String,
    shape: Vec<usize>,
    bytes: Handle,
}

pub fn load(path: &Path, options: &LoadOptions) -> Result<Value, Failure> {
    let module = Module::load(path, options)?;
    let warnings = module
        .findings()
        .iter()
        .filter(|it| it.severity > Severity::Note);
    let mut description = json!({
        "backend": module.backend(),
        "methods": module.methods().collect::<Vec<_>>(),
        "warnings": warnings.map(ToString::to_string).collect::<Vec<_>>(),
    });
    description["handle"] = handles::insert(module).into();
    Ok(description)
}

pub fn call(module: Handle, method: Option<String>, inputs: &[Tensor]) -> Result<Value, Failure> {
    let inputs = inputs.iter().map(|it| {
        with(it.bytes, |bytes: &mut Vec<u8>| {
            Ok(tensor_from_bytes(&it.dtype, &it.shape, bytes)?)
        })
    });
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let outputs = with(module, |module: &mut Module| {
        let method = method.map_or_else(|| module.default_method().map(Into::into), Ok)?;
        Ok(module.call(&method, &inputs)?)
    })?;
    let outputs = outputs.iter().map(|tensor| {
        json!({
            "dtype": tensor.info().scalar_type.name(),
            "shape": tensor.info().shape,
            "bytes": handles::insert(tensor.bytes().to_vec()),
        })
    });
    Ok(outputs.collect())
}

/// Copies an array, and gives the copy's handle. If that fails, an exception is pending.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "system" fn Java_dev_ptero_Native_storeBytes<'local>(
    env: JNIEnv<'local>,
    _this: JObject<'local>,
    array: JByteArray<'local>,
) -> jlong {
    env.convert_byte_array(array)
        .map_or(0, |bytes| handles::insert(bytes) as jlong)
}

/// Copies the bytes that have this handle into an array. Null if that fails.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "system" fn Java_dev_ptero_Native_loadBytes<'local>(
    env: JNIEnv<'local>,
    _this: JObject<'local>,
    handle: jlong,
) -> JByteArray<'local> {
    let copy = |bytes: &mut Vec<u8>| Ok(env.byte_array_from_slice(bytes)?);
    with(handle as Handle, copy).unwrap_or_default()
}
