//! What the operator's own pods are given by whatever installs them.

/// Those that select its pods.
pub const POD_LABELS: [(&str, &str); 2] =
    [("app.kubernetes.io/name", "howdah"), ("app.kubernetes.io/component", "operator")];
/// For probes and metrics.
pub const HTTP_PORT: u16 = 8080;

/// The operator's environment.
pub mod env {
    pub const AGENT_IMAGE: &str = "HOWDAH_AGENT_IMAGE";
    pub const POSTGRES_IMAGE: &str = "HOWDAH_POSTGRES_IMAGE";
    pub const POOLER_IMAGE: &str = "HOWDAH_POOLER_IMAGE";
    pub const CLUSTER_DOMAIN: &str = "HOWDAH_CLUSTER_DOMAIN";

    /// The variable that names the image for clusters of one major version.
    pub fn image_variable(major: u32) -> String {
        format!("HOWDAH_POSTGRES_{major}_IMAGE")
    }
}

/// The optional admission webhook.
pub mod webhook {
    /// Of its Service, its Deployment and its ValidatingWebhookConfiguration.
    pub const NAME: &str = "howdah-webhook";
    pub const HOOK: &str = "validate.howdah.dev";
    pub const PORT: u16 = 9443;
}
