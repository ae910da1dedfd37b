//! One instance: a real runner process, and an agent on a thread that can be killed.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::JoinHandle;

use anyhow::Result;
use howdah_agent::{Layout, Pod};
use howdah_contract::pod::{AGENT_PORT, secret};
use howdah_contract::tuning::Allowance;
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{StatusRequest, StatusResponse};
use nix::unistd::{Gid, Uid};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::oneshot;
use tokio_postgres::{Client, NoTls};
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use super::register::Access;
use super::secrets;

const NOBODY: u32 = 65534;

/// The runner, held open because the unprivileged user may not be able to reach the build folder.
static RUNNER: LazyLock<File> = LazyLock::new(|| {
    howdah_proto::use_builtin_resolvers();
    howdah_proto::install_crypto();
    let runner = File::open(env!("CARGO_BIN_EXE_howdah-runner")).unwrap();
    if Uid::effective().is_root() {
        // PostgreSQL refuses to run as root.
        nix::unistd::setgroups(&[]).unwrap();
        nix::unistd::setgid(Gid::from_raw(NOBODY)).unwrap();
        nix::unistd::setuid(Uid::from_raw(NOBODY)).unwrap();
    }
    runner
});

pub fn drop_privileges() {
    LazyLock::force(&RUNNER);
}

/// A path to the runner that any of this user's processes can run.
pub fn runner() -> PathBuf {
    use std::os::fd::AsRawFd;
    // Children inherit the descriptor under the same number.
    rustix::io::fcntl_setfd(&*RUNNER, rustix::io::FdFlags::empty()).unwrap();
    format!("/proc/self/fd/{}", RUNNER.as_raw_fd()).into()
}

fn folder_in(variable: &str) -> PathBuf {
    let folder = std::env::var_os(variable);
    folder.unwrap_or_else(|| panic!("set {variable} to a folder that holds postgres, or run ./dev test unit")).into()
}

pub fn postgres_bin() -> PathBuf {
    folder_in("HOWDAH_TEST_PG_BIN")
}

/// The oldest major version that Howdah supports.
pub fn old_postgres_bin() -> PathBuf {
    folder_in("HOWDAH_TEST_OLD_PG_BIN")
}

pub fn major(bin: &Path) -> u32 {
    let output = Command::new(bin.join("postgres")).arg("--version").output().unwrap();
    String::from_utf8(output.stdout).unwrap().split([' ', '.']).nth(2).unwrap().parse().unwrap()
}

pub struct Instance {
    pub layout: Layout,
    pub ip: IpAddr,
    pub log: PathBuf,
    pub bin: PathBuf,
    /// The version to upgrade to, and its programs. A second runner then has `bin`.
    pub next: Option<(u32, PathBuf)>,
    pub allowance: Allowance,
    name: String,
    access: Arc<Access>,
    runners: Vec<Child>,
    agent: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Instance {
    pub fn new(root: &Path, name: &str, ip: IpAddr, access: Access) -> Self {
        let dir = root.join(name);
        let layout = Layout {
            volume: dir.join("volume"),
            wal_volume: None,
            run: dir.join("run"),
            secrets: root.join("secrets"),
            claims: super::backups::claims(root),
        };
        fs::create_dir_all(layout.volume.join("lost+found")).unwrap();
        let (log, name, access) = (dir.join("log"), name.to_owned(), Arc::new(access));
        Self {
            layout,
            ip,
            log,
            bin: postgres_bin(),
            next: None,
            allowance: Allowance::default(),
            name,
            access,
            runners: vec![],
            agent: None,
        }
    }

    fn open_log(&self) -> File {
        File::options().create(true).append(true).open(&self.log).unwrap()
    }

    pub fn start(&mut self) {
        let _first_start = fs::remove_dir_all(&self.layout.run);
        fs::create_dir(&self.layout.run).unwrap();
        self.runners = match &self.next {
            Some((_, next)) => {
                vec![self.spawn(&self.layout.run, "old", &self.bin), self.spawn(&self.layout.run, "new", next)]
            }
            None => vec![self.spawn_runner(&self.layout.run)],
        };
        self.start_agent();
    }

    pub fn spawn_runner(&self, run: &Path) -> Child {
        self.spawn(run, "sole", &self.bin)
    }

    fn spawn(&self, run: &Path, kind: &str, bin: &Path) -> Child {
        let mut command = Command::new(runner());
        command.args(["--post", kind]);
        command.arg("--volume").arg(&self.layout.volume).arg("--run").arg(run).current_dir(run);
        command
            .env_clear()
            .env("PATH", format!("{}:/usr/bin:/bin", bin.display()))
            .stdout(self.open_log())
            .stderr(self.open_log());
        command.spawn().unwrap()
    }

    pub fn start_agent(&mut self) {
        let (kill, mut killed) = oneshot::channel::<()>();
        let upgrade_to = self.next.as_ref().map(|(version, _)| *version);
        let pod = Pod {
            instance: self.name.as_str().into(),
            uid: "pod".to_owned(),
            ip: self.ip,
            owns_network: false,
            upgrade_to,
            allowance: self.allowance,
        };
        let (layout, access, log) = (self.layout.clone(), self.access.clone(), self.open_log());
        let thread = std::thread::spawn(move || {
            let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(Mutex::new(log)).finish();
            let _logging = tracing::subscriber::set_default(subscriber);
            // As under the supervisor, nothing of an agent that has ended is left when the next starts.
            while tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                tokio::select! {
                    result = howdah_agent::run(pod.clone(), layout.clone(), access.clone()) => result.map(|()| true).unwrap(),
                    _ = &mut killed => false,
                }
            }) {}
        });
        self.agent = Some((kill, thread));
    }

    pub fn kill_agent(&mut self) {
        if let Some((kill, thread)) = self.agent.take() {
            drop(kill);
            assert!(thread.join().is_ok() || std::thread::panicking());
        }
    }

    /// Signals postgres and everything else below the runner.
    pub fn signal_postgres(&self, signal: Signal) {
        let parent_of = |pid: &i32| -> Option<i32> {
            fs::read_to_string(format!("/proc/{pid}/stat"))
                .ok()?
                .rsplit_once(')')?
                .1
                .split_whitespace()
                .nth(1)?
                .parse()
                .ok()
        };
        let is_runner = |pid: i32| self.runners.iter().any(|runner| runner.id() as i32 == pid);
        let all = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut ours: Vec<i32> =
            all.filter(|pid| std::iter::successors(parent_of(pid), parent_of).any(is_runner)).collect();
        ours.sort_by_key(|pid| !parent_of(pid).is_some_and(is_runner));
        for pid in ours {
            let _already_exited = kill_process(Pid::from_raw(pid).unwrap(), signal);
        }
    }

    /// Ends every process at once.
    pub fn crash(&mut self) {
        self.kill_agent();
        self.signal_postgres(Signal::KILL);
        for mut runner in self.runners.drain(..) {
            runner.kill().unwrap();
            runner.wait().unwrap();
        }
    }

    /// Stops as a pod does: the runner is told, and the agent outlives it.
    pub async fn terminate(&mut self) {
        self.runners.iter().for_each(|runner| kill_process(Pid::from_child(runner), Signal::INT).unwrap());
        for mut runner in std::mem::take(&mut self.runners) {
            assert!(tokio::task::spawn_blocking(move || runner.wait()).await.unwrap().unwrap().success());
        }
        self.kill_agent();
    }

    pub async fn connect(&self, user: &str) -> Result<Client> {
        self.connect_to("app", user).await
    }

    pub async fn connect_to(&self, database: &str, user: &str) -> Result<Client> {
        let mut config = tokio_postgres::Config::new();
        let (client, connection) =
            config.host_path(&self.layout.run).user(user).dbname(database).connect(NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// The first value that the superuser gets from `sql`.
    pub async fn sql(&self, sql: &str) -> Result<String> {
        let messages = self.connect("postgres").await?.simple_query(sql).await?;
        let value = messages.iter().find_map(|message| match message {
            tokio_postgres::SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        Ok(value.unwrap_or_default().to_owned())
    }

    pub async fn agent(&self) -> Result<AgentClient<Channel>> {
        let identity = secrets::identity(&self.layout.secrets, secret::PEER_CERT, secret::PEER_KEY);
        self.agent_with(secrets::anonymous(&self.layout.secrets).identity(identity)).await
    }

    async fn agent_with(&self, tls: ClientTlsConfig) -> Result<AgentClient<Channel>> {
        let endpoint = Endpoint::from_shared(format!("https://{}", SocketAddr::new(self.ip, AGENT_PORT)))?;
        Ok(AgentClient::new(endpoint.tls_config(tls)?.connect().await?))
    }

    pub async fn status(&self) -> Result<StatusResponse> {
        Ok(self.agent().await?.status(StatusRequest {}).await?.into_inner())
    }

    pub async fn status_with(&self, tls: ClientTlsConfig) -> Result<StatusResponse> {
        Ok(self.agent_with(tls).await?.status(StatusRequest {}).await?.into_inner())
    }

    pub fn logged(&self, text: &str) -> usize {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).matches(text).count()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.crash();
    }
}
