//! Builds this checkout's Howdah and installs it on the lab.

use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::images::Image;
use super::{Cache, Lab, checkout, digest, docker, programs};
use crate::api::{Kind, Object};
use crate::process::Run;
use crate::progress::step;
use crate::topology::Host;
use crate::wait::until;

pub const OPERATOR_NAMESPACE: &str = "howdah-system";
pub const OPERATOR_LABELS: &str = "app.kubernetes.io/name=howdah,app.kubernetes.io/component=operator";
/// Of all that is installed, but the CRDs and the namespace.
pub const INSTALLED_LABELS: &str = "app.kubernetes.io/name=howdah";
const DEPLOYMENT: &str = "howdah";
const REPOSITORY: &str = "howdah-lab/howdah";
pub(super) const BINARIES: [&str; 4] = ["howdah-operator", "howdah-agent", "howdah-supervisor", "howdah-runner"];

/// Where Howdah is compiled. All ways end in the same stage of the Dockerfile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Build {
    /// A development build, with cargo's cache.
    OnMachine,
    /// A release build, with cargo's cache.
    Release,
    /// A release build, as `docker build` makes it by default.
    InDocker,
}

/// Builds Howdah's image and returns its name, whose tag follows from its content.
pub async fn build_howdah(cache: &Cache, build: Build) -> Result<String> {
    let dockerfile = fs::read_to_string(checkout().join("Dockerfile"))?;
    let image = match build {
        Build::OnMachine | Build::Release => build_on_machine(cache, &dockerfile, build).await?,
        Build::InDocker => build_in_docker(cache, &dockerfile).await?,
    };
    // Each build would otherwise leave its first stage, and the build before it, in Docker.
    Run::line("docker image prune --force --filter label=dev.howdah.stage=build").done().await?;
    let builds = docker::list(&format!("images --format {{{{.Repository}}}}:{{{{.Tag}}}} {REPOSITORY}")).await?;
    for older in builds.iter().filter(|name| **name != image) {
        Run::line("docker rmi").arg(older).done().await?;
    }
    Ok(image)
}

async fn build_on_machine(cache: &Cache, dockerfile: &str, build: Build) -> Result<String> {
    let compile = Run::line("cargo build --quiet --manifest-path").arg(checkout().join("Cargo.toml"));
    let (title, compile) = match build {
        // As `deploy/release` does, so that the lab's own dependencies add no features.
        Build::Release => (
            "Compile Howdah's release build",
            compile.words("--release -p howdah-cli -p howdah-operator -p howdah-agent"),
        ),
        _ => ("Compile Howdah", compile.arg("--workspace").args(BINARIES.map(|name| format!("--bin={name}")))),
    };
    tokio::try_join!(step(title, compile.deadline(docker::PATIENCE).done()), Image::Shell.provide(cache))?;
    image_of(cache, REPOSITORY, dockerfile, &programs(build)?).await
}

/// Makes an image of the programs in the folder `binaries`.
pub(super) async fn image_of(cache: &Cache, repository: &str, dockerfile: &str, binaries: &Path) -> Result<String> {
    let context = cache.scratch()?;
    let folder = context.path().join("bin");
    fs::create_dir(&folder)?;
    let mut tag = digest(&[dockerfile.as_bytes()]);
    for name in BINARIES {
        let binary = fs::read(binaries.join(name))?;
        tag = digest(&[tag.as_bytes(), &binary]);
        fs::write(folder.join(name), binary)?;
    }
    let image = format!("{repository}:{tag}");
    if docker::inspect_image(&image, "{{.Id}}").await.is_none() {
        let build = docker::build(&image, dockerfile, context.path())
            .words(&format!("--build-arg BINARIES=prebuilt --build-arg BUILD_IMAGE={}", Image::Shell.name()));
        step("Build Howdah's image", build.done()).await?;
    }
    Ok(image)
}

async fn build_in_docker(cache: &Cache, dockerfile: &str) -> Result<String> {
    Image::Rust.provide(cache).await?;
    let untagged = format!("{REPOSITORY}:from-source");
    let build = docker::build(&untagged, dockerfile, checkout());
    let build = build.arg(format!("--build-arg=BUILD_IMAGE={}", Image::Rust.name()));
    step("Build Howdah's image from source", build.done()).await?;
    let id = docker::inspect_image(&untagged, "{{.Id}}").await.context("the build left no image")?;
    let image = format!("{REPOSITORY}:{}", digest(&[id.as_bytes()]));
    Run::line("docker tag").args([&untagged, &image]).done().await?;
    Ok(image)
}

impl Lab {
    /// Applies `deploy/howdah.yaml` with the lab's images, and waits for the operator.
    pub async fn install(&self, image: &str) -> Result<()> {
        self.install_from(&shipped_manifest()?, image).await
    }

    pub(super) async fn install_from(&self, manifest: &str, image: &str) -> Result<()> {
        self.load(image).await?;
        let manifest = with_images(manifest, image)?;
        step("Install Howdah", async {
            self.kubectl().words("apply -f -").input(manifest).done().await?;
            let definitions = ["clusters", "backups", "restores"].map(|kind| format!("crd/postgres{kind}.howdah.dev"));
            self.kubectl().words("wait --for condition=Established").args(definitions).done().await?;
            tokio::try_join!(self.start_operator(), self.wait_for_resetters()).map(drop)
        })
        .await
    }

    /// An installation may have none.
    pub async fn wait_for_resetters(&self) -> Result<()> {
        until("the resetter to run on every node", 120, || async {
            for set in self.api.list(Kind::DAEMON_SET, INSTALLED_LABELS).await? {
                let (status, nodes) = (&set["status"], self.site().nodes().len());
                let is_current = status["observedGeneration"] == set["metadata"]["generation"];
                ensure!(
                    is_current && status["updatedNumberScheduled"] == nodes && status["numberReady"] == nodes,
                    "{status}"
                );
            }
            Ok(())
        })
        .await
    }

    /// Replaces the installation with what `howdah-operator manifest` prints for these flags, and does not wait for it.
    /// The way back is [`Self::uninstall`] and [`Self::install`].
    pub async fn install_with(&self, flags: &[&str], image: &str) -> Result<()> {
        let print = Run::line("docker run --rm --network none").args([image, "manifest"]).args(flags);
        let manifest = with_images(&print.output().await?, image)?;
        self.uninstall().await?;
        self.kubectl().words("apply -f -").input(manifest).done().await
    }

    /// Removes the operator and its rights, however they were installed, and leaves the CRDs.
    pub async fn uninstall(&self) -> Result<()> {
        let delete = |kinds| self.kubectl().args(["delete", kinds, "--all-namespaces", "--selector", INSTALLED_LABELS]);
        delete("validatingwebhookconfigurations,deployments,daemonsets,cronjobs,jobs,services").done().await?;
        // The leader needs its Role to give up the Lease.
        until("the operator's pods to go", 120, || async {
            ensure!(self.api.list(Kind::POD, INSTALLED_LABELS).await?.is_empty(), "some are left");
            Ok(())
        })
        .await?;
        delete("serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,networkpolicies").done().await
    }

    /// Does `work` with another installation in place of the usual one.
    pub async fn installed_with<T>(&self, flags: &[&str], work: impl AsyncFnOnce() -> Result<T>) -> Result<T> {
        let image = self.installed_image().await?;
        let trial = async {
            self.install_with(flags, &image).await?;
            work().await
        };
        let outcome = AssertUnwindSafe(trial).catch_unwind().await;
        if !matches!(outcome, Ok(Ok(_))) {
            let logs = self.kubectl().words("logs --tail 60 --namespace");
            let logs = logs.args([OPERATOR_NAMESPACE, "--selector", INSTALLED_LABELS]);
            println!("{}", logs.output().await.unwrap_or_default());
        }
        self.uninstall().await?;
        self.install(&image).await?;
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub async fn installed_image(&self) -> Result<String> {
        let deployment = self.api.within(OPERATOR_NAMESPACE).get(Kind::DEPLOYMENT, DEPLOYMENT).await?;
        Ok(deployment.text("/spec/template/spec/containers/0/image").to_owned())
    }

    /// An image that Kubernetes takes for another than the installed one, with the same programs.
    pub async fn twin_image(&self) -> Result<String> {
        let (image, context) = (self.installed_image().await?, self.cache.scratch()?);
        let twin = format!("{image}-twin");
        docker::build(&twin, &format!("FROM {image}\nLABEL twin=true\n"), context.path()).done().await?;
        Ok(twin)
    }

    /// The node of the operator that leads.
    pub async fn operators_node(&self) -> Result<Host> {
        let api = self.api.within(OPERATOR_NAMESPACE);
        until("an operator to lead", 60, || async {
            let leader = match &api.list(Kind::POD, OPERATOR_LABELS).await?[..] {
                [only] => only.clone(),
                _ => api.get(Kind::POD, api.get(Kind::LEASE, DEPLOYMENT).await?.text("/spec/holderIdentity")).await?,
            };
            leader.text("/spec/nodeName").parse()
        })
        .await
    }

    /// Waits until as many operators run as the manifest has.
    pub async fn start_operator(&self) -> Result<()> {
        let objects = objects_in(&shipped_manifest()?)?;
        let deployment = objects.iter().find(|object| object["kind"] == "Deployment" && object.name() == DEPLOYMENT);
        let replicas =
            deployment.and_then(|it| it["spec"]["replicas"].as_u64()).context("the manifest has no replicas")?;
        self.scale_operator(replicas.try_into()?).await
    }

    /// Waits until exactly that many operators run, all of the current version.
    pub async fn scale_operator(&self, replicas: usize) -> Result<()> {
        let api = self.api.within(OPERATOR_NAMESPACE);
        api.patch(Kind::DEPLOYMENT, DEPLOYMENT, json!({"spec": {"replicas": replicas}})).await?;
        let image = "/spec/containers/0/image";
        let wanted = api.get(Kind::DEPLOYMENT, DEPLOYMENT).await?["spec"]["template"].text(image).to_owned();
        until(&format!("{replicas} operator pod(s) in {OPERATOR_NAMESPACE}"), 120, || async {
            let pods = api.list(Kind::POD, OPERATOR_LABELS).await?;
            ensure!(pods.len() == replicas, "there are {}", pods.len());
            for pod in pods {
                let current = pod.text(image) == wanted && pod.text("/metadata/deletionTimestamp").is_empty();
                ensure!(current, "{} is on its way out", pod.name());
                ensure!(pod.is("Ready"), "{} is not ready: {}", pod.name(), pod["status"]["containerStatuses"]);
            }
            Ok(())
        })
        .await
    }
}

fn objects_in(manifest: &str) -> Result<Vec<Value>> {
    let documents = serde_yaml_ng::Deserializer::from_str(manifest).map(Value::deserialize);
    let mut objects = documents.collect::<Result<Vec<_>, _>>()?;
    objects.retain(|object| !object.is_null());
    Ok(objects)
}

fn shipped_manifest() -> Result<String> {
    Ok(fs::read_to_string(checkout().join("deploy/howdah.yaml"))?)
}

/// An install manifest as a stream of JSON objects, with the operator's own image and those that it hands out replaced.
fn with_images(manifest: &str, howdah: &str) -> Result<String> {
    let mut objects = objects_in(manifest)?;
    let operator = objects.iter_mut().filter(|object| object.name() == DEPLOYMENT).find_map(|object| {
        let job = if object["kind"] == "CronJob" { "/spec/jobTemplate" } else { "" };
        object.pointer_mut(&format!("{job}/spec/template/spec/containers/0"))
    });
    let operator = operator.context("the manifest has no Deployment or CronJob of the operator")?;
    operator["image"] = howdah.into();
    for (name, image) in [
        ("HOWDAH_AGENT_IMAGE", howdah),
        ("HOWDAH_POSTGRES_IMAGE", Image::Postgres.name()),
        ("HOWDAH_POSTGRES_17_IMAGE", Image::EarlierMajor.name()),
        ("HOWDAH_POOLER_IMAGE", Image::Pgbouncer.name()),
    ] {
        let variable =
            operator["env"].as_array_mut().and_then(|env| env.iter_mut().find(|entry| entry["name"] == name));
        variable.with_context(|| format!("the operator's container does not set {name}"))?["value"] = image.into();
    }
    let has_pods = |object: &&mut Value| matches!(object.text("/kind"), "Deployment" | "DaemonSet");
    for workload in objects.iter_mut().filter(has_pods) {
        workload["spec"]["template"]["spec"]["containers"][0]["image"] = howdah.into();
    }
    Ok(objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"))
}
