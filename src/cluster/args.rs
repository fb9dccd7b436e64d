//! The cluster flags.

use std::path::PathBuf;

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Cluster flags (each overrides TF_CONFIG)")]
pub struct ClusterArgs {
    /// This process's role: ps, worker, chief, coordinator or evaluator
    #[arg(long, value_name = "ROLE")]
    pub job_name: Option<String>,
    /// This process's number within its role, from 0
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub task_index: Option<String>,
    /// The parameter servers
    #[arg(long, value_name = "HOST:PORT,...")]
    pub ps_hosts: Option<String>,
    /// The workers
    #[arg(long, value_name = "HOST:PORT,...")]
    pub worker_hosts: Option<String>,
    /// The chief, which leads and also works
    #[arg(long, value_name = "HOST:PORT")]
    pub chief_hosts: Option<String>,
    /// The coordinator, which leads and does not work
    #[arg(long, value_name = "HOST:PORT")]
    pub coordinator_hosts: Option<String>,
    /// The evaluator, if it is to listen; it may also go unlisted
    #[arg(long, value_name = "HOST:PORT")]
    pub evaluator_hosts: Option<String>,
    /// A JSON file in TF_CONFIG's form, or holding just its "cluster" map
    #[arg(long, value_name = "FILE")]
    pub cluster: Option<PathBuf>,
    /// Assign the tasks of this Slurm step to roles, in order
    #[arg(long, value_name = "ps=1,worker=3", conflicts_with = "cluster")]
    pub slurm_jobs: Option<String>,
    /// Join a running job as one more worker, through the address of ps 0
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = [
        "ps_hosts", "worker_hosts", "chief_hosts", "coordinator_hosts", "evaluator_hosts",
        "cluster", "slurm_jobs",
    ])]
    pub join: Option<String>,
}
