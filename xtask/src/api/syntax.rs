//! Prints rustdoc's types and signatures without what may change freely: the names of parameters,
//! and the private modules in which types lie.

use serde_json::Value;

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The name and content of one of rustdoc's enums.
pub fn tagged(value: &Value) -> (&str, &Value) {
    match value.as_object().and_then(|it| it.iter().next()) {
        Some((tag, content)) => (tag, content),
        None => (text(value), &Value::Null),
    }
}

/// Holds a crate's JSON.
#[derive(Clone, Copy)]
pub struct Syntax<'a>(pub &'a Value);

impl Syntax<'_> {
    /// An item's name, after its crate's if that is neither this one nor the standard library.
    pub fn name(self, id: &Value) -> String {
        let entry = &self.0["paths"][id.to_string()];
        let path: Vec<_> = list(&entry["path"]).iter().map(text).collect();
        match path[..] {
            [] => text(&self.0["index"][id.to_string()]["name"]).into(),
            [.., name] if entry["crate_id"] == 0 => name.into(),
            ["std" | "core" | "alloc", module, .., name] => match name {
                "Error" | "Result" | "Write" if module != "result" => format!("{module}::{name}"),
                _ => name.into(),
            },
            [krate, .., name] => format!("{}::{name}", krate.trim_end_matches("_core")),
            [krate] => krate.into(),
        }
    }

    pub fn path(self, path: &Value) -> String {
        self.name(&path["id"]) + &self.of(&path["args"])
    }

    pub fn joined(self, values: &Value, separator: &str) -> String {
        let parts: Vec<_> = list(values).iter().map(|it| self.of(it)).collect();
        parts.join(separator)
    }

    pub fn function(self, function: &Value) -> String {
        let (header, signature) = (&function["header"], &function["sig"]);
        let qualifier = |name| match header[format!("is_{name}")] == true {
            true => format!("{name} "),
            false => String::new(),
        };
        let input = |pair: &Value| match text(&pair[0]) {
            "self" => format!("self: {}", self.of(&pair[1])),
            _ => self.of(&pair[1]),
        };
        let inputs: Vec<_> = list(&signature["inputs"]).iter().map(input).collect();
        format!(
            "{}{}fn{}({}){}",
            qualifier("async"),
            qualifier("unsafe"),
            self.generics(&function["generics"]),
            inputs.join(", "),
            after(" -> ", self.of(&signature["output"]))
        )
    }

    pub fn generics(self, generics: &Value) -> String {
        let parameters = (list(&generics["params"]).iter())
            .filter(|it| it["kind"]["type"]["is_synthetic"] != true)
            .map(|it| {
                let (_, kind) = tagged(&it["kind"]);
                let bounds = self.joined(&kind["bounds"], " + ") + &self.of(&kind["type"]);
                text(&it["name"]).to_owned() + &after(": ", bounds)
            });
        let predicates = list(&generics["where_predicates"]).iter();
        angled(parameters.chain(predicates.map(|it| format!("where {}", self.of(it)))))
    }

    /// A type, a bound or a list of arguments.
    pub fn of(self, value: &Value) -> String {
        let (tag, it) = tagged(value);
        let mutable = if it["is_mutable"] == true { "mut " } else { "" };
        match tag {
            _ if it.is_null() => tag.into(),
            "generic" | "primitive" | "lifetime" | "outlives" => text(it).into(),
            "type" => self.of(it),
            "resolved_path" => self.path(it),
            "tuple" => format!("({})", self.joined(it, ", ")),
            "slice" => format!("[{}]", self.of(it)),
            "array" => format!("[{}; {}]", self.of(&it["type"]), text(&it["len"])),
            "raw_pointer" => format!("*{mutable}{}", self.of(&it["type"])),
            "borrowed_ref" => {
                let lifetime = it["lifetime"].as_str().map(|name| format!("{name} "));
                let lifetime = lifetime.unwrap_or_default();
                format!("&{lifetime}{mutable}{}", self.of(&it["type"]))
            }
            "function_pointer" => self.function(it),
            "impl_trait" => format!("impl {}", self.joined(it, " + ")),
            "dyn_trait" => {
                let traits = list(&it["traits"]).iter().map(|it| self.path(&it["trait"]));
                let lifetime = after(" + ", text(&it["lifetime"]).into());
                format!("dyn {}{lifetime}", Vec::from_iter(traits).join(" + "))
            }
            "qualified_path" => format!("{}::{}", self.of(&it["self_type"]), text(&it["name"])),
            "trait_bound" if it["modifier"] == "maybe" => format!("?{}", self.path(&it["trait"])),
            "trait_bound" => self.path(&it["trait"]),
            "bound_predicate" => {
                let bounds = self.joined(&it["bounds"], " + ");
                format!("{}: {bounds}", self.of(&it["type"]))
            }
            "parenthesized" => {
                let output = after(" -> ", self.of(&it["output"]));
                format!("({}){output}", self.joined(&it["inputs"], ", "))
            }
            "angle_bracketed" => {
                let constraints = list(&it["constraints"]).iter().map(|it| {
                    let (_, bound) = tagged(&it["binding"]);
                    let bound = self.of(bound) + &self.joined(bound, " + ");
                    format!("{} = {bound}", text(&it["name"]))
                });
                angled((list(&it["args"]).iter().map(|it| self.of(it))).chain(constraints))
            }
            // Rare forms stand as their JSON, which still shows any change.
            _ => value.to_string(),
        }
    }
}

fn after(prefix: &str, part: String) -> String {
    match part.is_empty() {
        true => part,
        false => format!("{prefix}{part}"),
    }
}

fn angled(parts: impl Iterator<Item = String>) -> String {
    match Vec::from_iter(parts).join(", ") {
        parts if parts.is_empty() => parts,
        parts => format!("<{parts}>"),
    }
}
