//! `kubectl howdah completion`.

use anyhow::Result;

use crate::kubectl::Kubectl;
use crate::output::{note, print};

const HELPER: &str = "kubectl_complete-howdah";

#[derive(clap::Args)]
pub struct Completion {
    /// Load it as in: source <(kubectl howdah completion bash)
    #[arg(value_parser = ["bash", "fish", "powershell", "zsh"])]
    shell: String,
}

impl Completion {
    pub async fn run(&self, kubectl: &Kubectl) -> Result<()> {
        let helper = format!("{HELPER}{}", std::env::consts::EXE_SUFFIX);
        if !std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(&helper).exists())
        {
            note(format!("Warning: the plugin's words are completed only once {HELPER} is on the PATH too."));
        }
        print(kubectl.command(["completion", &self.shell]).output().await?)
    }
}
