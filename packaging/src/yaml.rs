//! YAML that kubectl and Helm read as it was meant.

use anyhow::Result;
use serde_json::Value;

/// They read YAML 1.1, in which these are booleans unless they are quoted.
const BOOLEANS: [&str; 6] = ["y", "yes", "n", "no", "on", "off"];
const MARK: &str = "QUOTE_THIS_";

pub fn text(value: &Value) -> Result<String> {
    let mut value = value.clone();
    value.sort_all_objects();
    mark(&mut value);
    let text = serde_yaml_ng::to_string(&value)?;
    let quoted = |line: &str| match line.split_once(MARK) {
        Some((lead, word)) => format!("{lead}'{word}'\n"),
        None => format!("{line}\n"),
    };
    Ok(text.lines().map(quoted).collect())
}

pub fn documents(objects: &[Value]) -> Result<String> {
    objects.iter().map(|object| Ok(format!("---\n{}", text(object)?))).collect()
}

fn mark(value: &mut Value) {
    match value {
        Value::String(word) if BOOLEANS.contains(&word.to_ascii_lowercase().as_str()) => word.insert_str(0, MARK),
        Value::Array(entries) => entries.iter_mut().for_each(mark),
        Value::Object(fields) => fields.values_mut().for_each(mark),
        Value::Null | Value::Bool(_) | Value::Number(_) | Value::String(_) => {}
    }
}
