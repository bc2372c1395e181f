//! The native half of the Kotlin library in `android/`, whose tests are also this crate's.
//!
//! But for the bytes of tensors, one function crosses the boundary. It takes a request as Java's maps, lists and strings, and
//! answers in the same way. Java holds numbers for the native objects and never a pointer, so no
//! order of calls can make it use freed memory.

mod delivery;
mod device;
mod embedder;
mod failure;
mod handles;
mod module;
mod pictures;
mod request;
mod values;
mod warnings;

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use jni::JNIEnv;
use jni::objects::JObject;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::request::Request;

/// Answers with a map that has either `value`, or `error`, `message` and `fix`, and perhaps
/// `warnings`. `listener` is a
/// `Predicate` of tokens, or null. If it throws, the answer stops and the exception goes on.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "system" fn Java_dev_ptero_Native_invoke<'local>(
    mut env: JNIEnv<'local>,
    _this: JObject<'local>,
    request: JObject<'local>,
    listener: JObject<'local>,
) -> JObject<'local> {
    warnings::listen();
    let outcome = catch_unwind(AssertUnwindSafe(|| serve(&mut env, &request, &listener)));
    // With an exception pending, Java must not be called.
    if env.exception_check().unwrap_or(true) {
        return JObject::null();
    }
    let mut reply = match outcome.unwrap_or_else(|panic| Err(Failure::of_panic(&*panic))) {
        Ok(value) => json!({"value": value}),
        Err(failure) => failure.into_json(),
    };
    let warnings = warnings::take();
    if !warnings.is_empty() {
        reply["warnings"] = warnings.into();
    }
    values::to_java(&mut env, &reply).unwrap_or_default()
}

fn serve(env: &mut JNIEnv, request: &JObject, listener: &JObject) -> Result<Value, Failure> {
    let request: Request = serde_json::from_value(values::from_java(env, request, 0)?)?;
    request.serve(&mut |token| {
        if listener.is_null() {
            return ControlFlow::Continue(());
        }
        let token = json!({"id": token.id, "text": token.text, "reasoning": token.reasoning});
        let goes_on = env.with_local_frame(1, |env| {
            let token = values::to_java(env, &token)?;
            (env.call_method(
                listener,
                "test",
                "(Ljava/lang/Object;)Z",
                &[(&token).into()],
            )?)
            .z()
        });
        match goes_on {
            Ok(true) => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        }
    })
}
