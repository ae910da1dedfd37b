//! Puts a user's template between Howdah's defaults and its essentials.
//!
//! The merge is of JSON, since the user's template is partial, and may take a default out with a null.

use howdah_contract::flaws::Flaws;
use howdah_contract::settings::Settings;
use k8s_openapi::api::core::v1::{
    Container, PodSecurityContext, PodSpec, PodTemplateSpec, ResourceRequirements, SeccompProfile,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

use super::checks::{LISTS, check_additions, check_ports};
use super::parts::{disk_volume, memory_volume, mount, restricted, unprivileged};
use super::{identity, merge, resources};
use crate::model::labels::{self, COMPONENT_LABEL, DESCRIPTIVE_LABELS, Labels, MANAGER_LABEL};
use crate::model::view::View;

/// What a Job or a pooler needs of `spec.podTemplate` to run where the instances do, as they do.
const INHERITED: [&str; 8] = [
    "dnsConfig",
    "dnsPolicy",
    "hostAliases",
    "imagePullSecrets",
    "nodeSelector",
    "runtimeClassName",
    "securityContext",
    "tolerations",
];
/// Without it, the cluster autoscaler never removes a node on which a pod has an `emptyDir` on disk.
const SCRATCH_ANNOTATION: (&str, &str) =
    ("cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes", "howdah-install,howdah-tmp");

/// One of Howdah's own layers.
#[derive(Default)]
pub struct Layer {
    pub labels: Labels,
    pub annotations: Labels,
    pub spec: PodSpec,
}

impl Layer {
    /// The defaults of any pod that runs `main` in the user's image, after `helpers` in Howdah's.
    pub fn basic(view: &View, helpers: &[&str], main: &str, resources: Option<ResourceRequirements>) -> Self {
        let user = Some(identity::user(view));
        let container = |name: &str, resources| Container {
            name: name.to_owned(),
            image_pull_policy: Some("IfNotPresent".to_owned()),
            security_context: Some(restricted()),
            resources,
            ..Container::default()
        };
        let helper =
            |name: &&str| container(name, Some(resources::fit(view, resources::of_helper(&view.settings), false)));
        let scratch = vec![mount("howdah-shm", "/dev/shm"), mount("howdah-tmp", "/tmp")];
        let resources = resources.map(|resources| resources::fit(view, resources, true));
        let spec = PodSpec {
            enable_service_links: Some(false),
            security_context: Some(PodSecurityContext {
                run_as_non_root: Some(true),
                run_as_user: user,
                run_as_group: user,
                fs_group: user,
                fs_group_change_policy: Some("OnRootMismatch".to_owned()),
                seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
                ..PodSecurityContext::default()
            }),
            init_containers: Some(helpers.iter().map(helper).collect()),
            containers: vec![Container { volume_mounts: Some(scratch), ..container(main, resources) }],
            volumes: Some(vec![memory_volume("howdah-shm"), disk_volume("howdah-tmp")]),
            ..PodSpec::default()
        };
        let annotations = labels::from_pairs([("kubectl.kubernetes.io/default-container", main), SCRATCH_ANNOTATION]);
        Self { labels: Labels::new(), annotations, spec }
    }

    pub fn into_json(self) -> Value {
        let given = |marks: Labels| Some(marks).filter(|marks| !marks.is_empty());
        let metadata =
            ObjectMeta { labels: given(self.labels), annotations: given(self.annotations), ..Default::default() };
        json!(PodTemplateSpec { metadata: Some(metadata), spec: Some(self.spec) })
    }

    /// With what the cluster's other pods get of `spec.podTemplate`.
    pub fn inheriting(self, settings: &Settings) -> Value {
        let mut json = self.into_json();
        merge::merge(&mut json, &inherited(settings));
        json
    }
}

pub fn inherited(settings: &Settings) -> Value {
    let instances = &settings.pod_template;
    let mut spec: Value = INHERITED.into_iter().map(|field| (field, instances["spec"][field].clone())).collect();
    if let Some(nodes) = instances["spec"]["affinity"].get("nodeAffinity") {
        spec["affinity"]["nodeAffinity"] = nodes.clone();
    }
    let marks = |name: &str| instances["metadata"][name].clone();
    json!({"metadata": {"labels": marks("labels"), "annotations": marks("annotations")}, "spec": spec})
}

pub struct UserTemplate<'a> {
    pub json: &'a Value,
    /// Where the spec has it.
    pub path: &'a str,
    /// Tells people which containers Howdah has.
    pub own_containers: &'a str,
}

/// `flaws` has what the caller has found already.
pub fn layered(
    view: &View,
    defaults: Value,
    user: UserTemplate,
    essentials: Layer,
    mut flaws: Flaws,
) -> Result<PodTemplateSpec, Flaws> {
    let (path, mut misshapen) = (user.path, Flaws::default());
    merge::check_shape(user.json, path, &mut misshapen);
    misshapen.or(())?;
    check_additions(user.json, path, &essentials.spec, &mut flaws);
    // What is in force must stay valid, or the operator could no longer look after the cluster.
    if json!(view.spec) != view.snapshot.status.accepted_spec {
        check_ports(user.json, path, &essentials.spec, &mut flaws);
    }
    let (mut template, mut essentials) = (defaults, essentials.into_json());
    let given = settle_labels(&template, &mut essentials, user.json);
    for field in merge::merge(&mut essentials, &given) {
        flaws.add(format!("{path}{field}"), "is set by Howdah, which depends on it: remove it");
    }
    merge::merge(&mut template, &essentials);
    for list in LISTS {
        for container in template["spec"][list].as_array_mut().into_iter().flatten() {
            if container.get("securityContext").is_none() {
                container["securityContext"] = json!(unprivileged());
            }
            if container["image"].is_null() {
                flaws.add(
                    format!("{path}.spec.{list}[{}]", container["name"].as_str().unwrap_or_default()),
                    format!("has no image: give it one, or name one of Howdah's ({})", user.own_containers),
                );
            }
        }
    }
    flaws.or(())?;
    typed(template, path)
}

pub fn typed(mut template: Value, path: &str) -> Result<PodTemplateSpec, Flaws> {
    merge::drop_nulls(&mut template);
    PodTemplateSpec::deserialize(&template).map_err(|_| {
        let mut flaws = Flaws::default();
        merge::check_shape(&template, path, &mut flaws);
        flaws
    })
}

/// Helm charts put Kubernetes' recommended labels on everything. The user's values win, but for the two that Services,
/// policies and monitors select by. Returns `user` without those.
fn settle_labels(defaults: &Value, essentials: &mut Value, user: &Value) -> Value {
    for name in DESCRIPTIVE_LABELS {
        if let Some(given) = [user, defaults].iter().find_map(|layer| layer["metadata"]["labels"].get(name)) {
            essentials["metadata"]["labels"][name] = given.clone();
        }
    }
    let mut user = user.clone();
    if let Some(labels) = user.pointer_mut("/metadata/labels").and_then(Value::as_object_mut) {
        labels.retain(|name, _| name != COMPONENT_LABEL && name != MANAGER_LABEL);
    }
    user
}
