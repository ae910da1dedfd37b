//! The places in an object that depend on the values. Here they are filled, and in the chart they become actions.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Values;

const TAG: &str = "$placeholder";

/// It stands anywhere inside `json!`. A path names a value as `helm --set` does.
#[derive(Serialize, Deserialize)]
#[serde(tag = "$placeholder", content = "of")]
pub enum Placeholder {
    Setting(String),
    /// A number, as a string.
    Digits(String),
    /// A list of strings, with commas between them.
    Joined(String),
    /// These fields, and those of the setting that are not among them.
    Merged(Value, String),
    /// Howdah's image.
    Image,
    /// The operator's own namespace.
    Namespace,
    /// A field, an entry or an object that is left out if the setting is false or empty.
    If(String, Value),
    Unless(String, Value),
    /// An entry or an object for each [`Placeholder::Item`] of a list.
    Each(String, Value),
    Item,
}

impl Placeholder {
    pub fn of(value: &Value) -> Option<Self> {
        value.get(TAG).and_then(|_| Self::deserialize(value).ok())
    }
}

pub fn setting(path: &str) -> Value {
    json!(Placeholder::Setting(path.to_owned()))
}

pub fn when(path: &str, then: Value) -> Value {
    json!(Placeholder::If(path.to_owned(), then))
}

pub fn unless(path: &str, then: Value) -> Value {
    json!(Placeholder::Unless(path.to_owned(), then))
}

pub fn each(path: &str, then: Value) -> Value {
    json!(Placeholder::Each(path.to_owned(), then))
}

pub fn merged(own: Value, path: &str) -> Value {
    json!(Placeholder::Merged(own, path.to_owned()))
}

/// A field that is left out while its setting is empty.
pub fn optional(path: &str) -> Value {
    when(path, setting(path))
}

/// The entries of a setting, among others in a list.
pub fn entries(path: &str) -> Value {
    each(path, json!(Placeholder::Item))
}

/// As many objects as the values call for.
pub fn fill(object: &Value, namespace: &str, values: &Values) -> Vec<Value> {
    Scope { values: &json!(values), image: &values.image.reference(), namespace, item: &Value::Null }.fill(object)
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    values: &'a Value,
    image: &'a str,
    namespace: &'a str,
    item: &'a Value,
}

impl<'a> Scope<'a> {
    fn fill(self, value: &Value) -> Vec<Value> {
        let Some(placeholder) = Placeholder::of(value) else { return vec![self.fill_within(value)] };
        let one = match placeholder {
            Placeholder::If(path, then) => return if self.is_set(&path) { self.fill(&then) } else { Vec::new() },
            Placeholder::Unless(path, then) => return if self.is_set(&path) { Vec::new() } else { self.fill(&then) },
            Placeholder::Each(path, then) => {
                return self.list(&path).iter().flat_map(|item| Self { item, ..self }.fill(&then)).collect();
            }
            Placeholder::Setting(path) => self.get(&path).clone(),
            Placeholder::Digits(path) => self.get(&path).to_string().into(),
            Placeholder::Joined(path) => {
                self.list(&path).iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",").into()
            }
            Placeholder::Merged(own, path) => {
                let fields = [self.get(&path), &own].into_iter().filter_map(Value::as_object).flatten();
                fields.map(|(name, value)| (name.clone(), value.clone())).collect::<Map<_, _>>().into()
            }
            Placeholder::Image => self.image.into(),
            Placeholder::Namespace => self.namespace.into(),
            Placeholder::Item => self.item.clone(),
        };
        vec![one]
    }

    fn fill_within(self, value: &Value) -> Value {
        match value {
            Value::Array(entries) => entries.iter().flat_map(|entry| self.fill(entry)).collect(),
            Value::Object(fields) => {
                fields.iter().filter_map(|(name, value)| Some((name.clone(), self.fill(value).pop()?))).collect()
            }
            Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => value.clone(),
        }
    }

    fn get(self, path: &str) -> &'a Value {
        path.split('.').fold(self.values, |value, field| &value[field])
    }

    fn list(self, path: &str) -> &'a [Value] {
        self.get(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// As `if` judges in a Go template.
    fn is_set(self, path: &str) -> bool {
        ![json!(null), json!(false), json!(0), json!(""), json!([]), json!({})].contains(self.get(path))
    }
}
