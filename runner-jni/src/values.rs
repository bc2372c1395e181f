//! Converts between JSON values and Java's maps, lists, strings, numbers and booleans.

use jni::JNIEnv;
use jni::objects::{JCharArray, JObject, JObjectArray, JValue};
use ptero_runner_llama::ErrorKind;
use serde_json::{Map, Number, Value};

use crate::failure::Failure;

type Result<T, E = jni::errors::Error> = std::result::Result<T, E>;

/// Ends a map that holds itself, long before a thread's stack does.
const MAX_DEPTH: usize = 100;
/// The references that converting one value holds at a time, apart from its members'.
const LOCAL_REFERENCES: i32 = 8;
const RETURNS_OBJECT: &str = "()Ljava/lang/Object;";

pub fn to_java<'local>(env: &mut JNIEnv<'local>, value: &Value) -> Result<JObject<'local>> {
    env.with_local_frame_returning_local(LOCAL_REFERENCES, |env| match value {
        Value::Null => Ok(JObject::null()),
        Value::Bool(flag) => boxed(env, "Boolean", (*flag).into()),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => boxed(env, "Long", whole.into()),
            None => boxed(env, "Double", number.as_f64().unwrap_or(f64::NAN).into()),
        },
        Value::String(text) => Ok(env.new_string(text)?.into()),
        Value::Array(items) => {
            let list = env.new_object("java/util/ArrayList", "()V", &[])?;
            for item in items {
                let item = to_java(env, item)?;
                env.call_method(&list, "add", "(Ljava/lang/Object;)Z", &[(&item).into()])?;
                env.delete_local_ref(item)?;
            }
            Ok(list)
        }
        Value::Object(entries) => {
            let map = env.new_object("java/util/LinkedHashMap", "()V", &[])?;
            for (key, item) in entries {
                let (key, item) = (env.new_string(key)?, to_java(env, item)?);
                let put = "(Ljava/lang/Object;Ljava/lang/Object;)Ljava/lang/Object;";
                env.call_method(&map, "put", put, &[(&key).into(), (&item).into()])?;
                env.delete_local_ref(key)?;
                env.delete_local_ref(item)?;
            }
            Ok(map)
        }
    })
}

fn boxed<'local>(env: &mut JNIEnv<'local>, class: &str, value: JValue) -> Result<JObject<'local>> {
    let class = format!("java/lang/{class}");
    let primitive = value.primitive_type().map(|it| it.to_string());
    let signature = format!("({})L{class};", primitive.unwrap_or_default());
    (env.call_static_method(class, "valueOf", signature, &[value])?).l()
}

pub fn from_java(env: &mut JNIEnv, object: &JObject, depth: usize) -> Result<Value, Failure> {
    let refuse = |problem: String| Err(Failure::new(ErrorKind::Option, problem));
    if object.is_null() {
        return Ok(Value::Null);
    }
    if depth > MAX_DEPTH {
        return refuse(format!("maps and lists may nest {MAX_DEPTH} deep"));
    }
    env.with_local_frame(LOCAL_REFERENCES, |env| {
        if env.is_instance_of(object, "java/lang/String")? {
            Ok(text(env, object)?.into())
        } else if env.is_instance_of(object, "java/lang/Boolean")? {
            Ok(env
                .call_method(object, "booleanValue", "()Z", &[])?
                .z()?
                .into())
        } else if env.is_instance_of(object, "java/lang/Number")? {
            let digits = text(env, object)?;
            (digits.parse::<Number>()).map_or_else(
                |_| refuse(format!("{digits} is not a finite number")),
                |number| Ok(number.into()),
            )
        } else if env.is_instance_of(object, "java/util/Collection")? {
            let mut items = Vec::new();
            for_each(env, object, |env, item| {
                items.push(from_java(env, item, depth + 1)?);
                Ok(())
            })?;
            Ok(items.into())
        } else if env.is_instance_of(object, "java/util/Map")? {
            let entries = (env.call_method(object, "entrySet", "()Ljava/util/Set;", &[])?).l()?;
            let mut map = Map::new();
            for_each(env, &entries, |env, entry| {
                let key = env.call_method(entry, "getKey", RETURNS_OBJECT, &[])?.l()?;
                let item = env
                    .call_method(entry, "getValue", RETURNS_OBJECT, &[])?
                    .l()?;
                map.insert(text(env, &key)?, from_java(env, &item, depth + 1)?);
                Ok(())
            })?;
            Ok(map.into())
        } else {
            let found = text(env, object)?;
            refuse(format!(
                "{found} is no map, list, string, number or boolean"
            ))
        }
    })
}

fn for_each(
    env: &mut JNIEnv,
    collection: &JObject,
    mut visit: impl FnMut(&mut JNIEnv, &JObject) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let array = env.call_method(collection, "toArray", "()[Ljava/lang/Object;", &[])?;
    let array = JObjectArray::from(array.l()?);
    for index in 0..env.get_array_length(&array)? {
        env.with_local_frame(LOCAL_REFERENCES, |env| {
            let item = env.get_object_array_element(&array, index)?;
            visit(env, &item)
        })?;
    }
    Ok(())
}

/// An object's text, by way of UTF-16. Through JNI's own form of UTF-8, half of a surrogate pair
/// would spoil every emoji in the string.
fn text(env: &mut JNIEnv, object: &JObject) -> Result<String> {
    let string = (env.call_method(object, "toString", "()Ljava/lang/String;", &[])?).l()?;
    let array = JCharArray::from(env.call_method(string, "toCharArray", "()[C", &[])?.l()?);
    let mut units = vec![0; env.get_array_length(&array)? as usize];
    env.get_char_array_region(&array, 0, &mut units)?;
    Ok(String::from_utf16_lossy(&units))
}
