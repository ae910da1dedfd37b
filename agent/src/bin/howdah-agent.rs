use std::net::IpAddr;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail};
use clap::{Args, Parser};
use howdah_agent::job::{self, Job};
use howdah_agent::kubernetes::Kubernetes;
use howdah_agent::{Layout, Pod, install, pool, trial};
use howdah_contract::job::JobConfig;
use howdah_contract::pod::{self, env};

/// The sidecar of a Howdah instance. The operator sets its arguments and environment.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Copies the runner to where the PostgreSQL container finds it.
    Install {
        /// Copies all that a Job needs.
        #[arg(long)]
        job: bool,
    },
    /// Looks after this pod's PostgreSQL.
    Run(Run),
    /// Takes a backup, or does another Job's work.
    Job(JobArgs),
    /// Tries the cluster's repository, beside the agent that runs.
    TestRepository {
        #[arg(long, env = env::NAMESPACE)]
        namespace: String,
        #[arg(long, env = env::CLUSTER)]
        cluster: String,
    },
    /// Runs PgBouncer, and points it at the primary.
    Pool {
        /// A DNS name that has the addresses of all instances.
        #[arg(long)]
        agents: String,
        /// The name of its pod.
        #[arg(long, env = "HOSTNAME", default_value = "")]
        pod: String,
        #[arg(long, env = env::POD_IP)]
        pod_ip: IpAddr,
        #[arg(long, env = env::NAMESPACE)]
        namespace: String,
    },
}

#[derive(Args)]
struct JobArgs {
    #[arg(long, env = env::NAMESPACE)]
    namespace: String,
    #[arg(long, env = env::CLUSTER)]
    cluster: String,
    #[arg(long, env = howdah_contract::job::env::NAME)]
    name: String,
    #[arg(long, env = howdah_contract::job::env::CONFIG)]
    config: String,
}

#[derive(Args)]
struct Run {
    #[arg(long, env = env::NAMESPACE)]
    namespace: String,
    #[arg(long, env = env::CLUSTER)]
    cluster: String,
    #[arg(long, env = env::INSTANCE)]
    instance: String,
    #[arg(long, env = env::POD_IP)]
    pod_ip: IpAddr,
    #[arg(long, env = env::POD_UID)]
    pod_uid: String,
    #[arg(long, env = env::UPGRADE_TO)]
    upgrade_to: Option<u32>,
    #[arg(long, env = env::WAL_CLAIM)]
    wal_claim: Option<String>,
    #[arg(long, env = env::ALLOWANCE, default_value = "{}")]
    allowance: String,
}

async fn run(args: Run) -> anyhow::Result<()> {
    let Run { namespace, cluster, instance, pod_ip, pod_uid, upgrade_to, wal_claim, allowance } = args;
    let allowance = serde_json::from_str(&allowance).context("the pod's allowance is damaged")?;
    // The supervisor blocks the signals that it waits for, and a child inherits that.
    nix::sys::signal::SigSet::empty().thread_set_mask()?;
    let layout = Layout { wal_volume: wal_claim.as_ref().map(|_| pod::WAL_DIR.into()), ..Layout::default() };
    let control = Kubernetes::connect(&namespace, &cluster, &instance, wal_claim)?;
    let pod =
        Pod { instance: instance.as_str().into(), uid: pod_uid, ip: pod_ip, owns_network: true, upgrade_to, allowance };
    howdah_agent::run(pod, layout, Arc::new(control)).await
}

async fn work(JobArgs { namespace, cluster, name, config }: JobArgs) -> anyhow::Result<()> {
    let config: JobConfig = serde_json::from_str(&config).context("the Job's configuration is damaged")?;
    if !config.agents.iter().all(|host| pod::is_in_namespace(host, &namespace)) {
        bail!(job::GaveUp("the Job was copied from another namespace, and is meant for a cluster there".to_owned()));
    }
    let plane = Arc::new(job::Kubernetes::connect(&namespace, &cluster)?);
    Job { name, namespace, cluster, config, layout: Arc::default(), plane, programs: None }.run().await
}

fn main() -> ExitCode {
    howdah_proto::use_builtin_resolvers();
    howdah_proto::install_crypto();
    let command = Command::parse();
    howdah_agent::init_logging();
    let into = Path::new(pod::INSTALL_DIR);
    match command {
        Command::Install { job: false } => howdah_agent::main_with(async { install::for_instance(into) }),
        Command::Install { job: true } => howdah_agent::main_with(async { install::for_job(into) }),
        Command::Run(args) => howdah_agent::main_with(run(args)),
        Command::Job(args) => job::main_with(work(args)),
        Command::TestRepository { namespace, cluster } => howdah_agent::main_with(async {
            trial::run(&Layout::default(), &job::Kubernetes::connect(&namespace, &cluster)?).await
        }),
        Command::Pool { agents, namespace, .. } if !pod::is_in_namespace(&agents, &namespace) => {
            tracing::error!(
                "the pod was copied from another namespace, and would lead its clients to the cluster there"
            );
            ExitCode::FAILURE
        }
        Command::Pool { agents, pod, pod_ip, .. } => {
            let pooler =
                pool::Pooler { pod, ip: pod_ip, owns_network: true, agents: vec![agents], program: "pgbouncer".into() };
            howdah_agent::main_with(pool::run(pooler, Layout::default()))
        }
    }
}
