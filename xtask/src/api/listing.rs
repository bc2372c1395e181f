//! Lists what a library promises, under the paths by which users reach it.

use std::collections::BTreeSet;

use serde_json::Value;

use super::syntax::{Syntax, list, tagged, text};

/// Joins a trait and an item that its implementers must write.
pub const REQUIRED: &str = " requires ";

/// Traits that stable Rust cannot name.
const UNSTABLE_TRAITS: [&str; 4] = [
    "Freeze",
    "StructuralPartialEq",
    "TrivialClone",
    "UnsafeUnpin",
];

pub fn of(json: &Value) -> BTreeSet<String> {
    let mut listing = Listing {
        json,
        syntax: Syntax(json),
        lines: BTreeSet::new(),
    };
    listing.members("", listing.get(&json["root"]));
    listing.lines
}

struct Listing<'a> {
    json: &'a Value,
    syntax: Syntax<'a>,
    lines: BTreeSet<String>,
}

impl<'a> Listing<'a> {
    /// Null for what is private or in another crate.
    fn get(&self, id: &Value) -> &'a Value {
        &self.json["index"][id.to_string()]
    }

    fn all(&self, ids: &Value) -> Vec<&'a Value> {
        list(ids).iter().map(|id| self.get(id)).collect()
    }

    fn add(&mut self, path: &str, promise: impl AsRef<str>) {
        self.lines.insert(format!("{path}: {}", promise.as_ref()));
    }

    fn members(&mut self, prefix: &str, module: &Value) {
        for member in self.all(&module["inner"]["module"]["items"]) {
            let import = &member["inner"]["use"];
            let (name, target) = match import {
                Value::Null => (text(&member["name"]), member),
                _ => (text(&import["name"]), self.get(&import["id"])),
            };
            let path = format!("{prefix}{name}");
            if target.is_null() {
                self.add(&path, format!("use {}", self.syntax.name(&import["id"])));
            } else if import["is_glob"] == true {
                self.members(prefix, target);
            } else {
                self.item(&path, target);
            }
        }
    }

    fn item(&mut self, path: &str, item: &Value) {
        let (syntax, (kind, inner)) = (self.syntax, tagged(&item["inner"]));
        let generics = syntax.generics(&inner["generics"]);
        match kind {
            "module" => self.members(&format!("{path}::"), item),
            "function" => {
                self.add(path, syntax.function(inner));
                if inner["header"]["is_const"] == true {
                    self.add(path, "const");
                }
            }
            "struct" | "variant" => {
                self.add(path, format!("{kind}{generics}"));
                self.fields(path, item, &inner["kind"]);
            }
            "enum" => {
                self.add(path, format!("enum{generics}"));
                let variants = self.all(&inner["variants"]);
                self.close(path, item, &variants);
                for variant in variants {
                    self.item(&format!("{path}::{}", text(&variant["name"])), variant);
                }
            }
            "trait" => self.contract(path, inner),
            _ => self.add(
                path,
                format!("{kind}{generics} {}", syntax.of(&inner["type"])),
            ),
        }
        if let Value::Object(_) = &inner["discriminant"] {
            self.add(path, format!("= {}", text(&inner["discriminant"]["value"])));
        }
        for block in self.all(&inner["impls"]) {
            self.implementation(path, &block["inner"]["impl"]);
        }
    }

    fn fields(&mut self, path: &str, item: &Value, shape: &Value) {
        let (form, inner) = tagged(shape);
        let fields = self.all(if form == "tuple" {
            inner
        } else {
            &inner["fields"]
        });
        if inner["has_stripped_fields"] != true && !fields.contains(&&Value::Null) {
            self.close(path, item, &fields);
        }
        for field in fields.into_iter().filter(|it| !it.is_null()) {
            let path = format!("{path}.{}", text(&field["name"]));
            self.add(&path, self.syntax.of(&field["inner"]["struct_field"]));
        }
    }

    /// Users may match or build an exhaustive type, so it can gain no member.
    fn close(&mut self, path: &str, item: &Value, members: &[&Value]) {
        if !item["attrs"].to_string().contains("non_exhaustive") {
            let names: Vec<_> = members.iter().map(|it| text(&it["name"])).collect();
            match names.as_slice() {
                [] => self.add(path, "empty"),
                _ => self.add(path, format!("exactly {}", names.join(", "))),
            }
        }
    }

    fn contract(&mut self, path: &str, inner: &Value) {
        let generics = self.syntax.generics(&inner["generics"]);
        let bounds = self.syntax.joined(&inner["bounds"], " + ");
        let safety = if inner["is_unsafe"] == true {
            " unsafe"
        } else {
            ""
        };
        self.add(path, format!("trait{generics}{safety} [{bounds}]"));
        if inner["is_dyn_compatible"] == true {
            self.add(path, "dyn");
        }
        for member in self.all(&inner["items"]) {
            let name = text(&member["name"]);
            let is_provided = match tagged(&member["inner"]) {
                ("function", function) => function["has_body"] == true,
                ("assoc_const", constant) => !constant["value"].is_null(),
                (_, other) => !other["type"].is_null(),
            };
            if !is_provided {
                self.lines.insert(format!("{path}{REQUIRED}{name}"));
            }
            self.item(&format!("{path}::{name}"), member);
        }
        for block in self.all(&inner["implementations"]) {
            let implementer = self.syntax.of(&block["inner"]["impl"]["for"]);
            self.add(path, format!("implemented by {implementer}"));
        }
    }

    fn implementation(&mut self, path: &str, block: &Value) {
        if !block["blanket_impl"].is_null() || block["is_negative"] == true {
            return;
        }
        let mut members = self.all(&block["items"]);
        if !block["trait"].is_null() {
            let name = self.syntax.path(&block["trait"]);
            if UNSTABLE_TRAITS.contains(&name.as_str()) {
                return;
            }
            let generics = self.syntax.generics(&block["generics"]);
            let implementer = self.syntax.of(&block["for"]);
            let own_name = path.rsplit("::").next().unwrap_or(path);
            match generics.is_empty() && implementer == own_name {
                true => self.add(path, format!("impl {name}")),
                false => self.add(
                    path,
                    format!("impl {name} for {implementer} {generics}").trim(),
                ),
            }
            members.retain(|it| tagged(&it["inner"]).0 == "assoc_type");
        }
        for member in members {
            self.item(&format!("{path}::{}", text(&member["name"])), member);
        }
    }
}
