//! The program behind `./dev`.

mod bench;
mod circles;
mod dev;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use howdah_lab::bucket::BucketFault;
use howdah_lab::machine::{Build, Lab};
use howdah_lab::topology::Host;

/// Try and test Howdah on real Kubernetes in Docker.
#[derive(Parser)]
#[command(name = "./dev", bin_name = "./dev")]
enum Command {
    /// Create a cluster, write to it, and cut the power of its primary's node
    Demo,
    /// Start the lab and install this checkout's Howdah; on a running lab, end all faults and install again
    Up {
        /// Start Kubernetes without Howdah
        #[arg(long)]
        bare: bool,
        /// Compile Howdah inside Docker, as a release is, rather than on this machine
        #[arg(long, conflicts_with = "bare")]
        from_source: bool,
    },
    /// Remove the lab's containers, network and volumes
    Down {
        /// Remove its cached images and downloads too
        #[arg(long)]
        purge: bool,
    },
    /// Print the exports that make kubectl, helm and S3 clients reach the lab: eval "$(./dev env)"
    Env,
    /// Copy an image from Docker to every node
    Load { image: String },
    /// Start an empty registry at localhost:5077, from which the nodes can pull, until the faults are ended
    Registry {
        /// Push these images of Docker's, each as IMAGE=NAME:TAG
        images: Vec<String>,
    },
    /// Cause a fault on the lab, or end it
    #[command(subcommand)]
    Fault(Fault),
    /// Run the checks: all of them, or one kind
    Test {
        #[command(subcommand)]
        only: Option<dev::test::Suite>,
    },
    /// Strike a cluster with faults while clients write, and exit with 1 on any violation
    Chaos(dev::chaos::Args),
    /// Print figures beside their targets, and exit with 1 if one is missed
    Bench(dev::bench::Args),
}

#[derive(clap::Subcommand)]
enum Fault {
    /// Cut the power of nodes, which lose their unsynced writes
    PowerOff {
        #[arg(required = true)]
        nodes: Vec<Host>,
    },
    /// Cut a host from the network
    Cut { host: Host },
    /// Stop the API server
    StopApi,
    /// Keep pods from the bucket, or slow them down
    Bucket { fault: BucketFault },
    /// End every fault
    End,
}

#[tokio::main]
async fn main() -> ExitCode {
    match run(Command::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("./dev: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> Result<()> {
    match command {
        Command::Up { bare, from_source } => {
            let build = if from_source { Build::InDocker } else { Build::OnMachine };
            if bare { Lab::up().await } else { dev::up(build).await }?;
            println!("The lab is up. To reach it with kubectl and helm:\n\n  eval \"$(./dev env)\"\n");
            Ok(())
        }
        Command::Down { purge } => dev::down(purge).await,
        Command::Demo => dev::demo::run().await,
        Command::Bench(args) => dev::bench::run(args).await,
        Command::Chaos(args) => dev::chaos::run(args).await,
        Command::Env => dev::env().await,
        Command::Load { image } => Lab::attach().await?.load(&image).await,
        Command::Registry { images } => dev::registry(&images).await,
        Command::Fault(fault) => {
            let lab = Lab::attach().await?;
            match fault {
                Fault::PowerOff { nodes } => lab.power_off(&nodes).await,
                Fault::Cut { host } => lab.cut(host).await,
                Fault::StopApi => lab.stop_api().await,
                Fault::Bucket { fault } => lab.afflict_bucket(fault).await,
                Fault::End => lab.end_faults().await,
            }
        }
        Command::Test { only } => dev::test::run(only).await,
    }
}
