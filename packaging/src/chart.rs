//! The Helm chart.

use anyhow::Result;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::placeholder::Placeholder;
use crate::{Files, GENERATED, NAME, OLDEST_KUBERNETES, SUMMARY, VERSION, Values, marked, objects, yaml};

const HELPERS: &str = r#"{{- define "howdah.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
"#;

pub fn files(values: &Values) -> Result<Files> {
    let chart = json!({
        "apiVersion": "v2", "type": "application", "name": NAME, "description": SUMMARY,
        "version": VERSION, "appVersion": VERSION,
        // Without the suffix, a provider's version such as 1.33.1-eks would count as a pre-release and be refused.
        "kubeVersion": format!(">={OLDEST_KUBERNETES}-0"),
        "keywords": ["postgresql", "operator"],
    });
    let (schema, comment) = (schema(), format!("{{{{- /* {GENERATED} */}}}}\n"));
    let mut files = Files::from([
        ("Chart.yaml".to_owned(), marked(&yaml::text(&chart)?)),
        ("values.yaml".to_owned(), marked(&commented(&json!(values), &schema, "")?)),
        ("values.schema.json".to_owned(), format!("{schema:#}\n")),
        ("templates/_helpers.tpl".to_owned(), format!("{comment}{HELPERS}")),
    ]);
    for (group, mut objects) in objects::groups() {
        let mut text = comment.clone();
        for object in &mut objects {
            object.sort_all_objects();
            text += &template(object, Place::Document, "")?;
        }
        files.insert(format!("templates/{group}.yaml"), text);
    }
    Ok(files)
}

fn schema() -> Value {
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = json!(settings.into_generator().into_root_schema_for::<Values>());
    // A subchart is handed these by its parent.
    schema["properties"]["global"] = json!({"type": "object"});
    schema["properties"]["enabled"] = json!({"type": "boolean"});
    schema.sort_all_objects();
    schema
}

/// The values, each under its description.
fn commented(values: &Value, schema: &Value, indent: &str) -> Result<String> {
    let mut text = String::new();
    for (name, schema) in schema["properties"].as_object().into_iter().flatten() {
        let Some(value) = values.get(name) else { continue };
        if indent.is_empty() {
            text += "\n";
        }
        text += &indented(schema["description"].as_str().unwrap_or_default(), &format!("{indent}# "));
        text += &match schema.get("properties") {
            Some(_) => format!("{indent}{name}:\n{}", commented(value, schema, &format!("{indent}  "))?),
            None => indented(&yaml::text(&json!({name: value}))?, indent),
        };
    }
    Ok(text)
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Document,
    Field(&'a str),
    Entry,
}

/// Settings are printed as JSON, which is YAML on one line, and so needs neither indenting nor quoting.
fn template(value: &Value, place: Place, indent: &str) -> Result<String> {
    let Some(placeholder) = Placeholder::of(value) else { return around_placeholders(value, place, indent) };
    let block = |action: String, then: &Value| -> Result<String> {
        Ok(format!("{indent}{{{{- {action} }}}}\n{}{indent}{{{{- end }}}}\n", template(then, place, indent)?))
    };
    let expression = match placeholder {
        Placeholder::If(path, then) => return block(format!("if $.Values.{path}"), &then),
        Placeholder::Unless(path, then) => return block(format!("if not $.Values.{path}"), &then),
        Placeholder::Each(path, then) => return block(format!("range $item := $.Values.{path}"), &then),
        Placeholder::Setting(path) => format!("$.Values.{path}"),
        Placeholder::Digits(path) => format!("$.Values.{path} | int | toString"),
        Placeholder::Joined(path) => format!(r#"join "," $.Values.{path}"#),
        Placeholder::Merged(own, path) => format!("merge (fromJson `{own}`) ($.Values.{path} | default dict)"),
        Placeholder::Image => r#"include "howdah.image" $"#.to_owned(),
        Placeholder::Namespace => "$.Release.Namespace".to_owned(),
        Placeholder::Item => "$item".to_owned(),
    };
    Ok(format!("{indent}{} {{{{ {expression} | toJson }}}}\n", place.lead()))
}

fn around_placeholders(value: &Value, place: Place, indent: &str) -> Result<String> {
    if !has_placeholders(value) {
        let text = match place {
            Place::Document => yaml::documents(std::slice::from_ref(value))?,
            Place::Field(name) => yaml::text(&json!({name: value}))?,
            Place::Entry => yaml::text(&json!([value]))?,
        };
        return Ok(indented(&text.replace("{{", r#"{{ "{{" }}"#), indent));
    }
    let inner = match (place, value) {
        (Place::Document, _) | (Place::Field(_), Value::Array(_)) => indent.to_owned(),
        (Place::Field(_) | Place::Entry, _) => format!("{indent}  "),
    };
    let fields = value.as_object().into_iter().flatten().map(|(name, value)| (value, Place::Field(name)));
    let entries = value.as_array().into_iter().flatten().map(|entry| (entry, Place::Entry));
    let body: String = fields.chain(entries).map(|(it, place)| template(it, place, &inner)).collect::<Result<_>>()?;
    Ok(match (place, body.trim_start()) {
        (Place::Entry, body) if !body.starts_with("{{") => format!("{indent}- {body}"),
        _ => format!("{indent}{}\n{body}", place.lead()),
    })
}

impl Place<'_> {
    fn lead(self) -> String {
        match self {
            Self::Document => "---".to_owned(),
            Self::Field(name) => format!("{name}:"),
            Self::Entry => "-".to_owned(),
        }
    }
}

fn has_placeholders(value: &Value) -> bool {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    Placeholder::of(value).is_some() || fields.chain(value.as_array().into_iter().flatten()).any(has_placeholders)
}

fn indented(text: &str, indent: &str) -> String {
    text.lines().map(|line| format!("{indent}{line}\n")).collect()
}
