//! The verbs of `./dev`.

pub mod bench;
pub mod chaos;
pub mod demo;
mod numbers;
pub mod test;

use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{self, Build, Cache, Lab};
use howdah_lab::progress::step;
use howdah_lab::topology::s3;

/// A lab with this checkout's Howdah. It is compiled while the lab starts.
pub async fn up(build: Build) -> Result<Lab> {
    let lab = up_for_short_tests(build).await?;
    lab.provide(Image::EarlierMajor).await?;
    Ok(lab)
}

async fn up_for_short_tests(build: Build) -> Result<Lab> {
    let lab = up_for_demo(build).await?;
    lab.provide(Image::Pgbouncer).await?;
    Ok(lab)
}

async fn up_for_demo(build: Build) -> Result<Lab> {
    let cache = Cache::locate()?;
    let (lab, image) = tokio::try_join!(Lab::up(), async {
        machine::build_plugin().await?;
        machine::build_howdah(&cache, build).await
    })?;
    lab.install(&image).await?;
    Ok(lab)
}

pub async fn registry(images: &[String]) -> Result<()> {
    let registry = Lab::attach().await?.open_registry(None).await?;
    for pair in images {
        let (image, name) = pair.split_once('=').with_context(|| format!("{pair} must be IMAGE=NAME:TAG"))?;
        println!("{}", registry.publish(image, name).await?);
    }
    Ok(())
}

pub async fn down(purge: bool) -> Result<()> {
    let cache = Cache::locate()?;
    step("Remove the lab", machine::down(&cache)).await?;
    if purge {
        step("Remove its images and downloads", machine::purge(&cache)).await?;
    }
    Ok(())
}

pub async fn env() -> Result<()> {
    let keys = Lab::attach().await?.s3_keys()?;
    let cache = Cache::locate()?;
    println!("export KUBECONFIG={}", shell_word(&cache.kubeconfig()));
    let plugin = machine::build_plugin().await?;
    println!("export PATH={}:{}:\"$PATH\"", shell_word(&plugin), shell_word(&cache.tools().join("bin")));
    println!("export PG_IMAGE={} PG_OLD_IMAGE={}", Image::Postgres.name(), Image::EarlierMajor.name());
    println!("export S3_ENDPOINT={} S3_BUCKET={}", s3::endpoint(), s3::BUCKET);
    println!("export S3_TLS_ENDPOINT={} S3_CA_FILE={}", s3::tls_endpoint(), shell_word(&cache.s3_authority()));
    println!("export AWS_ACCESS_KEY_ID={} AWS_SECRET_ACCESS_KEY={}", keys.id, keys.secret);
    Ok(())
}

fn or_all<Case: ValueEnum>(cases: Vec<Case>) -> Vec<Case> {
    if cases.is_empty() { Case::value_variants().to_vec() } else { cases }
}

fn shell_word(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_lab::process::Run;

    #[tokio::test]
    async fn an_exported_path_survives_the_shell() {
        let path = "/home/o'neil/my $HOME/`x`";
        let script = format!("printf %s {}", shell_word(Path::new(path)));
        assert_eq!(Run::new("sh").input(script).output().await.unwrap(), path);
    }
}
