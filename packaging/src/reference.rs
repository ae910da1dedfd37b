//! The API reference, from the CRDs' schemas.

use serde_json::Value;

use crate::GENERATED;

const INTRODUCTION: &str = "\
Every field of the three resources, which are all namespaced and in `howdah.dev/v1`. `kubectl explain` prints the same.
A field in bold is required where its parent is given. `[]` stands for an entry of a list, and `*` for a key of a map.
[The PostgresCluster resource](cluster.md) and [Backups and restores](../tasks/backups.md) explain how they work together.
";

pub fn page(definitions: &[Value]) -> String {
    let mut page = format!("<!-- {GENERATED} -->\n# API reference\n\n{INTRODUCTION}");
    for crd in definitions {
        let (names, schema) = (&crd["spec"]["names"], &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        let (kind, short) = (text(&names["kind"]), text(&names["shortNames"][0]));
        page += &format!("\n## {kind}\n\n{} Its short name is `{short}`.\n", text(&schema["description"]));
        for part in ["spec", "status"] {
            let schema = &schema["properties"][part];
            page += &format!("\n### {kind}'s `{part}`\n\n{}\n\n", text(&schema["description"]));
            page += "| Field | Type | Default | Meaning |\n| --- | --- | --- | --- |\n";
            page += &rows(schema, "");
        }
    }
    page
}

fn rows(schema: &Value, path: &str) -> String {
    // The descriptions of Kubernetes' own conditions say nothing about Howdah.
    if path == "conditions" {
        return String::new();
    } else if schema["items"].is_object() {
        return rows(&schema["items"], &format!("{path}[]"));
    } else if schema["additionalProperties"].is_object() {
        return rows(&schema["additionalProperties"], &format!("{path}.*"));
    }
    let mut fields: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
    fields.sort_by_key(|(name, _)| *name);
    let mut table = String::new();
    for (name, field) in fields {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        let is_required =
            schema["required"].as_array().is_some_and(|names| names.iter().any(|required| required == name));
        let bold = if is_required { "**" } else { "" };
        // An object's default only repeats those of its fields.
        let default = field
            .get("default")
            .filter(|default| !default.is_object() && !default.is_null())
            .map(code)
            .unwrap_or_default();
        let meaning = text(&field["description"]).replace('|', "\\|").replace('<', "&lt;").replace('*', "\\*");
        table += &format!("| {bold}`{path}`{bold} | {} | {default} | {meaning} |\n", kind(field));
        table += &rows(field, &path);
    }
    table
}

fn kind(schema: &Value) -> String {
    if let Some(choices) = schema["enum"].as_array() {
        return choices.iter().filter(|choice| !choice.is_null()).map(code).collect::<Vec<_>>().join(", ");
    }
    match (text(&schema["type"]), schema["minimum"].as_f64(), schema["maximum"].as_f64()) {
        ("array", ..) => format!("list of {}", kind(&schema["items"])),
        ("object", ..) if schema["additionalProperties"].is_object() => {
            format!("map of {}", kind(&schema["additionalProperties"]))
        }
        ("string", ..) if schema["format"] == "date-time" => "time".to_owned(),
        ("", ..) if schema["x-kubernetes-int-or-string"] == true => "integer or string".to_owned(),
        ("", ..) => "any".to_owned(),
        (name, Some(least), Some(most)) => format!("{name}, {least} to {most}"),
        (name, ..) => name.to_owned(),
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn code(value: &Value) -> String {
    format!("`{}`", value.as_str().filter(|text| !text.is_empty()).map_or_else(|| value.to_string(), str::to_owned))
}
