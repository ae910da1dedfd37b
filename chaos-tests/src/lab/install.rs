//! Builds this checkout's Howdah and installs it on the lab.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::images::Image;
use super::{Cache, Lab, built, checkout, digest, docker};
use crate::api::{Kind, Object};
use crate::process::Run;
use crate::progress::step;
use crate::topology::Host;
use crate::wait::until;

pub const OPERATOR_NAMESPACE: &str = "howdah-system";
const DEPLOYMENT: &str = "howdah";
const REPOSITORY: &str = "howdah-lab/howdah";
const BINARIES: [&str; 4] = ["howdah-operator", "howdah-agent", "howdah-supervisor", "howdah-runner"];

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
        Build::OnMachine => build_on_machine(cache, &dockerfile, "dev", "debug").await?,
        Build::Release => build_on_machine(cache, &dockerfile, "release", "release").await?,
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

/// `output` is the name of the folder in which cargo puts what it builds with `profile`.
async fn build_on_machine(cache: &Cache, dockerfile: &str, profile: &str, output: &str) -> Result<String> {
    let compile = Run::line("cargo build --quiet --workspace --manifest-path").arg(checkout().join("Cargo.toml"));
    let compile = compile.args(BINARIES.map(|name| format!("--bin={name}"))).args(["--profile", profile]);
    let title = format!("Compile Howdah's {profile} build");
    tokio::try_join!(step(&title, compile.deadline(docker::PATIENCE).done()), Image::Shell.provide(cache))?;

    let context = cache.scratch()?;
    let folder = context.path().join("bin");
    fs::create_dir(&folder)?;
    let mut tag = digest(&[dockerfile.as_bytes()]);
    for name in BINARIES {
        let binary = fs::read(built("..")?.join(output).join(name))?;
        tag = digest(&[tag.as_bytes(), &binary]);
        fs::write(folder.join(name), binary)?;
    }
    let image = format!("{REPOSITORY}:{tag}");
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
        self.load(image).await?;
        let manifest = fs::read_to_string(checkout().join("deploy/howdah.yaml"))?;
        let manifest = with_images(&manifest, image, Image::Postgres.name())?;
        step("Install Howdah", async {
            self.kubectl().words("apply -f -").input(manifest).done().await?;
            let definitions = ["clusters", "backups", "restores"].map(|kind| format!("crd/postgres{kind}.howdah.dev"));
            self.kubectl().words("wait --for condition=Established").args(definitions).done().await?;
            self.scale_operator(1).await
        })
        .await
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

    pub async fn operators_node(&self) -> Result<Host> {
        let operators = self.api.within(OPERATOR_NAMESPACE).list(Kind::POD, "").await?;
        operators.first().context("no operator runs")?.text("/spec/nodeName").parse()
    }

    /// Waits until exactly that many operators run, all of the current version.
    pub async fn scale_operator(&self, replicas: usize) -> Result<()> {
        let api = self.api.within(OPERATOR_NAMESPACE);
        api.patch(Kind::DEPLOYMENT, DEPLOYMENT, json!({"spec": {"replicas": replicas}})).await?;
        let image = "/spec/containers/0/image";
        let wanted = api.get(Kind::DEPLOYMENT, DEPLOYMENT).await?["spec"]["template"].text(image).to_owned();
        until(&format!("{replicas} operator pod(s) in {OPERATOR_NAMESPACE}"), 120, || async {
            let pods = api.list(Kind::POD, "").await?;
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

/// The install manifest as a stream of JSON objects, with the operator's own image and those that it hands out replaced.
fn with_images(manifest: &str, howdah: &str, postgres: &str) -> Result<String> {
    let documents = serde_yaml_ng::Deserializer::from_str(manifest).map(Value::deserialize);
    let mut objects = documents.collect::<Result<Vec<_>, _>>()?;
    objects.retain(|object| !object.is_null());
    let operator = objects
        .iter_mut()
        .find(|object| object["kind"] == "Deployment" && object.name() == DEPLOYMENT)
        .and_then(|deployment| deployment.pointer_mut("/spec/template/spec/containers/0"))
        .context("the manifest has no Deployment of the operator")?;
    operator["image"] = howdah.into();
    operator["imagePullPolicy"] = "IfNotPresent".into();
    for (name, image) in [
        ("HOWDAH_AGENT_IMAGE", howdah),
        ("HOWDAH_POSTGRES_IMAGE", postgres),
        ("HOWDAH_POSTGRES_17_IMAGE", Image::EarlierMajor.name()),
        ("HOWDAH_POOLER_IMAGE", Image::Pgbouncer.name()),
    ] {
        let variable =
            operator["env"].as_array_mut().and_then(|env| env.iter_mut().find(|entry| entry["name"] == name));
        variable.with_context(|| format!("the operator's container does not set {name}"))?["value"] = image.into();
    }
    Ok(objects.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"))
}
