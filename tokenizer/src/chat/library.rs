//! The filters, methods and functions that a template may call, each with its price.

use std::fmt::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use minijinja::value::{Rest, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};
use minijinja_contrib::pycompat;

use super::budget::{Budget, ITEM, failure, text_len};
use super::namespace::Namespace;
use super::python;
use super::variables::ExactNumber;

/// minijinja's filters whose output has no useful bound, or that Jinja lacks.
const REMOVED_FILTERS: [&str; 8] = [
    "batch", "chain", "groupby", "lines", "pprint", "slice", "split", "zip",
];
/// The widest field that `format` may pad to.
const FORMAT_WIDTH: usize = 999;

pub(super) fn environment<'a>(budget: &Budget, now: SystemTime) -> Environment<'a> {
    let mut environment = Environment::new();
    for name in REMOVED_FILTERS {
        environment.remove_filter(name);
    }
    environment.remove_global("debug");
    add_filters(&mut environment, budget);
    add_functions(&mut environment, budget, now);

    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_test("number", |value: &Value| {
        value.is_number() || value.downcast_object_ref::<ExactNumber>().is_some()
    });
    environment.add_test("sequence", |value: &Value| {
        matches!(
            value.kind(),
            ValueKind::Seq
                | ValueKind::Iterable
                | ValueKind::Map
                | ValueKind::String
                | ValueKind::Undefined
        )
    });
    let budget = budget.clone();
    environment.set_unknown_method_callback(move |state, receiver, name, rest| {
        let arguments = [std::slice::from_ref(receiver), rest].concat();
        pay_for_call(&budget, name, &arguments)?;
        budget.settle(match (receiver.as_str(), name, rest) {
            (Some(_), "strip" | "lstrip" | "rstrip", _) => {
                python::strip(&budget, &arguments, name != "rstrip", name != "lstrip")?
            }
            (Some(text), "count", [part]) if part.as_str() == Some("") => {
                (text.chars().count() + 1).into()
            }
            // pycompat gives offsets in bytes.
            (Some(text), "find" | "rfind", _) => {
                let offset = pycompat::unknown_method_callback(state, receiver, name, rest)?;
                offset
                    .as_usize()
                    .map_or(offset, |offset| text[..offset].chars().count().into())
            }
            _ => pycompat::unknown_method_callback(state, receiver, name, rest)?,
        })
    });
    environment
}

fn add_filters(environment: &mut Environment, budget: &Budget) {
    macro_rules! builtin {
        ($($name:ident)*) => { [$((stringify!($name), Value::from_function(filters::$name))),*] };
    }
    let own = |filter: fn(&Budget, &[Value]) -> Result<Value, Error>| {
        let budget = budget.clone();
        Value::from_function(move |arguments: Rest<Value>| filter(&budget, &arguments))
    };
    let length = own(|_, arguments| match from_args::<(&Value,)>(arguments)? {
        (value,) if value.is_undefined() => Ok(0.into()),
        (value,) => filters::length(value).map(Value::from),
    });
    let builtin = builtin!(
        attr capitalize dictsort escape first float format indent int items join last list lower map
        max min reject rejectattr replace reverse safe select selectattr sort sum title unique upper
    );
    let others = [
        ("e", Value::from_function(filters::escape)),
        ("count", length.clone()),
        ("length", length),
        (
            "string",
            own(|budget, arguments| python::show(budget, &arguments[..1])),
        ),
        ("tojson", own(python::tojson)),
        (
            "trim",
            own(|budget, arguments| python::strip(budget, arguments, true, true)),
        ),
    ];
    for (name, filter) in builtin.into_iter().chain(others) {
        let budget = budget.clone();
        environment.add_filter(name, move |state: &State, arguments: Rest<Value>| {
            pay_for_call(&budget, name, &arguments)?;
            budget.settle(filter.call(state, &arguments)?)
        });
    }
}

/// Pays for a filter or method before it runs: for its input, and for whatever it may do beyond a
/// fixed multiple of that. The first argument is the value that it is called on.
fn pay_for_call(budget: &Budget, name: &str, arguments: &[Value]) -> Result<(), Error> {
    let [subject, rest @ ..] = arguments else {
        return Err(ErrorKind::MissingArgument.into());
    };
    let rest_size = budget.read_all(rest)?;
    let items = |value: &Value| value.len().unwrap_or(0);
    match name {
        // These do not look inside the items of a list or map.
        "length" | "first" | "last" | "get" | "attr" => return budget.pay(text_len(subject)),
        "count" if rest.is_empty() => return budget.pay(text_len(subject)),
        _ => budget.read(subject)?,
    };
    let occurrences = |part: Option<&Value>| match part.filter(|part| !part.is_none()) {
        Some(part) => subject.to_string().matches(&part.to_string()).count() + 1,
        None => subject.to_string().matches(char::is_whitespace).count() + 1,
    };
    match name {
        "list" | "sort" | "unique" => budget.pay_each(items(subject), ITEM),
        "split" | "splitlines" => {
            budget.pay_each(occurrences(rest.first().filter(|_| name == "split")), ITEM)
        }
        "replace" => {
            let old = Value::from(rest.first().map(Value::to_string));
            budget.pay_each(occurrences(Some(&old)), rest_size)
        }
        // The filter is `items | join(separator)`, and the method `separator.join(items)`.
        "join" => budget
            .pay_each(items(subject), rest_size)
            .and_then(|()| budget.pay_each(rest.first().map_or(0, items), text_len(subject))),
        "map" | "select" | "reject" | "selectattr" | "rejectattr" => {
            budget.pay_each(items(subject), rest_size + ITEM)
        }
        "indent" => {
            let width = |argument: &Value| {
                argument
                    .as_usize()
                    .or_else(|| argument.get_attr("width").ok()?.as_usize())
            };
            budget.pay_each(
                occurrences(Some(&"\n".into())),
                rest.iter().filter_map(width).max().unwrap_or(4),
            )
        }
        "format" => {
            let pattern = subject.to_string();
            let mut numbers = pattern.split(|character: char| !character.is_ascii_digit());
            let fields = pattern.matches(['%', '{']).count();
            if numbers.any(|digits| digits.len() > FORMAT_WIDTH.ilog10() as usize + 1) {
                return Err(failure(format!(
                    "a number in a format string is over the limit of {FORMAT_WIDTH}"
                )));
            }
            budget.pay_each(fields, rest_size + FORMAT_WIDTH)
        }
        _ => Ok(()),
    }
}

fn add_functions(environment: &mut Environment, budget: &Budget, now: SystemTime) {
    let mut add = |name, function: fn(&Budget, &[Value]) -> Result<Value, Error>| {
        let budget = budget.clone();
        environment.add_function(name, move |arguments: Rest<Value>| {
            function(&budget, &arguments)
        });
    };
    add("namespace", Namespace::create);
    add("raise_exception", |budget, arguments| {
        Err(failure(python::show(budget, arguments)?.to_string()))
    });
    add("range", |budget, arguments| {
        let (first, second, step): (i64, Option<i64>, Option<i64>) = from_args(arguments)?;
        let (start, stop) = second.map_or((0, first), |stop| (first, stop));
        python::range(start, stop, step.unwrap_or(1))?
            .map(|number| budget.pay(ITEM).map(|()| number))
            .collect()
    });
    add("dict", |budget, maps| {
        let mut entries = Vec::new();
        for map in maps {
            budget.hold(map)?;
            for key in map.try_iter()? {
                entries.push((key.clone(), map.get_item(&key)?));
            }
        }
        Ok(entries.into_iter().collect())
    });

    let budget = budget.clone();
    environment.add_function("strftime_now", move |format: &str| {
        budget.pay_each(format.len(), ITEM)?;
        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let time = i64::try_from(seconds)
            .ok()
            .and_then(|seconds| chrono::DateTime::from_timestamp(seconds, 0));
        let mut text = String::new();
        time.and_then(|time| write!(text, "{}", time.format(format)).ok())
            .ok_or_else(|| failure("strftime_now was given an invalid format or time"))?;
        Ok::<_, Error>(text)
    });
}
