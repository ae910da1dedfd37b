//! The bundle for the Operator Lifecycle Manager, and a catalog that offers it.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::objects::definitions;
use crate::part::NAMESPACES_VARIABLE;
use crate::{Files, NAME, NAMESPACE, OLDEST_KUBERNETES, SUMMARY, VERSION, Values, marked, objects, rights, yaml};

const CHANNEL: &str = "stable";
const EXAMPLES: [&str; 3] = [
    include_str!("../../examples/minimal.yaml"),
    include_str!("../../examples/backups/backup.yaml"),
    include_str!("../../examples/backups/restore-into.yaml"),
];
const CATALOG_DOCKERFILE: &str = r#"# OPM_IMAGE is an image of the Operator Framework's opm. Filling the cache also checks the catalog.
ARG OPM_IMAGE
FROM ${OPM_IMAGE}
COPY catalog /configs
RUN ["/bin/opm", "serve", "/configs", "--cache-dir=/tmp/cache", "--cache-only"]
LABEL operators.operatorframework.io.index.configs.v1=/configs
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs", "--cache-dir=/tmp/cache"]
"#;

pub fn files(values: &Values) -> Result<Files> {
    let version = service_version(values)?;
    let marks = [
        ("mediatype", "registry+v1"),
        ("manifests", "manifests/"),
        ("metadata", "metadata/"),
        ("package", NAME),
        ("channels", CHANNEL),
        ("channel.default", CHANNEL),
    ];
    let marks = marks.map(|(name, value)| (format!("operators.operatorframework.io.bundle.{name}.v1"), value));
    let labels: String = marks.iter().map(|(name, value)| format!("LABEL {name}={value}\n")).collect();
    let mut files = Files::from([
        ("bundle.Dockerfile".to_owned(), format!("FROM scratch\n{labels}COPY bundle /\n")),
        ("bundle/metadata/annotations.yaml".to_owned(), yaml::text(&json!({"annotations": Value::from_iter(marks)}))?),
        (format!("bundle/manifests/{NAME}.clusterserviceversion.yaml"), yaml::text(&version)?),
        ("catalog.Dockerfile".to_owned(), CATALOG_DOCKERFILE.to_owned()),
        (format!("catalog/{NAME}.yaml"), yaml::documents(&catalog(&version, values))?),
    ]);
    for crd in definitions() {
        let name = crd["metadata"]["name"].as_str().context("a CRD has no name")?;
        files.insert(format!("bundle/manifests/{name}.crd.yaml"), yaml::text(&crd)?);
    }
    Ok(files.into_iter().map(|(path, text)| (path, marked(&text))).collect())
}

fn service_version(values: &Values) -> Result<Value> {
    let examples = EXAMPLES.into_iter().map(serde_yaml_ng::from_str::<Value>).collect::<Result<Value, _>>();
    let mut examples = examples.context("an example is not YAML")?;
    examples.sort_all_objects();
    let owned = definitions().map(|crd| {
        let (kind, version) = (&crd["spec"]["names"]["kind"], &crd["spec"]["versions"][0]);
        json!({
            "name": crd["metadata"]["name"], "kind": kind, "version": version["name"], "displayName": kind,
            "description": version["schema"]["openAPIV3Schema"]["description"],
        })
    });
    let modes = ["OwnNamespace", "SingleNamespace", "MultiNamespace", "AllNamespaces"];
    // OLM grants `permissions` in the operator's namespace, and in those that its OperatorGroup names.
    let permissions = [rights::namespaced(), rights::leadership()].concat();
    Ok(json!({
        "apiVersion": "operators.coreos.com/v1alpha1",
        "kind": "ClusterServiceVersion",
        "metadata": {
            "name": format!("{NAME}.v{VERSION}"),
            "labels": {
                "operatorframework.io/os.linux": "supported",
                "operatorframework.io/arch.amd64": "supported",
                "operatorframework.io/arch.arm64": "supported",
            },
            "annotations": {
                "alm-examples": examples.to_string(),
                "capabilities": "Deep Insights",
                "categories": "Database",
                "containerImage": values.image.reference(),
                "description": SUMMARY,
                // Any earlier version is upgraded in one step.
                "olm.skipRange": format!("<{VERSION}"),
                "operatorframework.io/suggested-namespace": NAMESPACE,
            },
        },
        "spec": {
            "displayName": "Howdah",
            "description": format!("{SUMMARY}."),
            "version": VERSION,
            "minKubeVersion": OLDEST_KUBERNETES,
            "provider": {"name": "Howdah"},
            "keywords": ["postgresql", "database"],
            "installModes": modes.map(|mode| json!({"type": mode, "supported": true})),
            "customresourcedefinitions": {"owned": owned},
            "install": {
                "strategy": "deployment",
                "spec": {
                    "deployments": [deployment(values)?],
                    "permissions": [{"serviceAccountName": NAME, "rules": permissions}],
                    "clusterPermissions": [{"serviceAccountName": NAME, "rules": rights::cluster_wide()}],
                },
            },
        },
    }))
}

/// OLM notes the OperatorGroup's namespaces on the pod, and none for all.
fn deployment(values: &Values) -> Result<Value> {
    let is_operator = |object: &Value| object["kind"] == "Deployment" && object["metadata"]["name"] == NAME;
    let mut deployment = objects(NAMESPACE, values).into_iter().find(is_operator).context("there is no Deployment")?;
    let env = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array_mut();
    env.context("the operator has no variables")?.push(json!({
        "name": NAMESPACES_VARIABLE,
        "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['olm.targetNamespaces']"}},
    }));
    Ok(json!({"name": NAME, "label": deployment["metadata"]["labels"], "spec": deployment["spec"]}))
}

/// The bundle's image is a tag in the repository of Howdah's own.
fn catalog(version: &Value, values: &Values) -> [Value; 3] {
    let (metadata, spec) = (&version["metadata"], &version["spec"]);
    let property = |kind: &str, value: Value| json!({"type": kind, "value": value});
    let mut shown = json!({
        "annotations": metadata["annotations"], "labels": metadata["labels"],
        "crdDescriptions": spec["customresourcedefinitions"],
    });
    for field in ["description", "displayName", "installModes", "keywords", "minKubeVersion", "provider"] {
        shown[field] = spec[field].clone();
    }
    let mut properties = vec![
        property("olm.package", json!({"packageName": NAME, "version": VERSION})),
        property("olm.csv.metadata", shown),
    ];
    properties.extend(definitions().map(|crd| {
        let spec = &crd["spec"];
        let version = &spec["versions"][0]["name"];
        property("olm.gvk", json!({"group": spec["group"], "version": version, "kind": spec["names"]["kind"]}))
    }));
    let entry = json!({"name": metadata["name"], "skipRange": metadata["annotations"]["olm.skipRange"]});
    [
        json!({"schema": "olm.package", "name": NAME, "defaultChannel": CHANNEL, "description": SUMMARY}),
        json!({"schema": "olm.channel", "package": NAME, "name": CHANNEL, "entries": [entry]}),
        json!({
            "schema": "olm.bundle", "package": NAME, "name": metadata["name"], "properties": properties,
            "image": format!("{}:{VERSION}-bundle", values.image.repository),
        }),
    ]
}
