//! moto, which follows Amazon's S3 in its answers and errors, on loopback.

use std::process::Child;

use howdah_archive::Access;

use super::server::{await_ready, free_ports, minded};
use super::{bucket, program};

pub struct Moto {
    pub access: Access,
    _minder: Child,
}

impl Moto {
    pub async fn start() -> Self {
        let (folder, port) = (tempfile::Builder::new().prefix("moto").tempdir().unwrap().keep(), free_ports(1)[0]);
        let mut server = minded(&folder, program("HOWDAH_TEST_MOTO_BIN", "python"));
        let minder = server.args(["-m", "moto.server", "-H", "127.0.0.1", "-p", &port.to_string()]).spawn().unwrap();
        let (endpoint, client) = (format!("http://127.0.0.1:{port}"), super::plain_client());
        let versioning = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        let put = async |path: &str, body: &'static str| {
            client
                .put(format!("{endpoint}/{path}"))
                .body(body)
                .send()
                .await
                .is_ok_and(|answer| answer.status().is_success())
        };
        await_ready(&folder, port, async || put("backups", "").await && put("backups?versioning", versioning).await)
            .await;
        Self { access: bucket("s3://backups/shop", &endpoint, "id", "secret"), _minder: minder }
    }
}
